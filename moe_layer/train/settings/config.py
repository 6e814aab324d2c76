"""The typed schema of a job, with its defaults. `docs/training.md` describes each key."""

import difflib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from typing import Annotated, Any

from moe_layer.core.checks import require, require_int
from moe_layer.core.constraints import FRACTION, NOT_EMPTY, NOT_NEGATIVE, POSITIVE, at_least, check_fields, one_of, rule
from moe_layer.core.formats import FORMATS
from moe_layer.core.moments import LARGEST_BETAS
from moe_layer.lora.adding import check_settings
from moe_layer.nn.config import MoEConfig
from moe_layer.train.data.config import DataConfig
from moe_layer.train.monitor.config import WandbConfig

_BETAS = rule("two numbers in [0, 1)", lambda pair: len(pair) == 2 and all(0 <= beta < 1 for beta in pair))

# Every field of MoEConfig, where None means "as the model has it".
MoEOverrides: Any = make_dataclass(
    "MoEOverrides",
    [(each.name, each.type | None, None) for each in fields(MoEConfig)],  # type: ignore[operator]
    namespace={"__module__": __name__},
)


@dataclass
class ModelConfig:
    name: Annotated[str | None, NOT_EMPTY] = None  # a hub name, a transformers folder, or another run or its checkpoint
    architecture: str | None = None  # without a name: a model type of transformers, such as qwen3_moe
    config: dict[str, Any] = field(default_factory=dict)  # sets fields of the transformers config
    pretrained: bool = True  # False: take only the config and the tokenizer from `name`
    upcycle: bool = False  # the model is dense; moe.num_experts and moe.top_k say what it becomes
    upcycle_noise: Annotated[float, NOT_NEGATIVE] = 0.0
    quantize: Annotated[str | None, one_of(*FORMATS)] = None  # packs frozen experts; trained 16-bit ones only as nf4

    def is_trained(self) -> bool:
        return self.name is not None and self.pretrained


@dataclass
class LoraConfig:
    rank: int | None = None  # None: that of `adapter`, or of the run that model.name is; otherwise all weights train
    alpha: float | None = None  # None: the rank
    dropout: float = 0.0
    modules: list[str] = field(default_factory=list)  # linear layers that get PEFT's adapters, beside the experts
    adapter: Annotated[str | None, NOT_EMPTY] = None  # a PEFT folder to start from


@dataclass
class EngineConfig:
    name: Annotated[str, one_of("fsdp", "deepspeed")] = "fsdp"
    zero_stage: int | None = None  # DeepSpeed's
    config: dict[str, Any] = field(default_factory=dict)  # further keys of DeepSpeed's own config


@dataclass
class ParallelConfig:
    ep: Annotated[int, at_least(1)] = 1
    max_rows: Annotated[int | None, at_least(1)] = None  # that a rank accepts in one layer; None: dropless
    dispatch: Annotated[str | None, one_of("counted", "fixed")] = None  # None: the quicker one for this job
    rebalance_every: Annotated[int, at_least(0)] = 0  # steps between chances to move experts between ranks; 0: never
    timeout: Annotated[float, POSITIVE] = 600.0  # seconds, for every collective from the first step on
    start_timeout: Annotated[float, POSITIVE] = 21600.0  # before that, when a rank may be downloading or tokenising


@dataclass
class TrainConfig:
    steps: Annotated[int, at_least(0)] = 200  # 0: only evaluate
    epochs: Annotated[float | None, POSITIVE] = None  # passes over the data, in the place of steps
    seq_len: Annotated[int, at_least(1)] = 128
    global_batch_size: Annotated[int, at_least(1)] = 16  # sequences
    micro_batch_size: Annotated[int | None, at_least(1)] = None  # sequences; None: chosen to fit the GPU
    fallback_micro_batch_size: Annotated[int | None, at_least(1)] = None  # if it cannot be; None: a rank's whole share
    precision: Annotated[str | None, one_of("bf16", "fp32")] = None  # None: bf16 on a GPU
    device: Annotated[str | None, one_of("cuda", "cpu")] = None  # None: a GPU if there is one
    seed: Annotated[int, at_least(0)] = 0
    recompute: Annotated[str | None, one_of("none", "experts", "most", "all")] = None  # None: as little as fits
    activation_checkpointing: bool | None = None  # True stands for recompute="all", and False for "none"
    reduce_once: bool | None = None  # FSDP2 gathers and reduces once a step, not a micro-batch; None: if it fits
    compile: bool | None = None  # None: on a GPU
    cuda_graphs: bool | None = None  # None: on a GPU, where the job allows it
    loss: Annotated[str, one_of("fused", "logits")] = "fused"  # "logits": the model's head and torch's cross-entropy
    eval_every: Annotated[int, at_least(0)] = 100  # and at the last step; 0: never
    max_skipped_steps: Annotated[int, at_least(1)] = 10  # in a row, for non-finite gradients
    freeze: list[str] = field(default_factory=list)  # patterns of parameters that do not train, such as "routers"
    profile_step: Annotated[int | None, at_least(1)] = None

    def asked_recompute(self) -> str | None:
        """What `recompute` and `activation_checkpointing` say between them."""
        if self.activation_checkpointing is None:
            return self.recompute
        implied = "all" if self.activation_checkpointing else "none"
        if self.recompute not in (None, implied):
            raise ValueError(
                f"train.activation_checkpointing={str(self.activation_checkpointing).lower()} means "
                f"train.recompute={implied}, not {self.recompute}: set one of them, and the other to null"
            )
        return implied


