"""PEFT's own LoRA on linear layers and embeddings, beside ours on the experts. PEFT is imported only to add some."""

import importlib.util
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layer.core.checks import require
from moe_layer.core.precision import accumulation_dtype

_ALIGNMENT = 8  # of the rows that a GEMM reads quickly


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


def adapted_layers(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Each linear layer or embedding with one plain LoRA adapter: its name, PEFT's wrapper, and the adapter's name."""
    for name, module in model.named_modules():
        children = dict(module.named_children())
        if isinstance(children.get("base_layer"), nn.Linear | nn.Embedding) and "lora_A" in children:
            layer: Any = module
            adapters = [*layer.lora_A, *layer.lora_embedding_A]
            if len(adapters) == 1 and not (layer.lora_variant or layer.merged or layer.disable_adapters):
                yield name, layer, adapters[0]


def adapt_layers(model: nn.Module, names: list[str], *, rank: int, alpha: float, dropout: float) -> None:
    """Gives the named layers LoRA, and freezes the rest.

    The factors have values even on the meta device, where no loader would fill them.
    """
    if importlib.util.find_spec("peft") is None:
        raise ValueError("LoRA on linear layers needs PEFT: run `pip install peft`")
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=names)  # type: ignore
    generator = torch.Generator().manual_seed(torch.initial_seed())
    # A model that is initialised later draws what it would have drawn.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # it warns of merging, where our exports untie
        peft.inject_adapter_in_model(config, model)
    model.adapted_by_add_lora = True  # type: ignore[assignment]
    for _, layer, adapter in adapted_layers(model):
        weight = layer.base_layer.weight
        device = "cpu" if weight.is_meta else weight.device
        like: Any = {"device": device, "dtype": accumulation_dtype(weight.dtype)}
        if isinstance(layer.base_layer, nn.Embedding):  # A starts at zero, so that a token's row waits for the token
            tokens, width = weight.shape
            drawn = torch.randn(width, rank, device="cpu", generator=generator)
            layer.lora_embedding_A[adapter] = nn.Parameter(torch.zeros(rank, tokens, **like))
            layer.lora_embedding_B[adapter] = nn.Parameter(drawn.to(**like))
        else:
            outputs, inputs = weight.shape
            drawn = torch.empty(rank, inputs, device="cpu").uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
            layer.lora_A[adapter].weight = nn.Parameter(drawn.to(**like))
            layer.lora_B[adapter].weight = nn.Parameter(torch.zeros(outputs, rank, **like))
        layer.train(layer.base_layer.training)


def as_one_linear(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns an input and a weight whose product is the layer's output: [x, scale · x · Aᵀ] and [W, B].

    In 16 bits, W + scale · B · A would round a small update away.
    """
    for _, _, adapter in adapted_layers(layer):
        a, b, weight = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, layer.base_layer.weight
        low_rank = F.linear(layer.lora_dropout[adapter](x), a.to(x.dtype)) * layer.scaling[adapter]
        missing = (0, -len(a) % _ALIGNMENT)
        inputs = torch.cat([x, F.pad(low_rank.to(x.dtype), missing)], -1)
        return inputs, torch.cat([weight, F.pad(b.to(weight.dtype), missing)], -1)
    return x, layer.weight
