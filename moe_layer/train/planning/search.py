"""The quickest choice that fits, and the changes that would make room where none does."""

import math
from collections.abc import Iterator
from dataclasses import replace

from moe_layer.step.recompute import LEVELS, Recompute, level_before, sparing_most
from moe_layer.train.planning.cost import attention_seconds, step_seconds
from moe_layer.train.planning.memory import GIB, peak_bytes, usable_bytes
from moe_layer.train.planning.setup import Choice, Setup

_AS_QUICK = 1.01  # less is not worth memory
_CLEARLY_SMALLER = 0.95
_MOST_RANKS = 4096  # that a remedy names
_SHORTEST_ROW = 512
_LONGEST_FOR_ANY_DOCUMENTS = 8192  # tokens; a job asks for longer sequences because its documents are long


def choose(setup: Setup, room: int) -> Choice:
    """Of those that fit and are about the quickest, the least burdensome. If nothing fits, the smallest of all.

    State on the host and split sequences come into question only if nothing fits without them.
    """
    plain = replace(setup, offloads=bool(setup.offloads), is_cp_open=False)
    if fitting := _within(plain, room) or _within(setup, room):
        fitting += [_sparing(setup, choice, room) for choice in fitting if _may_spare(setup, choice, fitting)]
        seconds = {choice: _seconds(setup, choice) for choice in fitting}
        quick = [choice for choice in fitting if seconds[choice] <= _AS_QUICK * min(seconds.values())]
        return min(quick, key=lambda choice: (*_burdens(setup, choice), seconds[choice]))
    return min(_choices(setup), key=lambda choice: peak_bytes(setup, choice))


def next_smaller(setup: Setup, choice: Choice) -> Choice | None:
    """What to try when `choice` has run out of memory: one that is clearly smaller, or else the smallest."""
    peak = peak_bytes(setup, choice)
    smaller = choose(setup, int(_CLEARLY_SMALLER * peak))
    return smaller if peak_bytes(setup, smaller) < peak else None


def remedies(setup: Setup, gpu_bytes: int) -> list[str]:
    """Changes of which each is enough. If there is none, the shortest run of them that is enough together."""
    alone = (next((text for text, new in kind(setup) if _fitting(new, gpu_bytes)), None) for kind in _KINDS)
    if found := [text for text in alone if text is not None]:
        return found
    taken: list[str] = []
    for kind in _KINDS:
        changes = list(kind(setup))
        if enough := next((text for text, new in changes if _fitting(new, gpu_bytes)), None):
            return [" and ".join([*taken, enough])]
        if changes:
            text, setup = changes[-1]
            taken.append(text)
    return []


def _burdens(setup: Setup, choice: Choice) -> tuple[int, ...]:
    """Layers that are spared must be compiled once more."""
    return choice.offloads, choice.cp, peak_bytes(setup, choice) // GIB, choice.spared_layers > 0


def _may_spare(setup: Setup, choice: Choice, fitting: list[Choice]) -> bool:
    """Where the level before it does not fit as a whole."""
    less = level_before(choice.recompute)
    return setup.recompute is None and less is not None and choice._replace(recompute=less) not in fitting


def _sparing(setup: Setup, choice: Choice, room: int) -> Choice:
    def fits(recompute: Recompute) -> bool:
        return peak_bytes(setup, choice._replace(spared_layers=recompute.spared_layers)) <= room

    return choice._replace(spared_layers=sparing_most(choice.recompute, len(setup.model.layers), fits).spared_layers)


def _seconds(setup: Setup, choice: Choice) -> float:
    """The data is not read, so the choice must suit short documents and whole sequences alike."""
    setup, whole_share = setup.under(choice), 1 if setup.seq_len > _LONGEST_FOR_ANY_DOCUMENTS else 0.5
    return step_seconds(setup, choice) + whole_share * attention_seconds(setup, choice)


def _choices(setup: Setup) -> Iterator[Choice]:
    for cp in [setup.cp, *(_larger_cp(setup) if setup.is_cp_open else ())]:
        yield from _choices_at_one_cp(replace(setup, cp=cp))


def _larger_cp(setup: Setup) -> list[int]:
    return [cp for cp in _divisors(math.gcd(setup.largest_cp, setup.ranks)) if cp > setup.cp and cp % setup.cp == 0]


