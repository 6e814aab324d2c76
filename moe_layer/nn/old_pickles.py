"""Opens models that release 085fb3f pickled whole, under the names that their classes had then."""

import os
import pickle
from types import SimpleNamespace
from typing import Any

import torch

from moe_layer.nn.layer import MoELayer
from moe_layer.nn.router import Router

_MOVED_MODULES = {
    "moe_layer.balance": "moe_layer.nn.balance",
    "moe_layer.config": "moe_layer.nn.config",
    "moe_layer.experts": "moe_layer.nn.experts",
    "moe_layer.fp8.cache": "moe_layer.ops.fp8_cache",
    "moe_layer.hf.adapters": "moe_layer.hf.modeling.adapters",
    "moe_layer.hf.backend": "moe_layer.hf.modeling.backend",
    "moe_layer.hf.blocks": "moe_layer.hf.modeling.blocks",
    "moe_layer.hf.families": "moe_layer.hf.modeling.families",
    "moe_layer.hf.masks": "moe_layer.hf.modeling.masks",
    "moe_layer.hf.training": "moe_layer.hf.modeling.training",
    "moe_layer.kernels.spec": "moe_layer.core.types",
    "moe_layer.layer": "moe_layer.nn.layer",
    "moe_layer.ledger": "moe_layer.nn.router_state",
    "moe_layer.lora.adapter": "moe_layer.nn.lora",
    "moe_layer.router": "moe_layer.nn.router",
    "moe_layer.routing": "moe_layer.core.types",
}
_MOVED_NAMES = {
    ("moe_layer.experts", "Placement"): ("moe_layer.nn.placement", "Placement"),
    ("moe_layer.hf.blocks", "_blank_instance"): ("moe_layer.hf.modeling.mixing", "_blank_instance"),
    ("moe_layer.ledger", "Ledger"): ("moe_layer.nn.router_state", "RouterState"),
}


def load(file: str | os.PathLike[str], map_location: torch.device | str | None = None) -> Any:
    """Like `torch.load(file, weights_only=False)`, it runs the code in the file. Save the result to convert it."""
    pickle_module = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)
    return torch.load(file, map_location, pickle_module, weights_only=False)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*_MOVED_NAMES.get((module, name), (_MOVED_MODULES.get(module, module), name)))

    def load(self) -> Any:
        loaded = super().load()
        for each in self.memo.copy().values():  # type: ignore[attr-defined]  # every object of the file
            if isinstance(each, Router) and "ledger" in vars(each):
                each.state = vars(each).pop("ledger")
            if isinstance(each, MoELayer) and "dispatcher" in vars(each):
                each.dispatcher = vars(each).pop("dispatcher")  # The setter hands it to the experts.
        return loaded
