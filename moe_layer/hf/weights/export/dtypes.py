"""The dtype in which an export stores each tensor: its base's, or a wider one where that would round training away."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from moe_layer.hf.weights.stored.files import WeightFiles
from moe_layer.parallel.unrounded import unrounded_keys

# Whether the tensor with this key loses nothing in this dtype, although the model holds it in a wider one.
Fits = Callable[[str, torch.dtype], bool]


class StoredDtypes:
    """Chooses for `tensors`, which have the keys of `stock`, a `stock_twin`, and the dtypes that training used."""

    def __init__(
        self,
        stock: nn.Module,
        tensors: dict[str, Tensor],
        base: WeightFiles | None,
        asked: torch.dtype | None,
        fits: Fits,
    ) -> None:
        self._tensors, self._base, self._asked, self._fits = tensors, base, asked, fits
        unrounded = unrounded_keys(stock, asked or torch.bfloat16)
        self._weights = {key for key, weight in stock.named_parameters() if weight.dtype != torch.float32} - unrounded
        self._usual = None if base is None else base.usual_dtype
        self._held = {tensors[key].dtype for key in self._weights if self._usual is None or not fits(key, self._usual)}
        self.main = asked or _widest(*self._held, self._usual)

    def of_config(self, original: torch.dtype | None) -> torch.dtype | None:
        """The dtype for a config to name, in which readers then load the weights. `original` is the base's word."""
        if (assumed := original or self._usual) is None:
            return self.main
        wanted = self._asked or _widest(*self._held, assumed)
        return original if wanted == assumed else wanted

    def of(self, key: str, stored_key: str | None = None) -> torch.dtype:
        """For the model's tensor `key`, or for the part of it that is stored as `stored_key`."""
        own = self._tensors[key].dtype
        original = None if self._base is None or stored_key is None else self._base.plain_dtype(stored_key)
        if not own.is_floating_point:
            return own if original is None or original.is_floating_point else original
        if self._asked is not None and key in self._weights:
            if original in (None, self._usual):
                return self._asked
            own = self._asked  # and the base's own exceptions, such as a decay rate in fp32, stay exceptions
        if original is None or not original.is_floating_point:
            return own
        return original if self._asked is None and self._fits(key, original) else torch.promote_types(own, original)


def _widest(*dtypes: torch.dtype | None) -> torch.dtype:
    return functools.reduce(
        torch.promote_types, [each for each in dtypes if each is not None and each.is_floating_point]
    )
