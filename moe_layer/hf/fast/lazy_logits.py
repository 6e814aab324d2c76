"""Logits that are computed only if somebody reads them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moe_layer.core.precision import compute_dtype
from moe_layer.core.storage import tensor_without_storage
from moe_layer.core.types import LogitTransform

aten = torch.ops.aten


def lazy_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, on_read: Callable[[], None]
) -> Tensor:
    """A tensor that gets its values at the first op that needs them, and has the gradient of ordinary logits."""
    return _Logits.apply(hidden, weight, bias, transform, on_read)


def _logits(operands: Any, transform: LogitTransform, dtype: torch.dtype) -> Tensor:
    return transform(F.linear(*(None if each is None else each.to(dtype) for each in operands)))  # type: ignore[arg-type]


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, on_read: Any
    ) -> Tensor:
        operands, dtype = (
            [None if each is None else each.detach() for each in (hidden, weight, bias)],
            compute_dtype(hidden),
        )
        version = None if weight.is_inference() else weight._version
        ctx.save_for_backward(hidden, weight, bias)
        ctx.transform, ctx.dtype = transform, dtype

        def compute() -> Tensor:
            on_read()
            if weight.untyped_storage().nbytes() == 0 or (version is not None and weight._version != version):
                raise RuntimeError(
                    "these logits were never computed, since the loss needed none, and the head's weight has since "
                    "been updated or resharded: read them before backward and the optimizer's step"
                )
            return _logits(operands, transform, dtype)

        return _Deferred(compute, (*hidden.shape[:-1], len(weight)), dtype, hidden.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[:3]
        leaves: list[Any] = [
            each if each is None else each.detach().requires_grad_(need)
            for each, need in zip(ctx.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad():
            logits = _logits(leaves, ctx.transform, ctx.dtype)
        grads = iter(
            torch.autograd.grad(logits, [each for each, need in zip(leaves, needed, strict=True) if need], grad)
        )
        return *(next(grads) if need else None for need in needed), None, None


class _Deferred(Tensor):
    """It lies below autograd. The casts and copies that accelerate and DDP apply to every output leave it deferred."""

    _compute: Callable[[], Tensor]
    _computed: Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, compute: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
        deferred = tensor_without_storage(cls, shape, dtype, device)
        deferred._compute = compute
        return deferred

    def __init__(self, *_: Any) -> None:
        pass

    def computed(self) -> Tensor:
        if self._computed is None:
            self._computed = self._compute()
        return self._computed

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        copies = op is aten.clone.default or (
            op is aten._to_copy.default and kwargs.get("device", first.device) == first.device
        )
        if copies and isinstance(first, cls) and first._computed is None:
            dtype = kwargs.get("dtype") or first.dtype
            return cls(lambda: first._compute().to(dtype), first.shape, dtype, first.device)
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return op(*args, **kwargs)

    # These read a tensor's memory without an op.
    def numpy(self, *, force: bool = False) -> Any:
        return self.computed().numpy(force=force)

    def tolist(self) -> Any:
        return self.computed().tolist()

    def data_ptr(self) -> int:
        return self.computed().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.computed())
