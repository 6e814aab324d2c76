"""x ─ router ─ dispatch ─ fused experts ─ combine ─ (+ shared expert) ─ y"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from moe_layer.autograd_state import in_backward, in_function_forward
from moe_layer.checks import FLOATS, INDICES, require, require_one_of, require_tensor
from moe_layer.config import MoEConfig
from moe_layer.dispatcher import Dispatcher, LocalDispatcher
from moe_layer.experts import Experts, SharedExpert
from moe_layer.precision import is_autocast
from moe_layer.router import Router
from moe_layer.routing import Routing


class MoELayer(nn.Module):
    """A Mixture-of-Experts feed-forward layer: [..., H] in and out."""

    dispatcher: Dispatcher = LocalDispatcher()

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
        self._check(x, mask)
        if mask is not None and self.config.skip_padding:
            x = x.masked_fill(~mask[..., None], 0)  # whatever padding holds must not reach a weight's gradient
        tokens = x.reshape(-1, self.config.hidden_size)

        transfer = self.dispatcher.dispatch(tokens, self._route(x, mask, routing))
        shared = self._shared_output(tokens)
        y = transfer.combine(self.experts(*transfer.receive()))
        if transfer.dropped is not None and self.training:
            self._count_drops(transfer.dropped)
        # Not an autograd view: `y += ...` on one would remove the hook from which FSDP2 starts its backward.
        return torch.ops.aten._unsafe_view(y if shared is None else y + shared, x.shape)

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

    def _count_drops(self, pairs: Tensor) -> None:
        totals = self.router.ledger.current
        if totals is not None and (torch.is_grad_enabled() or in_function_forward()) and not in_backward():
            totals.counts[-1] += pairs

    def _check(self, x: Tensor, mask: Tensor | None) -> None:
        require(isinstance(x, Tensor), "x", "a tensor", type(x))
        weight = getattr(self.experts, "down_proj", None)  # a sharded or adapted one may yet be cast
        dtypes = (weight.dtype,) if type(weight) is nn.Parameter and not is_autocast(x) else FLOATS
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


def moe_layers(model: nn.Module) -> Iterator[tuple[str, MoELayer]]:
    """Every `MoELayer` in `model`, itself included, with its name."""
    return ((name, module) for name, module in model.named_modules() if isinstance(module, MoELayer))
