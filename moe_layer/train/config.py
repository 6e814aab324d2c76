"""The typed schema of a job, with its defaults. `docs/training.md` describes each key."""

import math
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from typing import Any

from moe_layer.core.checks import require, require_int, require_one_of
from moe_layer.lora.adding import check_settings
from moe_layer.nn.config import MoEConfig
from moe_layer.train.data.config import DataConfig
from moe_layer.train.monitor.config import WandbConfig

# Every field of MoEConfig, where None means "as the model has it".
MoEOverrides: Any = make_dataclass(
    "MoEOverrides",
    [(each.name, each.type | None, None) for each in fields(MoEConfig)],  # type: ignore[operator]
    namespace={"__module__": __name__},
)


@dataclass
class ModelConfig:
    name: str | None = None  # a hub name, a transformers folder, or another run or its checkpoint
    architecture: str | None = None  # without a name: a model type of transformers, such as qwen3_moe
    config: dict[str, Any] = field(default_factory=dict)  # sets fields of the transformers config
    pretrained: bool = True  # False: take only the config and the tokenizer from `name`
    upcycle: bool = False  # the model is dense; moe.num_experts and moe.top_k say what it becomes
    upcycle_noise: float = 0.0
    quantize: str | None = None  # "nf4": pack the frozen experts of a 16-bit checkpoint as they load


@dataclass
class LoraConfig:
    rank: int | None = None  # None: that of `adapter`, or of the run that model.name is; otherwise all weights train
    alpha: float | None = None  # None: the rank
    dropout: float = 0.0
    modules: list[str] = field(default_factory=list)  # linear layers that get PEFT's adapters, beside the experts
    adapter: str | None = None  # a PEFT folder to start from


@dataclass
class EngineConfig:
    name: str = "fsdp"
    zero_stage: int | None = None  # DeepSpeed's
    config: dict[str, Any] = field(default_factory=dict)  # further keys of DeepSpeed's own config


@dataclass
class ParallelConfig:
    ep: int = 1
    max_rows: int | None = None  # that a rank accepts in one layer; None: dropless
    dispatch: str | None = None  # "counted" or "fixed"; None: the quicker one for this job
    rebalance_every: int = 0  # steps between looks at whether moving experts would even the ranks out; 0: never
    timeout: float = 600.0  # seconds, for every collective


@dataclass
class TrainConfig:
    steps: int = 200
    epochs: float | None = None  # passes over the data, in the place of steps
    seq_len: int = 128
    global_batch_size: int = 16  # sequences
    micro_batch_size: int | None = None  # sequences; None: chosen to fit the GPU
    fallback_micro_batch_size: int | None = None  # where it cannot be chosen; None: a rank's whole share
    precision: str | None = None  # "bf16" or "fp32"; None: bf16 on a GPU
    device: str | None = None  # "cuda" or "cpu"; None: a GPU if there is one
    seed: int = 0
    activation_checkpointing: bool | None = None  # None: recompute as little as memory allows
    compile: bool | None = None  # None: on a GPU
    cuda_graphs: bool | None = None  # None: on a GPU, where the job allows it
    loss: str = "fused"  # or "logits": the model's own head, and torch's cross-entropy
    eval_every: int = 100  # and at the last step; 0: never
    max_skipped_steps: int = 10  # in a row, for non-finite gradients
    profile_step: int | None = None


@dataclass
class OptimizerConfig:
    lr: float = 3e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = 1e-8
    weight_decay: float = 0.1
    max_grad_norm: float | None = 1.0
    schedule: str = "cosine"  # or "wsd", "constant"
    warmup_steps: int = 20
    schedule_steps: int | None = None  # where the decay ends; None: train.steps
    decay_fraction: float = 0.2  # the share of the schedule over which WSD decays
    final_lr_fraction: float = 0.1
    precision: str = "fp32"  # or "lean": AdamW in fewer bytes a parameter


@dataclass
class CheckpointConfig:
    every: int = 100  # and at the last step; 0: never
    keep: int = 2
    allow_changes: list[str] = field(default_factory=list)  # keys that may differ from the checkpoint's


