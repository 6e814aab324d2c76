"""x ─ router ─ dispatch ─ fused experts ─ combine ─ (+ shared expert) ─ y"""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from moe_layer.core.autograd_state import in_backward
from moe_layer.core.checks import FLOATS, INDICES, require, require_one_of, require_tensor
from moe_layer.core.precision import is_autocast
from moe_layer.core.types import Routing
from moe_layer.dispatcher import Dispatcher, DrivingDispatcher
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import Experts, SharedExpert
from moe_layer.nn.router import Router

Part = TypeVar("Part", bound=nn.Module)


class MoELayer(nn.Module):
    """A Mixture-of-Experts feed-forward layer: [..., H] in and out."""

    # transformers calls a block without a mask, so the decoder layer lends it one for the length of its forward.
    padding_mask: Tensor | None = None
    was_masked = False  # in the decoder layer's latest forward

    def __init__(
        self, config: MoEConfig, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        require(isinstance(config, MoEConfig), "config", "a MoEConfig", type(config))
        require_one_of("dtype", dtype, (None, *FLOATS))
        self.config = config
        self.router = Router(config, device=device, dtype=dtype)
        self.experts = Experts(config, device=device, dtype=dtype)
        shared = config.shared_intermediate_size > 0
        self.shared_expert = SharedExpert(config, device=device, dtype=dtype) if shared else None

    def forward(self, x: Tensor, mask: Tensor | None = None, routing: Routing | Tensor | None = None) -> Tensor:
        """
        Args:
            mask: [...], True for real tokens. The others cost nothing, count nowhere and come back as zeros.
            routing: replaces the router's choice. A `Routing` is used as it is. Expert ids alone, [..., K], are
                weighted by the router, which then trains as usual.
        """
        mask = self._lent_mask(x) if mask is None else mask
        x = self._masked(x, mask)
        return self._through_experts(x, self._route(x, mask, routing))

    @property
    def dispatcher(self) -> Dispatcher | DrivingDispatcher:
        """The experts'. Setting it sets theirs."""
        return _unwrapped(self.experts, Experts).dispatcher

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dispatcher":  # not a property's setter, which `nn.Module` bypasses for a value that is a module
            _unwrapped(self.experts, Experts).dispatcher = value
        else:
            super().__setattr__(name, value)

    def _lent_mask(self, x: Tensor) -> Tensor | None:
        if self.padding_mask is not None:
            return self.padding_mask.to(x.device).reshape(x.shape[:-1])
        config = self.config
        shapes_gradients = config.has_aux_loss or config.skip_padding or config.capacity_factor is not None
        if shapes_gradients and not torch.compiler.is_compiling() and self.was_masked and in_backward():
            raise RuntimeError(
                "activation checkpointing is recomputing an MoE block without its decoder layer, which holds the "
                "attention mask. Checkpoint whole decoder layers, as model.gradient_checkpointing_enable() does"
            )
        return None

    def _masked(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Whatever padding holds must not reach a weight's gradient."""
        self._check(x, mask)
        return x.masked_fill(~mask[..., None], 0) if mask is not None and self.config.skip_padding else x

    def _through_experts(self, x: Tensor, routing: Routing) -> Tensor:
        tokens = x.reshape(-1, self.config.hidden_size)
        y = self.experts(tokens, routing, lambda: self._shared_output(tokens), _unwrapped(self.router, Router).state)
        # Not an autograd view: `y += ...` on one would remove the hook from which FSDP2 starts its backward.
        return torch.ops.aten._unsafe_view(y, x.shape)

    def _route(self, x: Tensor, mask: Tensor | None, routing: Routing | Tensor | None) -> Routing:
        if routing is None:
            return self.router(x, mask)
        if isinstance(routing, Routing):
            expert_ids = self._per_token("routing.expert_ids", routing.expert_ids, x, INDICES)
            weights = self._per_token("routing.weights", routing.weights, x, FLOATS)
            return self.router.replay(Routing(expert_ids, weights, max_pairs=routing.max_pairs), mask)
        return self.router(x, mask, self._per_token("routing", routing, x, INDICES).long())

    def _shared_output(self, tokens: Tensor) -> Tensor | None:
        return None if self.shared_expert is None else self.shared_expert(tokens)

    def _check(self, x: Tensor, mask: Tensor | None) -> None:
        require(isinstance(x, Tensor), "x", "a tensor", type(x))
        weight: Any = getattr(self.experts, "down_proj", None)  # a sharded, adapted or packed one may yet be cast
        binds = type(weight) is nn.Parameter and weight.is_floating_point() and not is_autocast(x)
        dtypes = (weight.dtype,) if binds else FLOATS
        require_tensor("x", x, (*x.shape[:-1], self.config.hidden_size), dtypes)
        if x.device != self.router.weight.device:
            raise ValueError(f"x must be on {self.router.weight.device}, like the layer, got {x.device}")
        if mask is not None:
            require_tensor("mask", mask, x.shape[:-1], (torch.bool,), x.device)

    def _per_token(self, name: str, values: Tensor, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """Checks that `values` is [T, K] or [..., K], and returns it as [T, K]."""
        tokens = (x.shape[:-1].numel(),) if getattr(values, "ndim", 2) == 2 else x.shape[:-1]
        require_tensor(name, values, (*tokens, self.config.top_k), dtypes, x.device)
        return values.reshape(-1, self.config.top_k)


def _unwrapped(module: Any, kind: type[Part]) -> Part:
    """PEFT may have wrapped it."""
    return module if isinstance(module, kind) else _unwrapped(module.get_base_layer(), kind)


def moe_layers(model: nn.Module) -> Iterator[tuple[str, MoELayer]]:
    """Every `MoELayer` in `model`, itself included, with its name."""
    return ((name, module) for name, module in model.named_modules() if isinstance(module, MoELayer))
