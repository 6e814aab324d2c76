"""The layer's configuration."""

import math
import warnings
from dataclasses import KW_ONLY, dataclass, fields

from moe_layer.core.backends import BACKENDS
from moe_layer.core.checks import require, require_int, require_one_of
from moe_layer.core.types import ACTIVATIONS, Activation
from moe_layer.ops.fp8 import require_fp8_fits


@dataclass(frozen=True)
class MoEConfig:
    """Everything that defines a layer. `docs/layer.md` describes each field."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    _: KW_ONLY

    score: str = "softmax"  # or "sigmoid"
    score_before_topk: bool = True  # False: choose on the logits, then score only the K chosen
    renormalize: bool = False  # the K weights sum to 1
    routing_scale: float = 1.0  # multiplies the weights, after renormalising
    pre_mul: bool = False  # True: the weight scales the expert's input, else its output
    num_groups: int = 1  # a group of neighbouring experts scores the sum of its best two
    top_groups: int | None = None  # tokens choose within this many groups; None: all
    router_bias: bool = False
    selection_bias: bool = False  # sways the choice, not the weights; implied by bias_update_rate
    jitter: float = 0.0  # in training, the router's input is multiplied by U(1 - jitter, 1 + jitter)
    skip_padding: bool = True  # False: masked tokens still get an output, and only balancing ignores them
    capacity_factor: float | None = None  # None: dropless

    aux_loss_weight: float = 0.0
    aux_loss_scope: str = "micro_batch"  # or "sequence", "global_batch"
    z_loss_weight: float = 0.0
    bias_update_rate: float = 0.0

    activation: str = "swiglu"  # one of ACTIVATIONS; "relu2", "gelu" and "gelu_tanh" have no gate
    activation_limit: float = 7.0  # where the clamped activations clamp
    expert_bias: bool = False
    transposed: bool = False  # expert matrices are [E, in, out]
    interleaved: bool = False  # gate and up alternate in gate_up_proj
    shared_intermediate_size: int = 0  # 0: no shared expert
    shared_expert_gate: bool = False  # a learnt sigmoid gate scales the shared expert
    init_std: float = 0.02

    backend: str = "auto"  # or "torch", "triton", "hopper"
    fp8: bool = False  # the routed experts' products, on Hopper

    def __post_init__(self) -> None:
        self._check_types()
        self._check_choice()
        if self.interleaved:
            expected = f"False for {self.activation}, which has no gate"
            require(Activation(self.activation).gated, "interleaved", expected, True)
        if self.fp8:
            require_fp8_fits(self.hidden_size, self.intermediate_size)
        if self.shared_expert_gate:
            require(self.shared_intermediate_size > 0, "shared_intermediate_size", "positive for a gate to scale", 0)
        if self.top_k == 1 and self.weights_sum_to_one:
            warnings.warn(
                "with top_k=1 and renormalised weights (or softmax after top-k) every routing weight is constant, "
                "so the router gets no gradient from the task loss",
                stacklevel=3,
            )

    @property
    def up_width(self) -> int:
        """The outputs of an expert's up projection, which holds the gate too."""
        return Activation(self.activation).up_width(self.intermediate_size)

    @property
    def weights_sum_to_one(self) -> bool:
        return self.renormalize or (self.score == "softmax" and not self.score_before_topk)

    @property
    def has_aux_loss(self) -> bool:
        return self.aux_loss_weight > 0 or self.z_loss_weight > 0

    def _check_types(self) -> None:
        for name in ("hidden_size", "intermediate_size", "num_experts", "top_k", "num_groups"):
            require_int(name, getattr(self, name), 1)
        require_int("shared_intermediate_size", self.shared_intermediate_size, 0)
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                require(isinstance(value, bool), field.name, "True or False", value)
            elif field.type is float or (field.name == "capacity_factor" and value is not None):
                is_number = isinstance(value, int | float) and not isinstance(value, bool)
                require(is_number and 0 <= value < math.inf, field.name, "a finite number, not negative", value)
        for name in ("routing_scale", "activation_limit", "capacity_factor"):
            require(getattr(self, name) != 0, name, "positive", 0)
        require(self.jitter < 1, "jitter", "below 1", self.jitter)
        require_one_of("score", self.score, ("softmax", "sigmoid"))
        require_one_of("aux_loss_scope", self.aux_loss_scope, ("micro_batch", "sequence", "global_batch"))
        require_one_of("activation", self.activation, ACTIVATIONS)
        require_one_of("backend", self.backend, BACKENDS)

    def _check_choice(self) -> None:
        E, groups = self.num_experts, self.num_groups
        require(self.top_k <= E, "top_k", f"at most num_experts ({E})", self.top_k)
        require(E % groups == 0, "num_groups", f"a divisor of num_experts ({E})", groups)
        if self.top_groups is not None:
            require_int("top_groups", self.top_groups, 1)
            require(self.top_groups <= groups, "top_groups", f"at most num_groups ({groups})", self.top_groups)
            allowed = self.top_groups * E // groups
            require(self.top_k <= allowed, "top_k", f"at most the {allowed} experts of top_groups groups", self.top_k)
