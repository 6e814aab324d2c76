"""`plan_job`: how a job runs on its GPUs, and the memory and the time that this takes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from moe_layer.step.recompute import level_before
from moe_layer.train.models.source import Source
from moe_layer.train.planning.cost import attention_seconds, step_seconds
from moe_layer.train.planning.memory import GIB, memory_parts, peak_bytes, usable_bytes
from moe_layer.train.planning.search import choose, next_smaller, remedies
from moe_layer.train.planning.setup import Choice, Setup, setup_of
from moe_layer.train.planning.storage import host_bytes_in_training
from moe_layer.train.settings.config import Config

_MARGIN_OF_ERROR = 0.1


@dataclass(frozen=True)
class Plan:
    choice: Choice
    dispatch: str
    micro_batches: int  # of a rank, in a step
    parts: dict[str, int]  # bytes, at the peak
    usable_bytes: int  # the GPU's, less the CUDA context and NCCL's buffers
    step_seconds: tuple[float, float]  # on H100s, with short documents and with one for each sequence
    next_peak_bytes: int | None  # of the choice to go on with if memory runs out all the same; None: there is none
    remedies: list[str]  # if it does not fit: changes, each of which is enough
    reasons: list[str]  # sentences about what was chosen, or could not be

    @property
    def peak_bytes(self) -> int:
        """An estimate of `torch.cuda.max_memory_reserved`."""
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.usable_bytes

    @property
    def cannot_fit(self) -> bool:
        """By more than the estimate may be wrong. Between this and `fits`, a job is worth trying."""
        return self.peak_bytes * (1 - _MARGIN_OF_ERROR) > self.usable_bytes

    def lines(self) -> list[str]:
        """For the start of a job's log."""
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in self.parts.items() if size >= GIB / 20)
        memory = f"Memory: about {self.peak_bytes / GIB:.1f} of {self.usable_bytes / GIB:.1f} usable GiB on each GPU"
        return [*self.choices(), f"{memory} ({parts})" if parts else memory, *([] if self.fits else [self.advice()])]

    def choices(self) -> list[str]:
        choice, count = self.choice, self.micro_batches
        batches = f"{count} micro-batch{'es' if count > 1 else ''}"
        sequences = f"{choice.micro_batch_size} sequence{'s' if choice.micro_batch_size > 1 else ''}"
        reduced = "once a step" if choice.reduces_once or count == 1 else "after each micro-batch"
        plan = f"Plan: {batches} of {sequences} on each GPU, train.recompute={choice.recompute}"
        if choice.spared_layers and (less := level_before(choice.recompute)):
            plan += f", but {less} in {choice.spared_layers} of the layers"
        return [f"{plan}, gradients reduced {reduced}", *self.reasons]

    def advice(self) -> str:
        """For a plan that does not fit."""
        verdict = "does not fit" if self.cannot_fit else "may not fit"
        need = f"about {self.peak_bytes / GIB:.1f} GiB on each GPU, of which {self.usable_bytes / GIB:.1f} are usable"
        remedy = f"It would fit with {', or with '.join(self.remedies)}" if self.remedies else "It needs larger GPUs"
        return f"This job {verdict}: it needs {need}. {remedy}"


def plan_job(
    config: Config,
    source: Source,
    ranks: int,
    gpu_bytes: int,
    *,
    earlier: Config | None = None,
    ceiling: int | None = None,
    host_bytes: int | None = None,
) -> Plan:
    """Keeps what the settings fix, and changes nothing in them. `gpu_bytes` is a GPU's whole memory.

    Args:
        earlier: the settings that the run has had so far. Their choices stay while they fit, so that its sums keep
            their order.
        ceiling: the `next_peak_bytes` of a plan that has run out of memory.
        host_bytes: the host memory that is free for each rank, if that is known.
    """
    setup, reasons = setup_of(config, source, ranks), []
    if setup.micro_batch_size is None and (tied_by := _what_depends_on_the_micro_batch(config, setup)):
        setup = replace(setup, micro_batch_size=config.train.fallback_micro_batch_size or setup.rows)
        reasons.append(f"The micro-batch was not chosen for speed, since with {tied_by} results depend on it")
    usable = usable_bytes(gpu_bytes, ranks)
    room = usable if ceiling is None else min(usable, ceiling)
    choice = choose(setup if earlier is None else _as_before(setup, earlier), room)
    if earlier is not None and peak_bytes(setup, choice) > room:
        choice = choose(setup, room)
    on_host = host_bytes_in_training(setup.under(choice), saves=config.checkpoint.saves)
    if choice.offloads and setup.offloads is None and host_bytes is not None and on_host > host_bytes:
        on_gpus = choose(replace(setup, offloads=False), room)
        choice = on_gpus if peak_bytes(setup, on_gpus) <= room else choice
    reasons += _last_resorts(setup, choice, room)

    chosen, smaller = setup.under(choice), next_smaller(setup, choice)
    seconds = step_seconds(chosen, choice)
    return Plan(
        choice,
        "fixed" if setup.fixed_dispatch else "counted",
        chosen.rows // choice.micro_batch_size,
        memory_parts(setup, choice),
        usable,
        (seconds, seconds + attention_seconds(chosen, choice)),
        smaller and peak_bytes(setup, smaller),
        [] if peak_bytes(setup, choice) <= usable else remedies(setup, gpu_bytes),
        reasons,
    )


def say_split(cp: int, why: str = "a step has fewer sequences than there are ranks") -> str:
    return f"Each sequence is split over {cp} ranks (parallel.cp={cp}), since {why}"


def _last_resorts(setup: Setup, choice: Choice, room: int) -> Iterator[str]:
    """Says which of them the job has turned on unasked, and why."""

    def why(without: Setup) -> str:
        is_needed = peak_bytes(setup, choose(without, room)) > room
        return "nothing else fits" if is_needed else "what fits without that is slower"

    if choice.offloads and setup.offloads is None:
        reason = why(replace(setup, offloads=False))
        yield f"The optimizer's state is kept in host memory (optimizer.offload), since {reason}"
    if choice.cp > setup.cp:
        yield say_split(choice.cp, why(replace(setup, is_cp_open=False)))
    elif choice.cp > 1 and setup.is_cp_open:
        yield say_split(choice.cp)


def _as_before(setup: Setup, earlier: Config) -> Setup:
    names = ("micro_batch_size", "recompute", "reduce_once")
    kept = {name: getattr(earlier.train, name) for name in names if getattr(setup, name) is None}
    if setup.recompute is None:
        kept["spared_layers"] = earlier.train.spared_layers or 0
    return replace(setup, **kept, cp=earlier.parallel.cp_size, is_cp_open=False)


def _what_depends_on_the_micro_batch(config: Config, setup: Setup) -> str | None:
    if config.parallel.max_rows is not None:
        return "parallel.max_rows"
    for moe in setup.model.moes:
        if moe.capacity_factor is not None:
            return "moe.capacity_factor"
        if moe.aux_loss_weight > 0 and moe.aux_loss_scope == "micro_batch":
            return "moe.aux_loss_scope=micro_batch"
    return None
