"""What each family's MoE block computes, as data: its entry. Sizes, layouts and the activation are read off the block.

An entry is written from the family's code, never inferred: routers of one shape compute different things.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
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
    when: Mapping[str, Any] = field(default_factory=dict)  # attributes of the block or its children, by path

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
_RENORMALISED = Family(fixed={"renormalize": True})
_MIXTRAL = replace(_RENORMALISED, input_jitter="jitter_noise")
_GRANITE = Family(router="router", fixed={"score_before_topk": False})
_COHERE_ROUTERS = {
    "softmax": Family(fixed={"score_before_topk": False}),
    "sigmoid": replace(_QWEN3, fixed={"score": "sigmoid", "score_before_topk": False}),
}
# Where it averages its shared and routed experts, it keeps its own router.
_COHERE = tuple(
    replace(family, shared_expert=shared, when={"gate.expert_selection_fn": score, **when})
    for score, family in _COHERE_ROUTERS.items()
    for shared, when in (
        (None, {"num_shared_experts": 0}),
        ("shared_experts", {"shared_expert_combination_strategy": "sum"}),
    )
)

# Keyed by the name of the block's class, so that no model's code is imported before it is used.
_FAMILIES: dict[str | type[nn.Module], Family | tuple[Family, ...]] = {
    "Qwen3MoeSparseMoeBlock": _QWEN3,
    "Qwen3OmniMoeThinkerTextSparseMoeBlock": _QWEN3,
    "OlmoeSparseMoeBlock": _QWEN3,
    "FlexOlmoSparseMoeBlock": _QWEN3,
    "MellumSparseMoeBlock": _QWEN3,
    "Qwen3VLMoeTextSparseMoeBlock": _RENORMALISED,
    "Qwen2MoeSparseMoeBlock": _QWEN2,
    "Qwen3NextSparseMoeBlock": _QWEN2,
    "Qwen3OmniMoeTalkerTextSparseMoeBlock": _QWEN2,
    "Qwen4MoeTextSparseMoeBlock": _QWEN2,
    "Qwen3_5MoeSparseMoeBlock": replace(_QWEN2, options={}, fixed={"renormalize": True}),
    "MixtralSparseMoeBlock": _MIXTRAL,
    "MiniMaxSparseMoeBlock": _MIXTRAL,
    "DeepseekV3MoE": _DEEPSEEK,
    "DeepseekV32MoE": _DEEPSEEK,
    "Dots1MoE": _DEEPSEEK,
    "Dots3NoteTextMoE": _DEEPSEEK,
    "ExaoneMoeSparseMoEBlock": _DEEPSEEK,
    "Glm4MoeMoE": _DEEPSEEK,
    "Glm4MoeLiteMoE": _DEEPSEEK,
    "Glm4vMoeTextMoE": _DEEPSEEK,
    "GlmMoeDsaMoE": _DEEPSEEK,
    "KimiLinearMoE": _DEEPSEEK,
    "MiniCPM5MoeMoE": _DEEPSEEK,
    "SolarOpenMoE": _DEEPSEEK,
    # Where its experts work on a narrower latent, it keeps its own router.
    "NemotronHMoE": replace(_DEEPSEEK, when={"fc1_latent_proj.__class__": nn.Identity}),
    "GraniteMoeMoE": _GRANITE,
    "GraniteMoeSWAMoE": _GRANITE,
    "GraniteMoeHybridMoE": _GRANITE,
    "GraniteMoeSharedMoE": _GRANITE,
    "Cohere2MoeSparseMoeBlock": _COHERE,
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
    """Adds an entry, so that `swap` gives another kind of MoE block our router and our balancing.

    The block's `experts` child must be on transformers' experts interface, or hold `gate_up_proj` and `down_proj`.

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
    entry = _FAMILIES.get(type(module)) or _FAMILIES.get(type(module).__name__) or ()
    for family in entry if isinstance(entry, tuple) else (entry,):
        if all(attrgetter(path)(module) == value for path, value in family.when.items()):
            return family
    return None
