"""PEFT's own LoRA on linear layers, beside ours on the experts. PEFT is imported only to add some."""

import importlib.util
import sys
from collections.abc import Collection, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from moe_layer.core.checks import require
from moe_layer.core.precision import accumulation_dtype
from moe_layer.nn.router import Router


def has_peft_adapters(model: nn.Module) -> bool:
    return any(getattr(module, "peft_config", None) for module in model.modules())


def is_peft_model(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def unwrapped(model: Any) -> Any:
    """The model inside DeepSpeed's engine, DDP, `torch.compile` or a `PeftModel`."""
    require(isinstance(model, nn.Module), "model", "a torch.nn.Module", type(model))
    children = dict(model.named_children())
    for name in ("module", "_orig_mod"):
        if children.keys() == {name}:
            return unwrapped(children[name])
    return model.get_base_model() if is_peft_model(model) else model


def plain_key(key: str) -> str:
    """A state-dict key as it was before PEFT wrapped its module."""
    return key.replace(".base_layer.", ".")


def adapted_linears(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Each linear layer that has one plain LoRA adapter: its name, PEFT's wrapper, and the adapter's name."""
    for name, module in model.named_modules():
        children = dict(module.named_children())
        if isinstance(children.get("base_layer"), nn.Linear) and "lora_A" in children:
            layer: Any = module
            if len(layer.lora_A) == 1 and not (layer.lora_variant or layer.merged or layer.disable_adapters):
                yield name, layer, next(iter(layer.lora_A))


def find_linears(model: nn.Module, modules: Collection[str]) -> list[str]:
    names = [name for name, m in model.named_modules() if isinstance(m, nn.Linear) and not isinstance(m, Router)]
    found: set[str] = set()
    for wanted in modules:
        matches = {name for name in names if f".{wanted}." in f".{name}."}
        known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
        require(bool(matches), "each of modules", f"the name of linear layers ({known}) or of their parent", wanted)
        found |= matches
    return sorted(found)


def adapt_linears(model: nn.Module, names: list[str], *, rank: int, alpha: float, dropout: float) -> None:
    """Freezes the rest. The factors have values even on the meta device, where no loader would fill them."""
    if importlib.util.find_spec("peft") is None:
        raise ValueError("LoRA on linear layers needs PEFT: run `pip install peft`")
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=names)  # type: ignore
    generator = torch.Generator().manual_seed(torch.initial_seed())
    with torch.random.fork_rng(devices=[]):  # a model that is initialised later draws what it would have drawn
        peft.inject_adapter_in_model(config, model)
    for _, layer, adapter in adapted_linears(model):
        weight, a, b = layer.base_layer.weight, layer.lora_A[adapter], layer.lora_B[adapter]
        bound, dtype = a.in_features**-0.5, accumulation_dtype(weight.dtype)
        drawn = torch.empty(a.weight.shape, device="cpu").uniform_(-bound, bound, generator=generator)
        device = "cpu" if weight.is_meta else weight.device
        a.weight = nn.Parameter(drawn.to(device, dtype))
        b.weight = nn.Parameter(torch.zeros(b.weight.shape, device=device, dtype=dtype))
        layer.train(layer.base_layer.training)


def keep_experts_in_files(model: Any) -> None:
    """A `PeftModel` saves and restores only its own layers, also for `Trainer`, which would lose the experts'."""
    if is_peft_model(model):
        model.save_pretrained, model.load_adapter = MethodType(_save, model), MethodType(_load, model)


def _save(model: Any, save_directory: str, *_: Any, is_main_process: bool = True, **__: Any) -> None:
    from moe_layer.lora.files import save_adapter
    from moe_layer.parallel.placement import is_split

    if is_main_process or is_split(model):
        save_adapter(model, save_directory)


def _load(model: Any, model_id: str, adapter_name: str, *_: Any, **__: Any) -> None:
    from moe_layer.lora.files import load_adapter

    only = model.active_adapter
    require(adapter_name == only, "adapter_name", f"{only!r}, as the experts hold one adapter", adapter_name)
    load_adapter(model, model_id)
