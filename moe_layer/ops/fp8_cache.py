"""One layer's quantised weights, kept for as long as nothing can have changed them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from moe_layer.core.types import Fp8

Copies = list[tuple[Fp8, Fp8]]  # each weight, and its transpose


class WeightCache:
    def __init__(self, experts: nn.Module) -> None:
        self._experts = experts
        self._at_rest = self._matrices()  # FSDP2 shows a forward other parameters than those that are written to
        self.clear()

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copied model is in no block, so nothing would ever clear its cache

    def clear(self) -> None:
        self._copies: Copies = []
        self._sources: list[Tensor] = []  # kept, so that no other tensor can take their ids
        self._stamp: list[tuple[object, ...]] = []

    @torch.compiler.disable
    def get(self, quantise: Callable[[], Copies]) -> Copies:
        sources = self._at_rest + self._matrices()
        if any(source.is_inference() for source in sources):  # torch does not count writes to these
            return quantise()
        stamp: list[tuple[object, ...]] = [(id(each), each._version, each.dtype, each.device) for each in sources]
        if stamp != self._stamp:
            self.clear()  # first, to have the memory
            with torch.inference_mode(False):  # or a later training forward could not save them
                self._copies, self._sources, self._stamp = quantise(), sources, stamp
        return self._copies

    def _matrices(self) -> list[Tensor]:
        return [getattr(self._experts, name) for name in ("gate_up_proj", "down_proj")]
