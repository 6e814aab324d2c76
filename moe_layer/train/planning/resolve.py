"""`resolve`: the one place where the settings that a request leaves open are chosen. It reads no weights."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from moe_layer.hf.fast.context import obstacle_to_splitting
from moe_layer.hf.fast.recurrent import obstacle_to_packing
from moe_layer.nn.experts import routed_experts
from moe_layer.train.checkpoint.manifest import Manifest
from moe_layer.train.data import Data, load_tokenizer, seq_len_for
from moe_layer.train.models.lora import LoraPlan, plan_lora
from moe_layer.train.models.source import Source, check_expert_count, files_of, new_model, resumed_model
from moe_layer.train.planning.plan import Plan, plan_job, say_split
from moe_layer.train.planning.setup import Choice
from moe_layer.train.planning.sizes import empty_model
from moe_layer.train.run.agreement import require_agreement
from moe_layer.train.run.messages import nothing_left
from moe_layer.train.run.request import Request, Start
from moe_layer.train.settings.config import Config, by_key, changed, least_cp_size
from moe_layer.train.settings.values import as_arguments

# In the order of `Choice`.
_PLANNED = (
    *("train.micro_batch_size", "train.recompute", "train.reduce_once", "optimizer.offload", "parallel.cp"),
    "train.spared_layers",
)
_STEPS_BETWEEN_MOVES = 100
_LARGEST_VOCABULARY_FOR_BYTES = 1024


@dataclass(frozen=True)
class Hardware:
    """What the choices depend on. All but `rank` is the same on every rank, and so are the choices."""

    ranks: int = 1
    gpu_bytes: int | None = None  # of the smallest GPU; None: the job runs on CPUs
    talks_through_host: bool = False  # as gloo does
    rank: int = 0
    plan_ceiling: int | None = None  # bytes; larger plans have run out of memory
    host_bytes: int | None = None  # free for each rank, on the host that has least; None: not known


@dataclass(frozen=True)
class Resolved:
    """All that is known of a job before a weight is read. No setting in `config` is left open."""

    config: Config
    source: Source
    plan: Plan | None  # None on CPUs
    notes: tuple[str, ...]  # lines for the log about what was chosen
    tokenizer: Any = None
    lora: LoraPlan | None = None
    data: Data | None = None


class DoesNotFitError(ValueError):
    def __init__(self, job: Resolved, plan: Plan) -> None:
        super().__init__(plan.advice())
        self.job = job


def resolve(request: Request, hardware: Hardware, *, for_weights: bool = True, for_data: bool = True) -> Resolved:
    """Raises a ValueError for a job that cannot run. The cheap checks come first.

    Args:
        for_weights: False for a caller that loads no weights. `lora` is then None.
        for_data: False opens no data. `data` is then None, and the settings that depend on it stay as they are.
    """
    start, saved = request.start, request.start.saved
    config = _as_the_run_chose(_for_the_device(request.config, hardware), saved)
    require_agreement(start, config, hardware.ranks, None)

    checkpoint, model, tokenizer = saved.checkpoint if saved else None, config.model, None
    if for_data or model.name is None:  # A preset takes sizes from the tokenizer.
        tokenizer = load_tokenizer(config.data, default=files_of(model, checkpoint), trained=model.is_trained())
    source = resumed_model(config, checkpoint) if checkpoint else new_model(config, tokenizer)
    check_expert_count(source, config.parallel.ep)
    lora = _plan_lora(source, config, start) if for_weights else None
    skeleton = empty_model(source)
    _require_splittable(skeleton, config, hardware.ranks)
    config, notes = _with_packing(_with_rebalancing(config, skeleton), skeleton)
    if for_data:
        if saved is None:
            _require_a_tokenizer(config, source)
        config = _with_seq_len(config, source, tokenizer)

    config, plan = _with_speed_settings(config, source, hardware, saved)
    if plan is None and request.config.parallel.cp is None and config.parallel.cp_size > 1:
        notes.append(say_split(config.parallel.cp_size))
    job = Resolved(config, source, plan, (*notes, *(plan.lines() if plan else ()), *request.notes), tokenizer)
    if plan is not None and plan.cannot_fit:
        raise DoesNotFitError(job, plan)

    data = _open_data(config, source, tokenizer, hardware, saved) if for_data else None
    if data is not None:
        config = _with_length(config, data)
        require_agreement(start, config, hardware.ranks, data.fingerprint)
        _require_something_to_do(start, config, data, lora)
    return replace(job, config=config, lora=lora and replace(lora, job=config), data=data)


def resolve_for_reading(request: Request) -> Resolved:
    """For looking at a job's data: in batches of one sequence, from its start, and whatever its checkpoint holds."""
    one_by_one = {"train.global_batch_size": 1, "train.micro_batch_size": 1, "train.steps": 1, "parallel.cp": 1}
    config = _as_the_run_chose(changed(request.config, one_by_one), request.start.saved)
    return resolve(Request(config, Start(request.start.folder)), Hardware(), for_weights=False)