def _choices_at_one_cp(setup: Setup) -> Iterator[Choice]:
    for size in [setup.micro_batch_size] if setup.micro_batch_size else _divisors(setup.rows):
        for recompute in [setup.recompute] if setup.recompute else LEVELS:
            may_wait = size < setup.rows and setup.zero_stage is None and not (setup.packed and setup.ranks == 1)
            for once in {False, may_wait} if setup.reduce_once is None else [setup.reduce_once]:
                for offloads in (False, True) if setup.offloads is None else [setup.offloads]:
                    yield Choice(size, recompute, once, offloads, setup.cp, setup.spared_layers)


def _within(setup: Setup, room: int) -> list[Choice]:
    return [choice for choice in _choices(setup) if peak_bytes(setup, choice) <= room]


def _fitting(setup: Setup, gpu_bytes: int) -> list[Choice]:
    return _within(setup, usable_bytes(gpu_bytes, setup.ranks))


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _halves(number: int, least: int) -> Iterator[int]:
    while (number := number // 2) >= least:
        yield number


# Each kind of change yields its setting and the setup that results, from the mildest to the strongest.
Changes = Iterator[tuple[str, Setup]]


def _recompute_more(setup: Setup) -> Changes:
    if setup.spared_layers:
        yield "train.spared_layers=0", replace(setup, spared_layers=0)
    for level in LEVELS[LEVELS.index(setup.recompute or "all") + 1 :]:
        yield f"train.recompute={level}", replace(setup, recompute=level)


def _smaller_micro_batch(setup: Setup) -> Changes:
    for size in reversed(_divisors(setup.rows)):
        if size < (setup.micro_batch_size or 1):
            yield f"train.micro_batch_size={size}", replace(setup, micro_batch_size=size)


def _usual_settings(setup: Setup) -> Changes:
    unusual = {
        "train.loss=fused": not setup.fused_loss,
        "train.precision=bf16": setup.itemsize > 2,
        "train.reduce_once=false": setup.reduce_once,
    }
    if text := " and ".join(setting for setting, differs in unusual.items() if differs):
        yield text, replace(setup, fused_loss=True, itemsize=2, reduce_once=False)


def _more_expert_parallelism(setup: Setup) -> Changes:
    for ep in _possible_ep(setup, setup.ranks):
        if ep > setup.ep:
            yield f"parallel.ep={ep}", replace(setup, ep=ep)


def _leaner_optimizer(setup: Setup) -> Changes:
    if setup.zero_stage is not None:
        yield "engine=fsdp", replace(setup, zero_stage=None, offloads=None)
    elif not setup.lean:
        yield "optimizer.precision=lean", replace(setup, lean=True)


def _state_on_the_host(setup: Setup) -> Changes:
    if setup.zero_stage is None and setup.offloads is False:
        yield "optimizer.offload=true", replace(setup, offloads=True)


def _split_sequences(setup: Setup) -> Changes:
    for cp in () if setup.is_cp_open else _larger_cp(setup):
        yield f"parallel.cp={cp}", replace(setup, cp=cp)


def _smaller_adapters(setup: Setup) -> Changes:
    if not setup.lora_rank:
        yield "lora.rank=16", replace(setup, lora_rank=16)
    for rank in _halves(setup.lora_rank or 16, least=4):
        yield f"lora.rank={rank}", replace(setup, lora_rank=rank)


def _packed_experts(setup: Setup) -> Changes:
    if setup.lora_rank and setup.packed is None:
        yield "model.quantize=nf4", replace(setup, packed="nf4")


def _shorter_rows(setup: Setup) -> Changes:
    for seq_len in _halves(setup.seq_len, _SHORTEST_ROW):
        yield f"train.seq_len={seq_len}", replace(setup, seq_len=seq_len)


def _more_gpus(setup: Setup) -> Changes:
    ranks, cp, batch = setup.ranks, setup.cp, setup.global_batch_size
    while (ranks := 2 * ranks) <= _MOST_RANKS:
        if setup.is_cp_open and batch < ranks and setup.largest_cp % (needed := ranks // math.gcd(ranks, batch)) == 0:
            cp = needed
        if batch % (ranks // cp * (setup.micro_batch_size or 1)):
            return
        ep = _possible_ep(setup, ranks)[-1]
        yield f"{ranks} GPUs with parallel.ep={ep}", replace(setup, ranks=ranks, ep=ep, cp=cp)


def _possible_ep(setup: Setup, ranks: int) -> list[int]:
    return [ep for ep in _divisors(ranks) if all(moe.num_experts % ep == 0 for moe in setup.model.moes)]


_KINDS = (
    _recompute_more,
    _smaller_micro_batch,
    _usual_settings,
    _more_expert_parallelism,
    _state_on_the_host,
    _split_sequences,
    _leaner_optimizer,
    _smaller_adapters,
    _packed_experts,
    _shorter_rows,
    _more_gpus,
)
