"""Where the first release's modules went. Importing this installs a hook that serves them under their old names.

Programs import from those modules, and a model that was pickled whole names them. A module or a public name that moves
gets a row here, and no file stays behind.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# "module" is a module that is gone, and "module:name" one name that has left a module, or has been renamed.
MOVED = {
    "autograd_state": "core.autograd_state",
    "backends": "core.backends",
    "balance": "nn.balance",
    "bench.block": "bench.suites.block",
    "bench.contenders": "bench.baselines",
    "bench.dispatch": "bench.suites.dispatch",
    "bench.fp8": "bench.suites.fp8",
    "bench.host_memory": "bench.suites.host_memory",
    "bench.lora": "bench.suites.lora",
    "bench.loss": "bench.suites.loss",
    "bench.swap": "bench.suites.swap",
    "bench.train_step": "bench.suites.train_step",
    "checkpoint_files": "train.checkpoint_files",
    "checks": "core.checks",
    "config": "nn.config",
    "experts": "nn.experts",
    "experts:Placement": "nn.placement:Placement",
    "fp8.cache": "ops.fp8_cache",
    "fp8.format": "ops.fp8",
    "fp8.reuse": "nn.fp8_reuse",
    "hf.activations": "hf.modeling.activations",
    "hf.adapters": "hf.modeling.adapters",
    "hf.backend": "hf.modeling.backend",
    "hf.blocks": "hf.modeling.blocks",
    "hf.blocks:_blank_instance": "hf.modeling.mixing:_blank_instance",
    "hf.callback": "hf.trainers.callback",
    "hf.describe": "hf.modeling.describe",
    "hf.export": "train.export",
    "hf.families": "hf.modeling.families",
    "hf.frozen": "train.lora_base",
    "hf.loading": "hf.weights.loading",
    "hf.masks": "hf.modeling.masks",
    "hf.merging": "hf.weights.merging",
    "hf.pieces": "hf.weights.pieces",
    "hf.saving": "hf.weights.saving",
    "hf.skeleton": "hf.weights.skeleton",
    "hf.swapping": "hf.modeling.swapping",
    "hf.training": "hf.modeling.training",
    "hf.upcycling": "hf.weights.upcycling",
    "hf.writer": "hf.weights.writer",
    "kernels.activation": "kernels.gemm.activation",
    "kernels.autograd.experts": "ops.autograd.experts",
    "kernels.autograd.grouped": "ops.autograd.grouped",
    "kernels.autograd.permutation": "ops.autograd.permutation",
    "kernels.block": "kernels.experts",
    "kernels.descriptors": "kernels.gemm.descriptors",
    "kernels.epilogue": "kernels.gemm.epilogue",
    "kernels.gemm:Gemm": "kernels.gemm.plan:Gemm",
    "kernels.gemm:Shape": "kernels.gemm.plan:Shape",
    "kernels.gemm:Tile": "kernels.gemm.plan:Tile",
    "kernels.hopper.gluon": "kernels.gemm.hopper.gluon",
    "kernels.hopper.kernel": "kernels.gemm.hopper.kernel",
    "kernels.hopper.loader": "kernels.gemm.hopper.producer",
    "kernels.hopper.main_loop": "kernels.gemm.hopper.main_loop",
    "kernels.hopper.multiplier": "kernels.gemm.hopper.consumer",
    "kernels.hopper.queue": "kernels.gemm.hopper.queue",
    "kernels.hopper.ring": "kernels.gemm.hopper.ring",
    "kernels.hopper.strips": "kernels.gemm.hopper.subtiles",
    "kernels.launch": "kernels.runtime.launch",
    "kernels.offline": "kernels.runtime.offline",
    "kernels.portable": "kernels.gemm.portable",
    "kernels.products": "kernels.gemm.families",
    "kernels.relaunch": "kernels.runtime.relaunch",
    "kernels.replay": "kernels.runtime.taped",
    "kernels.schedule": "kernels.gemm.schedule",
    "kernels.spec": "core.types",
    "kernels.tape": "kernels.runtime.tape",
    "kernels.tiles": "kernels.gemm.tiles",
    "kernels.tuning.search": "bench.tile_search",
    "kernels.tuning.space": "kernels.gemm.tuning_space",
    "kernels.tuning.store": "kernels.gemm.tuning_store",
    "layer": "nn.layer",
    "ledger": "nn.router_state",
    "ledger:Ledger": "nn.router_state:RouterState",
    "ledger:book": "nn.router_state:record",
    "logits": "ops.logits",
    "lora.adapter": "nn.lora",
    "loss": "ops.loss",
    "parallel.deepspeed_rules": "deepspeed.rules",
    "parallel.placement:connect": "parallel.connect:connect",
    "precision": "core.precision",
    "reference": "ops.reference",
    "router": "nn.router",
    "routing": "ops.routing",
    "routing:Routing": "core.types:Routing",
    "sorted_rows": "ops.unfused",
    "tune": "bench.tune",
}
_PREFIX = "moe_layer."
_MODULES = {old.partition(":")[0] for old in MOVED}
_PACKAGES = {module.rpartition(".")[0] for module in _MODULES} - {""}


def attribute(module: str, name: str) -> Any:
    """The `__getattr__` of a module that is gone, or that has lost a name or a submodule."""
    old = module.removeprefix(_PREFIX)
    if f"{old}:{name}" in MOVED:
        home, _, new_name = MOVED[f"{old}:{name}"].partition(":")
        return getattr(importlib.import_module(_PREFIX + home), new_name)
    if (child := f"{module}.{name}").removeprefix(_PREFIX) in _MODULES | _PACKAGES:
        return importlib.import_module(child)
    if old in MOVED:
        successor = importlib.import_module(_PREFIX + MOVED[old])
        if name == "__all__":  # for `import *`
            return [each for each in vars(successor) if not each.startswith("_")]
        if not name.startswith("__"):
            return getattr(successor, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Loader(SourceFileLoader):
    """Gives a module its `__getattr__`, and then runs its file if it still has one."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(attribute, self.name)
        if self.path:
            super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or (old := name.removeprefix(_PREFIX)) not in _MODULES | _PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path)
        if old in MOVED or spec is None or spec.origin is None:  # no origin: a folder that only holds old bytecode
            return ModuleSpec(name, _Loader(name, ""), is_package=old in _PACKAGES)
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
