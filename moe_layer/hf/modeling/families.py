"""What each family's MoE block computes, as data. Sizes, layouts and the activation are read off the block itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch import nn

from moe_layer.core.checks import require, require_one_of
from moe_layer.nn.config import MoEConfig

CONFIG_FIELDS = tuple(config_field.name for config_field in fields(MoEConfig))


@dataclass(frozen=True, kw_only=True)
class Family:
    """`register_family` describes the fields."""

    router: str = "gate"
    fixed: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    selection_bias: str | None = None
    shared_expert: str | None = None
    shared_expert_gate: str | None = None
    input_jitter: str | None = None
    also_returns: str | None = None
    flattens: bool = False

    def __post_init__(self) -> None:
        for name in (*self.fixed, *self.options):
            require_one_of("a key of fixed or options", name, CONFIG_FIELDS)
        require_one_of("also_returns", self.also_returns, (None, "logits", "weights"))
        if self.shared_expert_gate:
            require(self.shared_expert is not None, "shared_expert", "named, for shared_expert_gate to scale", None)

    @property
    def config_attributes(self) -> dict[str, str]:
        """For each `MoEConfig` field that the model's config can hold, the attribute that holds it."""
        return {"top_k": "num_experts_per_tok", **self.options}


_QWEN3 = Family(options={"renormalize": "norm_topk_prob"})
_QWEN2 = replace(_QWEN3, shared_expert="shared_expert", shared_expert_gate="shared_expert_gate")
_DEEPSEEK = Family(
    fixed={"score": "sigmoid"},
    options={
        "renormalize": "norm_topk_prob",
        "routing_scale": "routed_scaling_factor",
        "num_groups": "n_group",
        "top_groups": "topk_group",
    },
    selection_bias="e_score_correction_bias",
    shared_expert="shared_experts",
)

# Keyed by the name of the block's class, so that no model's code is imported before it is used.
_FAMILIES: dict[str | type[nn.Module], Family] = {
    "Qwen3MoeSparseMoeBlock": _QWEN3,
    "OlmoeSparseMoeBlock": _QWEN3,
    "Qwen2MoeSparseMoeBlock": _QWEN2,
    "Qwen3NextSparseMoeBlock": _QWEN2,
    "Qwen3_5MoeSparseMoeBlock": replace(_QWEN2, options={}, fixed={"renormalize": True}),
    "MixtralSparseMoeBlock": Family(fixed={"renormalize": True}, input_jitter="jitter_noise"),
    "DeepseekV3MoE": _DEEPSEEK,
    "Glm4MoeMoE": _DEEPSEEK,
    "GraniteMoeMoE": Family(router="router", fixed={"score_before_topk": False}),
    "GptOssMLP": Family(router="router", fixed={"score_before_topk": False}, also_returns="weights"),
    "Llama4TextMoe": Family(
        router="router",
        fixed={"score": "sigmoid", "score_before_topk": False, "pre_mul": True, "transposed": True},
        shared_expert="shared_expert",
        also_returns="logits",
        flattens=True,
    ),
}


def register_family(
    block: type[nn.Module] | str,
    *,
    router: str = "gate",
    fixed: Mapping[str, Any] | None = None,
    options: Mapping[str, str] | None = None,
    selection_bias: str | None = None,
    shared_expert: str | None = None,
    shared_expert_gate: str | None = None,
    input_jitter: str | None = None,
    also_returns: str | None = None,
    flattens: bool = False,
) -> None:
    """Teaches `swap` another kind of MoE block. Its `experts` child must hold `gate_up_proj` and `down_proj`.

    Args:
        block: the block's class, or its name. Subclasses do not match: they may compute something else.
        router: the child that holds the router's `weight`, and its `bias` if it has one.
        fixed: `MoEConfig` fields whose value the family always has, as in {"score": "sigmoid"}.
        options: `MoEConfig` fields that the model's config holds, as in {"renormalize": "norm_topk_prob"}.
            `top_k` is `num_experts_per_tok` unless it is named here.
        selection_bias: the router's buffer that sways the choice of experts.
        shared_expert: the child that every token visits.
        shared_expert_gate: the child whose sigmoid scales the shared expert.
        input_jitter: the block's attribute j, if training multiplies the block's whole input by U(1 - j, 1 + j).
        also_returns: "logits" or "weights", if the block returns a pair.
        flattens: the block returns [T, H], whatever the shape of its input.
    """
    is_module_class = isinstance(block, type) and issubclass(block, nn.Module)
    require(is_module_class or isinstance(block, str), "block", "a torch.nn.Module class or its name", block)
    _FAMILIES[block] = Family(
        router=router,
        fixed=dict(fixed or {}),
        options=dict(options or {}),
        selection_bias=selection_bias,
        shared_expert=shared_expert,
        shared_expert_gate=shared_expert_gate,
        input_jitter=input_jitter,
        also_returns=also_returns,
        flattens=flattens,
    )


def family_of(module: nn.Module) -> Family | None:
    return _FAMILIES.get(type(module)) or _FAMILIES.get(type(module).__name__)
