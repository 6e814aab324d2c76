"""All that a job's memory and time depend on, as one value that can be varied."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from moe_layer.hf.fast.context import largest_cp_size
from moe_layer.lora.files import stored_settings
from moe_layer.optim.loans import scales_exactly
from moe_layer.optim.rules import state_bytes
from moe_layer.parallel.checkpoint.manifest import read_manifest
from moe_layer.parallel.dispatch.connect import suits_fixed_dispatch
from moe_layer.step.activations import Activations
from moe_layer.step.halves import LEAST_MICRO_BATCHES
from moe_layer.step.recompute import Recompute
from moe_layer.train.models.lora import experts_format
from moe_layer.train.models.source import Source
from moe_layer.train.planning.sizes import ModelSizes, empty_model, sizes_of
from moe_layer.train.settings.config import Config, least_cp_size, may_split_sequences


class Choice(NamedTuple):
    """The settings that a plan decides."""

    micro_batch_size: int
    recompute: str
    reduces_once: bool = False  # weights stay gathered, and their gradients unreduced, through a step
    offloads: bool = False  # the optimizer's state is in host memory
    cp: int = 1
    spared_layers: int = 0  # so many take the level before `recompute`

    @property
    def by_layer(self) -> Recompute:
        return Recompute(self.recompute, self.spared_layers)


@dataclass(frozen=True)
class Setup:
    model: ModelSizes
    ranks: int
    ep: int
    seq_len: int
    global_batch_size: int
    micro_batch_size: int | None  # None: open
    recompute: str | None  # None: open
    reduce_once: bool | None  # None: open
    itemsize: int  # of the dtype that the model computes in
    lean: bool
    lora_rank: int  # 0: all weights train
    packed: str | None  # the format of frozen experts
    zero_stage: int | None  # None: FSDP2
    offloads: bool | None  # None: only if nothing else fits
    fused_loss: bool
    dispatch: str | None  # None: open
    compiled: bool
    adapts_experts: bool = True  # if there are adapters
    adapters_scale: float = 1.0
    optimizer: str = "adamw"
    cp: int = 1
    is_cp_open: bool = False  # `cp` is then the least that the batch allows
    largest_cp: int = 1  # that the model and the other settings allow; its divisors do too
    spared_layers: int = 0  # if `recompute` is not open

    def under(self, choice: Choice) -> "Setup":
        """Memory and time are counted on this."""
        return replace(self, micro_batch_size=choice.micro_batch_size, offloads=choice.offloads, cp=choice.cp)

    @property
    def rows(self) -> int:
        """A rank's sequences in one step."""
        return self.global_batch_size * self.cp // self.ranks

    @property
    def run_tokens(self) -> int:
        """Of each of those sequences, the tokens that go through this rank's layers."""
        return -(-self.seq_len // self.cp)

    @property
    def dp(self) -> int:
        """How many ranks compute with the same experts."""
        return self.ranks // self.ep

    @property
    def fixed_dispatch(self) -> bool:
        return suits_fixed_dispatch(self.model.moes, self.ep) if self.dispatch is None else self.dispatch == "fixed"

    @property
    def activations(self) -> Activations:
        return Activations(
            self.model.layers,
            self.model.hidden,
            self.itemsize,
            self.compiled,
            ep=self.ep,
            fixed_dispatch=self.fixed_dispatch,
            frozen=self.lora_rank > 0,
            lora_rank=self.lora_rank * self.adapts_experts,
            packed=self.packed,
            gathers_experts=self.dp > 1 and self.zero_stage is None,
        )

    @property
    def trained_dense(self) -> int:
        width = self.model.adapted_root_width + sum(layer.adapted_width for layer in self.model.layers)
        return self.lora_rank * width if self.lora_rank else self.model.dense - self.model.frozen_dense

    @property
    def trained_experts(self) -> int:
        adapters = self.adapts_experts * sum(layer.expert_adapters for layer in self.model.layers)
        return self.lora_rank * adapters if self.lora_rank else self.model.experts - self.model.frozen_experts

    @property
    def trained(self) -> int:
        return self.trained_dense + self.trained_experts

    @property
    def muon_parameters(self) -> int:
        """The embedding and the head stay with AdamW. So do the layers' few vectors, which are not told apart here."""
        if self.optimizer != "muon":
            return 0
        return self.trained if self.lora_rank else max(self.trained - self.model.root, self.trained_experts)

    @property
    def state_bytes(self) -> int:
        """The optimizer's, of all ranks."""
        muon, adamw = (state_bytes(rule, "lean" if self.lean else "fp32") for rule in ("muon", "adamw"))
        return muon * self.muon_parameters + adamw * (self.trained - self.muon_parameters)

    @property
    def lent(self) -> int:
        """The parameters of all ranks that lend their memory to their gradients, as engines/lending.py decides."""
        if not self.offloads or self.zero_stage is not None or self.dp > 1 or self.itemsize > 2:
            return 0
        if self.lora_rank:
            return self.trained_experts * (scales_exactly(self.adapters_scale) and scales_exactly(self.ep))
        return 0 if any(moe.fp8 or moe.backend == "torch" for moe in self.model.moes) else self.trained_experts

    @property
    def host_bytes(self) -> int:
        """What all ranks keep in host memory and move in each step, if they offload."""
        are_halved = not self.lora_rank and self.rows // (self.micro_batch_size or 1) >= LEAST_MICRO_BATCHES
        return self.state_bytes + self.lent * (2 if are_halved else 4)

    @property
    def embedding_on_host(self) -> int:
        """In bytes. FSDP2 leaves frozen weights alone only beside packed experts on one rank."""
        moves = self.offloads and self.zero_stage is None and self.packed is not None and self.ranks == 1
        return self.model.untied_embedding * self.itemsize if moves else 0


def setup_of(config: Config, source: Source, ranks: int) -> Setup:
    """What the settings leave open is taken as it is on a GPU."""
    train, model = config.train, empty_model(source)
    adapters = _adapters(config, source, model)
    sizes, deepspeed = sizes_of(model, adapters["modules"], train.freeze), config.engine.name == "deepspeed"
    offload = config.engine.config.get("zero_optimization", {}).get("offload_optimizer") or {}
    return Setup(
        model=sizes,
        ranks=ranks,
        ep=config.parallel.ep,
        seq_len=train.seq_len,
        global_batch_size=train.global_batch_size,
        micro_batch_size=train.micro_batch_size,
        recompute=train.recompute,
        spared_layers=train.spared_layers or 0,
        reduce_once=train.reduce_once,
        itemsize=4 if train.precision == "fp32" else 2,
        lean=config.optimizer.precision == "lean",
        lora_rank=adapters["rank"],
        adapts_experts=adapters.get("experts", True),
        adapters_scale=(adapters.get("alpha") or adapters["rank"]) / max(adapters["rank"], 1),
        packed=experts_format(config, source) if adapters["rank"] else None,
        zero_stage=config.engine.zero_stage if deepspeed else None,
        offloads=offload.get("device", "none") != "none" if deepspeed else config.optimizer.offload,
        fused_loss=train.loss == "fused",
        dispatch=config.parallel.dispatch or ("counted" if _suits_counted_dispatch(config, sizes) else None),
        compiled=train.compile is not False,
        optimizer=config.optimizer.name,
        cp=least_cp_size(config, ranks),
        is_cp_open=config.parallel.cp is None,
        largest_cp=largest_cp_size(model) if may_split_sequences(config) else 1,
    )


def _suits_counted_dispatch(config: Config, sizes: ModelSizes) -> bool:
    """Only it can bound the rows. And without the fused kernels, fixed dispatch computes on room for the worst case."""
    unfused = config.lora.dropout > 0 or any(moe.backend == "torch" for moe in sizes.moes)
    return config.parallel.max_rows is not None or unfused


def _adapters(config: Config, source: Source, model: Any) -> dict[str, Any]:
    """Their rank and their linear layers: a checkpoint's, or else those of the settings and the starting adapter."""
    lora = config.lora
    if source.checkpoint is not None and (earlier := read_manifest(source.checkpoint).get("lora")):
        return earlier["settings"]
    stored: Any = {"rank": 0, "modules": []} if lora.adapter is None else stored_settings(model, lora.adapter)
    return {
        "rank": lora.rank or stored["rank"],
        "alpha": lora.alpha or stored.get("alpha"),
        "modules": [*lora.modules, *stored["modules"]],
        "experts": lora.experts,
    }
