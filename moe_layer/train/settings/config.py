"""The typed schema of a job, with its defaults. `docs/training.md` describes each key."""

import copy
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from typing import Annotated, Any

from moe_layer.core.checks import require
from moe_layer.core.constraints import FRACTION, NOT_EMPTY, NOT_NEGATIVE, POSITIVE, at_least, one_of, rule
from moe_layer.core.formats import FORMATS
from moe_layer.core.moments import LARGEST_BETAS
from moe_layer.nn.config import MoEConfig
from moe_layer.train.data.config import DataConfig
from moe_layer.train.monitor.config import WandbConfig

Tree = dict[str, Any]  # settings by section and name, as `asdict` gives them and JSON stores them

_BETAS = rule("two numbers in [0, 1)", lambda pair: len(pair) == 2 and all(0 <= beta < 1 for beta in pair))
_STEPS_OR_FRACTION = rule("whole steps, or a fraction below 1", lambda x: 0 <= x < 1 or (x > 0 and x % 1 == 0))

# Every field of MoEConfig, where None means "as the model has it".
MoEOverrides: Any = make_dataclass(
    "MoEOverrides",
    [(each.name, each.type | None, None) for each in fields(MoEConfig)],  # type: ignore[operator]
    namespace={"__module__": __name__},
    frozen=True,
)


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class LoraConfig:
    rank: int | None = None  # None: that of `adapter`, or of the run that model.name is; otherwise all weights train
    alpha: float | None = None  # None: the rank
    dropout: float = 0.0
    modules: list[str] = field(default_factory=list)  # linear layers that get PEFT's adapters, beside the experts
    experts: bool = True  # False leaves the routed experts frozen, and adapts `modules` alone
    adapter: Annotated[str | None, NOT_EMPTY] = None  # a PEFT folder to start from


@dataclass(frozen=True)
class EngineConfig:
    name: Annotated[str, one_of("fsdp", "deepspeed")] = "fsdp"
    zero_stage: int | None = None  # DeepSpeed's
    config: dict[str, Any] = field(default_factory=dict)  # further keys of DeepSpeed's own config
    groups_version: int = 2  # of the rule that groups parameters. ZeRO stores a group as one tensor, so a run keeps it


@dataclass(frozen=True)
class ParallelConfig:
    ep: Annotated[int, at_least(1)] = 1
    cp: Annotated[int | None, at_least(1)] = None  # ranks that split each sequence; None: only if nothing else fits
    max_rows: Annotated[int | None, at_least(1)] = None  # that a rank accepts in one layer; None: dropless
    dispatch: Annotated[str | None, one_of("counted", "fixed")] = None  # None: the quicker one for this job
    # Steps between chances to move experts between ranks. 0: never. None: 100, wherever they can move.
    rebalance_every: Annotated[int | None, at_least(0)] = None
    timeout: Annotated[float, POSITIVE] = 600.0  # seconds, for every collective from the first step on
    start_timeout: Annotated[float, POSITIVE] = 21600.0  # before that, when a rank may be downloading or tokenising

    @property
    def cp_size(self) -> int:
        """Once the job has chosen."""
        return self.cp or 1

    @property
    def fewest_ranks(self) -> int:
        return max(math.lcm(self.ep, self.cp_size), 1)


@dataclass(frozen=True)
class TrainConfig:
    steps: Annotated[int, at_least(0)] = 200  # 0: only evaluate
    epochs: Annotated[float | None, POSITIVE] = None  # passes over the data, in the place of steps
    seq_len: Annotated[int, at_least(1)] = 128
    max_seq_len: Annotated[int | None, at_least(1)] = None  # up to which seq_len doubles until the conversations fit
    global_batch_size: Annotated[int, at_least(1)] = 16  # sequences
    micro_batch_size: Annotated[int | None, at_least(1)] = None  # sequences; None: chosen to fit the GPU
    fallback_micro_batch_size: Annotated[int | None, at_least(1)] = None  # if it cannot be; None: a rank's whole share
    precision: Annotated[str | None, one_of("bf16", "fp32")] = None  # None: bf16 on a GPU
    device: Annotated[str | None, one_of("cuda", "cpu")] = None  # None: a GPU if there is one
    seed: Annotated[int, at_least(0)] = 0
    recompute: Annotated[str | None, one_of("none", "experts", "most", "all")] = None  # None: as little as fits
    spared_layers: Annotated[int | None, at_least(0)] = None  # so many take the level before `recompute`
    activation_checkpointing: bool | None = None  # True stands for recompute="all", and False for "none"
    reduce_once: bool | None = None  # FSDP2 gathers and reduces once a step, not a micro-batch; None: if it fits
    compile: bool | None = None  # None: on a GPU
    cuda_graphs: bool | None = None  # None: on a GPU, where the job allows it
    loss: Annotated[str, one_of("fused", "logits")] = "fused"  # "logits": the model's head and torch's cross-entropy
    eval_every: Annotated[int, at_least(0)] = 100  # and at the last step; 0: never
    samples: list[str] = field(default_factory=list)  # prompts that the model continues at each evaluation
    sample_tokens: Annotated[int, at_least(1)] = 64  # the most that a sample may have
    max_skipped_steps: Annotated[int, at_least(1)] = 10  # in a row, for non-finite gradients
    freeze: list[str] = field(default_factory=list)  # patterns of parameters that do not train, such as "routers"
    profile_step: Annotated[int | None, at_least(1)] = None