@dataclass
class RunConfig:
    dir: str | None = None  # None: a folder under runs/ that is named for the settings


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    moe: MoEOverrides = field(default_factory=MoEOverrides)
    lora: LoraConfig = field(default_factory=LoraConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    run: RunConfig = field(default_factory=RunConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)


def moe_overrides(config: Config) -> dict[str, Any]:
    return {key: value for key, value in asdict(config.moe).items() if value is not None}


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"train": {"steps": 3}} as {"train.steps": 3}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


_AT_LEAST = {
    1: "parallel.ep parallel.max_rows train.steps train.seq_len train.global_batch_size train.micro_batch_size "
    "train.max_skipped_steps train.profile_step optimizer.schedule_steps checkpoint.keep "
    "moe.hidden_size moe.intermediate_size moe.num_experts moe.top_k",
    0: "train.seed train.eval_every optimizer.warmup_steps checkpoint.every",
}
_CHOICES = {
    "engine.name": ("fsdp", "deepspeed"),
    "train.precision": ("bf16", "fp32"),
    "train.device": ("cuda", "cpu"),
    "train.loss": ("fused", "logits"),
    "optimizer.schedule": ("cosine", "wsd", "constant"),
}
_RANGES = {
    "positive": (lambda x: 0 < x < math.inf, "parallel.timeout optimizer.eps optimizer.max_grad_norm"),
    "finite, not negative": (lambda x: 0 <= x < math.inf, "optimizer.lr optimizer.weight_decay model.upcycle_noise"),
    "between 0 and 1": (lambda x: 0 <= x <= 1, "optimizer.decay_fraction optimizer.final_lr_fraction"),
    "two numbers in [0, 1)": (lambda pair: len(pair) == 2 and all(0 <= x < 1 for x in pair), "optimizer.betas"),
    "a path or null": (bool, "run.dir model.name lora.adapter"),
}


def check(config: Config, world_size: int) -> None:
    """Everything that can be refused before a model or a file is opened."""
    flat = flatten(asdict(config))
    given = {key: value for key, value in flat.items() if value is not None}
    for minimum, keys in _AT_LEAST.items():
        for key in sorted(given.keys() & keys.split()):
            require_int(key, given[key], minimum)
    for key in sorted(given.keys() & _CHOICES.keys()):
        require_one_of(key, given[key], _CHOICES[key])
    for expected, (holds, keys) in _RANGES.items():
        for key in sorted(given.keys() & keys.split()):
            require(holds(given[key]), key, expected, given[key])

    train, model, ep = config.train, config.model, config.parallel.ep
    require(world_size % ep == 0, "parallel.ep", f"a divisor of the number of ranks ({world_size})", ep)
    unit = world_size * (train.micro_batch_size or 1)
    expected = f"a multiple of ranks × train.micro_batch_size ({world_size} × {train.micro_batch_size or 1})"
    require(train.global_batch_size % unit == 0, "train.global_batch_size", expected, train.global_batch_size)
    if config.parallel.max_rows is not None and ep == 1:
        raise ValueError("parallel.max_rows bounds the rows that travel, so it needs parallel.ep above 1")
    if (model.name is None) == (model.architecture is None):
        raise ValueError(
            "set exactly one of model.name and model.architecture; model=NAME picks a hub name or a folder"
        )
    if model.upcycle and (config.moe.num_experts is None or config.moe.top_k is None):
        raise ValueError("model.upcycle=true needs moe.num_experts and moe.top_k")
    if model.upcycle_noise and not model.upcycle:
        raise ValueError("model.upcycle_noise needs model.upcycle=true")
    if config.engine.name == "fsdp" and (config.engine.zero_stage is not None or config.engine.config):
        raise ValueError("engine.zero_stage and engine.config need engine=deepspeed")
    if config.engine.name == "deepspeed":
        require_int("engine.zero_stage", config.engine.zero_stage, 0)
    lora = config.lora
    check_settings(1 if lora.rank is None else lora.rank, lora.alpha, lora.dropout, lora.modules, prefix="lora.")
    config.data.check()
    config.wandb.check()