@dataclass
class OptimizerConfig:
    name: Annotated[str, one_of("adamw", "muon")] = "adamw"
    lr: Annotated[float, NOT_NEGATIVE] = 3e-4
    betas: Annotated[list[float], _BETAS] = field(default_factory=lambda: [0.9, 0.95])
    eps: Annotated[float, POSITIVE] = 1e-8
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0.1
    max_grad_norm: Annotated[float | None, POSITIVE] = 1.0
    schedule: Annotated[str, one_of("cosine", "wsd", "constant")] = "cosine"
    warmup_steps: Annotated[int, at_least(0)] = 20
    schedule_steps: Annotated[int | None, at_least(1)] = None  # where the decay ends; None: train.steps
    decay_fraction: Annotated[float, FRACTION] = 0.2  # the share of the schedule over which WSD decays
    final_lr_fraction: Annotated[float, FRACTION] = 0.1
    precision: Annotated[str, one_of("fp32", "lean")] = "fp32"  # "lean": both moments in 2 bytes, not 8
    groups: dict[str, Any] = field(default_factory=dict)  # by name: the patterns to `match`, and their own settings
    offload: bool | None = None  # keeps the state in host memory; None: only if nothing else fits

    def check(self, engine: str) -> None:
        require(self.name == "adamw" or engine == "fsdp", "engine", f"fsdp for optimizer.name={self.name}", engine)
        require(not self.offload or engine == "fsdp", "engine", "fsdp for optimizer.offload=true", engine)
        if self.precision != "lean":
            return
        require(engine == "fsdp", "engine", "fsdp for optimizer.precision=lean", engine)
        within = all(beta <= largest for beta, largest in zip(self.betas, LARGEST_BETAS, strict=True))
        require(within, "optimizer.betas", f"at most {list(LARGEST_BETAS)} for optimizer.precision=lean", self.betas)


@dataclass
class CheckpointConfig:
    every: Annotated[int, at_least(0)] = 100  # and at the last step; 0: never
    keep: Annotated[int, at_least(1)] = 2
    allow_changes: list[str] = field(default_factory=list)  # keys that may differ from the checkpoint's, or "data"
    require_room: bool = True  # refuse a job whose checkpoints would not fit on the disk or in host memory
    exportable: bool | None = None  # refuse a job that could not be exported; None: if it starts from trained weights


@dataclass
class RunConfig:
    dir: Annotated[str | None, NOT_EMPTY] = None  # None: a folder under runs/ that is named for the settings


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


DEFAULTS = flatten(asdict(Config()))


def no_such_setting(key: str, known: Collection[str] = DEFAULTS) -> str:
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.55)
    return f"there is no setting {key}; " + (f"did you mean {close[0]}?" if close else "--cfg job lists them")


def check(config: Config, world_size: int) -> None:
    """Everything that can be refused before a model or a file is opened."""
    for section in fields(config):
        check_fields(getattr(config, section.name), prefix=f"{section.name}.")
    for name in ("hidden_size", "intermediate_size", "num_experts", "top_k"):  # which shape the transformers config
        if (size := getattr(config.moe, name)) is not None:
            require_int(f"moe.{name}", size, 1)
    changeable = {*DEFAULTS, *flatten(asdict(config)), "data"}
    if unknown := [key for key in config.checkpoint.allow_changes if key not in changeable]:
        raise ValueError(f"checkpoint.allow_changes: {no_such_setting(unknown[0], changeable)}")

    train, model, ep = config.train, config.model, config.parallel.ep
    train.asked_recompute()
    require(world_size % ep == 0, "parallel.ep", f"a divisor of the number of ranks ({world_size})", ep)
    unit = world_size * (train.micro_batch_size or 1)
    expected = f"a multiple of ranks × train.micro_batch_size ({world_size} × {train.micro_batch_size or 1})"
    require(train.global_batch_size % unit == 0, "train.global_batch_size", expected, train.global_batch_size)
    if config.parallel.max_rows is not None and ep == 1:
        raise ValueError("parallel.max_rows bounds the rows that travel, so it needs parallel.ep above 1")
    if config.parallel.max_rows is not None and config.parallel.dispatch == "fixed":
        raise ValueError("parallel.max_rows needs parallel.dispatch=counted: fixed dispatch has room for every token")
    if config.parallel.rebalance_every and ep == 1:
        raise ValueError("parallel.rebalance_every moves experts between ranks, so it needs parallel.ep above 1")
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
        require(not train.reduce_once, "engine", "fsdp for train.reduce_once=true", config.engine.name)
        require_int("engine.zero_stage", config.engine.zero_stage, 0)
    lora = config.lora
    check_settings(1 if lora.rank is None else lora.rank, lora.alpha, lora.dropout, lora.modules, prefix="lora.")
    config.optimizer.check(config.engine.name)
    config.data.check()
    config.wandb.check()