@dataclass(frozen=True)
class OptimizerConfig:
    name: Annotated[str, one_of("adamw", "muon")] = "adamw"
    lr: Annotated[float, NOT_NEGATIVE] = 3e-4
    betas: Annotated[list[float], _BETAS] = field(default_factory=lambda: [0.9, 0.95])
    eps: Annotated[float, POSITIVE] = 1e-8
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0.1
    max_grad_norm: Annotated[float | None, POSITIVE] = 1.0
    schedule: Annotated[str, one_of("cosine", "wsd", "constant")] = "cosine"
    warmup_steps: Annotated[int | float, _STEPS_OR_FRACTION] = 20  # below 1, a fraction of the schedule
    schedule_steps: Annotated[int | None, at_least(1)] = None  # where the decay ends; None: train.steps
    decay_fraction: Annotated[float, FRACTION] = 0.2  # the share of the schedule over which WSD decays
    final_lr_fraction: Annotated[float, FRACTION] = 0.1
    precision: Annotated[str, one_of("fp32", "lean")] = "fp32"  # "lean": both moments in 2 bytes, not 8
    groups: dict[str, Any] = field(default_factory=dict)  # by name: the patterns to `match`, and their own settings
    offload: bool | None = None  # keeps the state in host memory; None: only if nothing else fits

    def check(self) -> None:
        if self.precision != "lean":
            return
        within = all(beta <= largest for beta, largest in zip(self.betas, LARGEST_BETAS, strict=True))
        require(within, "optimizer.betas", f"at most {list(LARGEST_BETAS)} for optimizer.precision=lean", self.betas)


@dataclass(frozen=True)
class CheckpointConfig:
    every: Annotated[int, at_least(0)] = 100  # and at the last step; 0: never
    keep: Annotated[int, at_least(1)] = 2
    keep_every: Annotated[int, at_least(0)] = 0  # steps between milestones, which are never deleted; 0: none
    allow_changes: list[str] = field(default_factory=list)  # keys that may differ from the checkpoint's, or "data"
    require_room: bool = True  # refuse a job whose checkpoints would not fit on the disk or in host memory
    exportable: bool | None = None  # refuse a job that could not be exported; None: if it starts from trained weights

    @property
    def saves(self) -> bool:
        """Without being told to by a signal."""
        return self.every > 0 or self.keep_every > 0

    def is_milestone(self, step: int) -> bool:
        return self.keep_every > 0 and step % self.keep_every == 0

    def is_due(self, step: int, last_step: int) -> bool:
        if not self.saves:
            return False
        return step == last_step or self.is_milestone(step) or (self.every > 0 and step % self.every == 0)

    def most_on_disk(self, first_step: int, last_step: int) -> int:
        """How many checkpoints of these steps exist at once. An old one is deleted only when the new one is whole."""

        def multiples(of: int) -> int:
            return of and last_step // of - (first_step - 1) // of

        if not self.saves:
            return 0
        others = multiples(self.every) - multiples(math.lcm(self.every, self.keep_every))
        others += not self.is_due(last_step, last_step + 1)
        return multiples(self.keep_every) + min(others, self.keep + 1)


@dataclass(frozen=True)
class RunConfig:
    dir: Annotated[str | None, NOT_EMPTY] = None  # None: a folder under runs/ that is named for the settings
    branch_from: Annotated[str | None, NOT_EMPTY] = None  # a checkpoint, or a run, that this run starts as a copy of
    tensorboard: bool = False


@dataclass(frozen=True)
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


def may_split_sequences(config: Config) -> bool:
    """Unasked. With `max_rows`, other rows would be dropped."""
    return config.engine.name == "fsdp" and config.parallel.max_rows is None


def least_cp_size(config: Config, ranks: int) -> int:
    """`parallel.cp`. If that is open, it is 1 unless a step has fewer sequences than there are ranks."""
    batch = config.train.global_batch_size
    must_split = batch < ranks and may_split_sequences(config)
    return config.parallel.cp or (ranks // math.gcd(ranks, batch) if must_split else 1)


def moe_overrides(config: Config) -> dict[str, Any]:
    return {key: value for key, value in asdict(config.moe).items() if value is not None}


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """{"train": {"steps": 3}} as {"train.steps": 3}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def config_from(tree: Tree) -> Config:
    """The inverse of `asdict`. A key that `tree` lacks is at its default."""
    return Config(**{section.name: section.type(**tree.get(section.name, {})) for section in fields(Config)})  # type: ignore[operator]


def changed(config: Config, values: Mapping[str, Any]) -> Config:
    """A copy with other values under some dotted keys, as in `changed(config, {"train.steps": 3})`."""
    return config_from(tree_of(values, over=asdict(config)))


def tree_of(values: Mapping[str, Any], over: Tree | None = None) -> Tree:
    """The inverse of `flatten`. It writes into `over`, if that is given."""
    tree = {} if over is None else over
    for key, value in values.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[name] = copy.deepcopy(value)
    return tree


def by_key(config: Config) -> dict[str, Any]:
    """Each setting under SECTION.NAME. Unlike `flatten`, this leaves a dict such as `model.config` whole."""
    return {f"{section}.{name}": value for section, values in asdict(config).items() for name, value in values.items()}


DEFAULTS = by_key(Config())
