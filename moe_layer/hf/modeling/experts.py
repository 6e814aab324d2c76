"""Our experts in the body of transformers' experts module, under our router or under the family's own."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from moe_layer.core.types import Adapter
from moe_layer.dispatcher import LocalExperts
from moe_layer.hf.internals import apply_gate, apply_post_expert_norm
from moe_layer.hf.modeling.activations import fused_activation
from moe_layer.hf.modeling.mixing import mix_in
from moe_layer.nn.adopted import AdoptedExperts
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.counting import state_for
from moe_layer.nn.experts import Experts
from moe_layer.ops.unfused import UnfusedExperts


def is_on_interface(module: nn.Module) -> bool:
    """Whether `use_experts_implementation` has declared the module's layout, and so promised what it computes."""
    return all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "_apply_gate"))


def has_post_expert_norm(experts: nn.Module) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def is_fused(experts: nn.Module) -> bool:
    return fused_activation(experts) is not None and not has_post_expert_norm(experts)


class StockActivationExperts(Experts):
    """The module's own activation runs between two grouped GEMMs, and its own norm, if any, after them.

    `config.activation` says only whether there is a gate.
    """

    is_fused = False

    def local_experts(self, x: Tensor, adapter: Adapter | None) -> LocalExperts:
        config = self.config
        return UnfusedExperts(
            self.local_weights(adapter),
            functools.partial(apply_gate, self) if self.has_gate else self.act_fn,  # type: ignore[arg-type]
            config.pre_mul,
            config.transposed,
            config.backend,
            self.lora.dropout if self.training and self.lora is not None else 0.0,
            self._local_norm() if has_post_expert_norm(self) else None,
        )

    def _local_norm(self) -> Any:
        """The norm's weights may be stacked over the experts, and then this rank uses its part, as of the matrices."""
        weights = {
            f"experts.{name}": self.placement.operand(parameter, cast=False)
            for name, parameter in self.named_parameters()
            if not name.startswith((*self.matrix_names, "lora."))
        }
        return lambda rows, expert_of_row: functional_call(_Norm(self), weights, (rows, expert_of_row))


class _Norm(nn.Module):
    """`functional_call` calls a module, and the norm is a method."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, rows: Tensor, expert_of_row: Tensor) -> Tensor:
        return apply_post_expert_norm(self.experts, rows, expert_of_row)


class AdoptedStockActivationExperts(StockActivationExperts, AdoptedExperts):
    pass


def take_over(experts: Any, config: MoEConfig, *, adopted: bool) -> None:
    """Turns a stock experts module into ours, in place. An `adopted` one is still called by the stock block."""
    if is_fused(experts):
        ours = AdoptedExperts if adopted else Experts
    else:
        ours = AdoptedStockActivationExperts if adopted else StockActivationExperts
    up = "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"
    mix_in(ours, experts, gate_up_proj=up, gate_up_proj_bias=f"{up}_bias")
    experts.config, experts.lora, experts.matrix_names = config, None, (up, "down_proj")
    if not config.expert_bias:
        setattr(experts, f"{up}_bias", None)
        experts.down_proj_bias = None
    if adopted:
        experts.state = state_for(config)