def _filled(config: Config, values: dict[str, Any]) -> Config:
    """Changes only the settings that are open."""
    settings = by_key(config)
    return changed(config, {key: value for key, value in values.items() if settings[key] is None})


def _for_the_device(config: Config, hardware: Hardware) -> Config:
    on_gpu = hardware.gpu_bytes is not None
    values = {"train.precision": "bf16" if on_gpu else "fp32", "train.compile": on_gpu, "train.cuda_graphs": on_gpu}
    if hardware.talks_through_host or not on_gpu:  # The host waits for every exchange anyway.
        values["parallel.dispatch"] = "counted"
    return _filled(config, values)


def _as_the_run_chose(config: Config, saved: Manifest | None) -> Config:
    """What a run derived from its data or its length at step 0 stays, even when those change."""
    if saved is None:
        return config
    values: dict[str, Any] = {}
    train, asked = config.train, saved.asked.train
    if train.max_seq_len is not None and (train.seq_len, train.max_seq_len) == (asked.seq_len, asked.max_seq_len):
        values |= {"train.seq_len": saved.config.train.seq_len, "train.max_seq_len": None}
    if config.optimizer.warmup_steps == saved.asked.optimizer.warmup_steps:
        values["optimizer.warmup_steps"] = saved.config.optimizer.warmup_steps
    return changed(config, values)


def _plan_lora(source: Source, config: Config, start: Start) -> LoraPlan | None:
    plan = plan_lora(source, config, start.folder, resuming=start.saved is not None)
    return replace(plan, owns_base=False) if plan and start.branches else plan  # The base stays in the trunk's folder.


def _require_a_tokenizer(config: Config, source: Source) -> None:
    vocabulary = source.config.get_text_config().vocab_size
    if config.model.name is None and config.data.tokenizer is None and vocabulary > _LARGEST_VOCABULARY_FOR_BYTES:
        raise ValueError(
            f"this model has a vocabulary of {vocabulary:,}, so set data.tokenizer to the hub name or the folder of a "
            f"tokenizer. To train it on raw bytes all the same, add {as_arguments({'data.tokenizer': 'bytes'})}"
        )


def _require_splittable(skeleton: nn.Module, config: Config, ranks: int) -> None:
    if (cp := least_cp_size(config, ranks)) == 1 or (obstacle := obstacle_to_splitting(skeleton, cp)) is None:
        return
    refusal = f"parallel.cp={cp} cannot split this model's sequences: {obstacle}"
    if config.parallel.cp is None:
        refusal = f"train.global_batch_size must be a multiple of the {ranks} ranks, since {refusal}"
    raise ValueError(refusal)


def _with_rebalancing(config: Config, skeleton: nn.Module) -> Config:
    engine, parallel = config.engine, config.parallel
    stacks = [parameter for _, experts in routed_experts(skeleton) for parameter in experts.parameters()]
    obstacles = (
        parallel.ep == 1,
        parallel.max_rows is not None,  # Which rows are dropped would depend on where the experts lie.
        len(set(stacks)) < len(stacks),  # Layers that share their experts cannot move them apart.
        engine.zero_stage == 0 and config.train.precision == "bf16",  # DeepSpeed then hides its optimizer's state.
    )
    return _filled(config, {"parallel.rebalance_every": 0 if any(obstacles) else _STEPS_BETWEEN_MOVES})


def _with_packing(config: Config, skeleton: nn.Module) -> tuple[Config, list[str]]:
    obstacle = obstacle_to_packing(skeleton)
    if obstacle is not None and config.data.pack:
        raise ValueError(f"packed documents would see each other, since {obstacle}: add data.pack=false")
    says_why = obstacle is not None and config.data.pack is None
    notes = [f"Each document gets sequences of its own: {obstacle}"] if says_why else []
    return _filled(config, {"data.pack": obstacle is None}), notes


