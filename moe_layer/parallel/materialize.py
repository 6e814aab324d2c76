"""Gives memory and values to a model that was built on the meta device, sharded or not.

The modules' own initialisers run in construction order, on whole tensors, one block at a time; each rank then keeps
its part. Routed experts are drawn one by one, where they live. So the result does not depend on the layout.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_layer.nn.blocks import find_blocks
from moe_layer.nn.experts import Experts
from moe_layer.parallel.placement import local_part

Initializer = Callable[[nn.Module], None]


class _Attribute(NamedTuple):
    """A parameter or a buffer, with the module that holds it."""

    module: nn.Module
    name: str
    tensor: Tensor


@torch.no_grad()
def materialize(model: nn.Module, device: torch.device | str, *, init_weights: bool = True) -> nn.Module:
    """Moves `model` to `device`, and fills whatever was on the meta device. Other tensors keep their values.

    Each module's `reset_parameters()` runs, then the nearest enclosing `_init_weights(module)`, as transformers'
    models define it. With `init_weights=False` only buffers are filled, and parameters hold NaN until they are loaded.
    """
    device = torch.device(device)
    empty = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_meta]
    stacks = [module for module in model.modules() if isinstance(module, Experts)]
    adapters = {each.lora: each.placement for each in stacks if each.lora is not None and each.lora.up_a.is_meta}
    for tensor in empty:
        fresh = _unset(torch.empty_like(tensor, device=device))
        # Swapped, not replaced, so that tied weights stay tied.
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(fresh, tensor.requires_grad) if is_parameter else fresh)
    model.to(device)
    if empty:
        pending = {tensor for tensor in empty if init_weights or not isinstance(tensor, nn.Parameter)}
        pending -= {parameter for adapter in adapters for parameter in adapter.parameters()}
        _Filler(model, device, pending, init_weights).visit(model, None)
    for adapter, placement in adapters.items():  # also for a model that will be loaded, whose files hold none
        adapter.reset_parameters(placement)
    return model


class _Filler:
    def __init__(self, model: nn.Module, device: torch.device, pending: set[Tensor], init_weights: bool) -> None:
        self.device, self.pending, self.init_weights = device, pending, init_weights
        self.blocks = set(find_blocks(model))
        self.names = {module: name for name, module in model.named_modules()}
        self.wanted = {
            module
            for module in model.modules()
            if any(attribute.tensor in pending for attribute in _attributes(module.modules()))
        }

    def visit(self, module: nn.Module, initializer: Initializer | None, inside: bool = False) -> None:
        """Initialises children first, as constructors do. `inside` a block, its whole tensors are in place already."""
        if module not in self.wanted:
            return
        self.wanted.remove(module)
        if isinstance(module, Experts):
            module.reset_parameters()
            for child in module.children():  # such as a norm after each expert
                self.visit(child, initializer, inside)
            return
        initializer = getattr(module, "_init_weights", initializer)
        is_block = self.init_weights and not inside and _is_unit(module, self.blocks)
        with self._whole(module.modules() if is_block else ()):
            for child in module.children():
                self.visit(child, initializer, inside or is_block)
            if inside or is_block:
                _initialize(module, initializer)
            elif any(_attributes([module])):
                with self._whole([module]):
                    _initialize(module, initializer)

    @contextmanager
    def _whole(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Lends the modules whole, unset tensors, and afterwards keeps this rank's part of each."""
        attributes = list(_attributes(module for module in modules if not isinstance(module, Experts)))
        with _lent(attributes, self._blank):
            yield
            for attribute in attributes:
                if attribute.tensor in self.pending:
                    self._keep(attribute, getattr(attribute.module, attribute.name))

    def _blank(self, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        device = "meta" if is_parameter and not self.init_weights else self.device
        blank = _unset(torch.empty(tensor.shape, dtype=tensor.dtype, device=device))
        return nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank

    def _keep(self, attribute: _Attribute, whole: Tensor) -> None:
        self.pending.remove(attribute.tensor)
        will_be_loaded = not self.init_weights and attribute.name in attribute.module.state_dict(keep_vars=True)
        if _is_unset(whole) and not will_be_loaded:
            key = f"{self.names[attribute.module]}.{attribute.name}".lstrip(".")
            raise ValueError(
                f"{key} was built on the meta device and nothing "
                f"initialises it: set it in {type(attribute.module).__name__}.reset_parameters()"
            )
        local, region = local_part(attribute.tensor)
        local.copy_(whole[region])


def _is_unit(module: nn.Module, blocks: set[nn.Module]) -> bool:
    """Whether it is initialised as a whole: a block, or a module whose `reset_parameters` may reach further."""
    return module in blocks or hasattr(module, "reset_parameters")


def _initialize(module: nn.Module, initializer: Initializer | None) -> None:
    # Drawing into a rank's part of the experts would give every rank the same ones, so they are out of reach.
    stacks = list(_attributes(child for child in module.modules() if isinstance(child, Experts)))
    with _lent(
        stacks, lambda tensor: nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), False)
    ):
        if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
            reset()
        if initializer is not None:
            initializer(module)


@contextmanager
def _lent(attributes: list[_Attribute], stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Gives the modules stand-ins for these tensors for a while. Tied tensors share one."""
    loans = {tensor: stand_in(tensor) for tensor in dict.fromkeys(attribute.tensor for attribute in attributes)}
    for module, name, tensor in attributes:
        setattr(module, name, loans[tensor])
    try:
        yield
    finally:
        for module, name, tensor in attributes:
            setattr(module, name, tensor)


def _attributes(modules: Iterable[nn.Module]) -> Iterator[_Attribute]:
    for module in modules:
        for name, tensor in (*module.named_parameters("", False, False), *module.named_buffers("", False, False)):
            yield _Attribute(module, name, tensor)


def _unset(tensor: Tensor) -> Tensor:
    """Fills a tensor with a value that no initialiser leaves: NaN, or the largest integer."""
    if tensor.dtype == torch.bool:
        return tensor.fill_(False)
    return tensor.fill_(
        torch.nan if tensor.is_floating_point() or tensor.is_complex() else torch.iinfo(tensor.dtype).max
    )


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.dtype != torch.bool and tensor.numel() > 0 and bool((tensor == torch.iinfo(tensor.dtype).max).all())
