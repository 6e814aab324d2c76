"""What an adapter's files need to know of the model that it will be loaded on. `moe_layer.hf` knows more of its own."""

import functools
from collections.abc import Collection

from torch import nn

from moe_layer.nn.packed import packed_experts


class AdapterBase:
    """The base of a model that is in no published files, so that nothing can be compared with it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.name: str | None = getattr(model, "name_or_path", None) or None
        self.revision: str | None = None
        self.missing: str | None = None  # why its files could not be read, once that has been tried
        is_nf4 = any(experts.weight_format.startswith("nf4") for experts in packed_experts(model).values())
        self.quantize = "nf4" if is_nf4 else None  # what has been done to the base's experts as they were loaded

    def check_settings(self, drop: Collection[str]) -> None:
        """Raises if the model computes otherwise than the base's config says, since an adapter runs with that."""

    def changed_tensors(self) -> list[str]:
        """The state-dict keys of the frozen tensors that differ from the base's. Call it on every rank."""
        return []

    def published_names(self) -> dict[str, tuple[str, ...]]:
        """For each weight's key, the published layers that make it up. "{}" stands for an expert's number."""
        return {}


@functools.singledispatch
def base_of(model: nn.Module) -> AdapterBase:
    return AdapterBase(model)