def _with_seq_len(config: Config, source: Source, tokenizer: Any) -> Config:
    train = config.train
    if train.max_seq_len is None:
        return config
    context = getattr(source.config.get_text_config(), "max_position_embeddings", None) or train.max_seq_len
    longest = min(train.max_seq_len, context)
    seq_len = seq_len_for(config.data, tokenizer, at_least=min(train.seq_len, longest), at_most=longest)
    return changed(config, {"train.seq_len": seq_len, "train.max_seq_len": None})


def _with_speed_settings(
    config: Config, source: Source, hardware: Hardware, saved: Manifest | None
) -> tuple[Config, Plan | None]:
    """These change a job's speed and memory, and not its results."""
    train = config.train
    if hardware.gpu_bytes is None:
        cp = least_cp_size(config, hardware.ranks)
        choice = Choice(
            train.fallback_micro_batch_size or train.global_batch_size * cp // hardware.ranks, "none", cp=cp
        )
        return _filled(config, dict(zip(_PLANNED, choice, strict=True))), None

    plan = plan_job(
        config,
        source,
        hardware.ranks,
        hardware.gpu_bytes,
        earlier=saved.config if saved is not None and _is_laid_out_alike(saved, config, hardware.ranks) else None,
        ceiling=hardware.plan_ceiling,
        host_bytes=hardware.host_bytes,
    )
    choice = plan.choice._replace(offloads=plan.choice.offloads and config.engine.name == "fsdp")  # not DeepSpeed's own
    return _filled(config, dict(zip(_PLANNED, choice, strict=True)) | {"parallel.dispatch": plan.dispatch}), plan


def _is_laid_out_alike(saved: Manifest, config: Config, ranks: int) -> bool:
    """A CP that the run was told to take is not one that it has chosen."""
    then, now = ((each.parallel.ep, each.train.global_batch_size) for each in (saved.config, config))
    had_cp = config.parallel.cp in (saved.asked.parallel.cp, saved.config.parallel.cp_size)
    return (saved.ranks, *then) == (ranks, *now) and had_cp


def _open_data(config: Config, source: Source, tokenizer: Any, hardware: Hardware, saved: Manifest | None) -> Data:
    train = config.train
    assert train.micro_batch_size is not None
    # A new run on another's weights starts the data afresh, and still holds out what that run held out.
    earlier = saved or (source.checkpoint and Manifest.read(source.checkpoint))
    return Data(
        config.data,
        tokenizer,
        seq_len=train.seq_len,
        global_batch_size=train.global_batch_size,
        micro_batch_size=train.micro_batch_size,
        seed=train.seed,
        vocab_size=source.config.get_text_config().vocab_size,
        data_rank=hardware.rank // config.parallel.cp_size,
        readers=hardware.ranks // config.parallel.cp_size,
        saved=earlier.data if earlier else None,
        resumes=saved is not None,
    )


def _with_length(config: Config, data: Data) -> Config:
    train, optimizer = config.train, config.optimizer
    steps = data.steps_for(train.epochs) if train.epochs is not None and train.steps else train.steps
    warm_up = optimizer.warmup_steps
    if warm_up < 1:
        warm_up = math.ceil(round(warm_up * (optimizer.schedule_steps or steps), 6))  # 0.07 × 100 is a little above 7
    return changed(config, {"train.steps": steps, "optimizer.warmup_steps": int(warm_up)})


def _require_something_to_do(start: Start, config: Config, data: Data, lora: LoraPlan | None) -> None:
    if config.train.steps > 0:
        if start.saved is not None and start.branches and start.saved.step >= config.train.steps:
            raise ValueError(nothing_left(start, config, data))
    elif data.held_out() is None:
        # A share of data that these weights were trained on cannot be held out afterwards.
        may_hold_out = config.data.eval_fraction == 0 and start.saved is None
        remedy = "set data.eval_path, or add data.eval_fraction=0.02" if may_hold_out else "set data.eval_path"
        raise ValueError(f"train.steps=0 only evaluates, and nothing is held out: {remedy}")
    elif lora is not None and lora.owns_base and lora.earlier is None:
        raise ValueError(
            "train.steps=0 writes nothing, and new adapters need this model's weights written as their base. Evaluate "
            "without lora.*, or name what `moe-layer export` makes of the model"
        )
