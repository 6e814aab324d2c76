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


class _Slot(NamedTuple):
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
            module for module in model.modules() if any(slot.tensor in pending for slot in _slots(module.modules()))
        }

    def visit(self, module: nn.Module, initializer: Initializer | None, inside: bool = False) -> None:
        """Children first, as constructors run. `inside` a block, its whole tensors are in place already."""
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
            elif any(_slots([module])):
                with self._whole([module]):
                    _initialize(module, initializer)

    @contextmanager
    def _whole(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Lends the modules whole, unset tensors, and afterwards keeps this rank's part of each."""
        slots = list(_slots(module for module in modules if not isinstance(module, Experts)))
        with _lent(slots, self._blank):
            yield
            for slot in slots:
                if slot.tensor in self.pending:
                    self._keep(slot, getattr(slot.module, slot.name))

    def _blank(self, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        device = "meta" if is_parameter and not self.init_weights else self.device
        blank = _unset(torch.empty(tensor.shape, dtype=tensor.dtype, device=device))
        return nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank

    def _keep(self, slot: _Slot, whole: Tensor) -> None:
        self.pending.remove(slot.tensor)
        will_be_loaded = not self.init_weights and slot.name in slot.module.state_dict(keep_vars=True)
        if _is_unset(whole) and not will_be_loaded:
            raise ValueError(
                f"{f'{self.names[slot.module]}.{slot.name}'.lstrip('.')} was built on the meta device and nothing "
                f"initialises it: set it in {type(slot.module).__name__}.reset_parameters()"
            )
        local, region = local_part(slot.tensor)
        local.copy_(whole[region])


def _is_unit(module: nn.Module, blocks: set[nn.Module]) -> bool:
    """A block, or any module whose `reset_parameters` may reach into its children."""
    return module in blocks or hasattr(module, "reset_parameters")


def _initialize(module: nn.Module, initializer: Initializer | None) -> None:
    # Drawing into a rank's part of the experts would give every rank the same ones, so they are out of reach.
    stacks = list(_slots(child for child in module.modules() if isinstance(child, Experts)))
    with _lent(
        stacks, lambda tensor: nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), False)
    ):
        if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
            reset()
        if initializer is not None:
            initializer(module)


@contextmanager
def _lent(slots: list[_Slot], stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Puts stand-ins in the slots for a while. Tied slots share one."""
    loans = {tensor: stand_in(tensor) for tensor in dict.fromkeys(slot.tensor for slot in slots)}
    for module, name, tensor in slots:
        setattr(module, name, loans[tensor])
    try:
        yield
    finally:
        for module, name, tensor in slots:
            setattr(module, name, tensor)


def _slots(modules: Iterable[nn.Module]) -> Iterator[_Slot]:
    for module in modules:
        for name, tensor in (*module.named_parameters("", False, False), *module.named_buffers("", False, False)):
            yield _Slot(module, name, tensor)


def _unset(tensor: Tensor) -> Tensor:
    """Fills with a value that no initialiser leaves: NaN, or the largest integer."""
    if tensor.dtype == torch.bool:
        return tensor.fill_(False)
    return tensor.fill_(
        torch.nan if tensor.is_floating_point() or tensor.is_complex() else torch.iinfo(tensor.dtype).max
    )


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.dtype != torch.bool and tensor.numel() > 0 and bool((tensor == torch.iinfo(tensor.dtype).max).all())
