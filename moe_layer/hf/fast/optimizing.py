"""`optimize`: the trainer's fast path, for any script that calls a transformers model."""

from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from moe_layer.core.checks import require
from moe_layer.hf.fast.decoder import FastDecoder
from moe_layer.hf.fast.head import FastHead
from moe_layer.hf.fast.head_form import measure_head
from moe_layer.hf.fast.layers import DecoderLayers
from moe_layer.hf.modeling.masks import connect_masks
from moe_layer.hf.modeling.swapping import swap
from moe_layer.nn.experts import routed_experts
from moe_layer.step.recompute import Recompute
from moe_layer.step.takeover import handler_of, take_over_forward

Model = TypeVar("Model", bound=nn.Module)

_USUAL_TOKENS = 16384  # for the memory of a head that calls the layers without going through ours


def optimize(model: Model, recompute: str | Recompute | None = None, compile: bool | None = None) -> Model:
    """Puts `model` on the fast path, in place, and returns it. Its signature, its outputs and `generate` stay.

    Padding then costs no work, and comes back as zeros. Documents that `position_ids` pack into one sequence do not see
    each other. A loss needs no logits, which are computed only if they are read. A model that is not swapped yet is
    swapped first. On a sharded model, call it on every rank.

    Args:
        recompute: "none", "experts", "most" or "all". None: as little as memory allows. It takes the place of
            transformers' gradient checkpointing.
        compile: whether the layers are compiled. None: on a GPU.
    """
    require(isinstance(model, nn.Module), "model", "a torch.nn.Module", type(model))
    if (existing := fast_decoder_of(model)) is not None:
        if (recompute, compile) != (None, None):
            raise ValueError("this model is optimized already: give recompute and compile in the first call")
        existing.is_enabled = True
        return model
    if not any(routed_experts(model)):
        swap(model)
    if (obstacle := obstacle_to_optimizing(model)) is not None:
        raise ValueError(f"cannot optimize this model: {obstacle}")

    connect_masks(model)
    holder, decoder = head_holder_and_decoder(model)
    layers = DecoderLayers(holder or decoder, recompute=recompute, compile=compile, root=model)
    fast_decoder = FastDecoder(decoder, layers)
    if holder is not None:
        head = FastHead(holder, fast_decoder, measure_head(holder, decoder, holder.get_output_embeddings()))
        fast_decoder.default_other_bytes = head.bytes_for(_USUAL_TOKENS, fused=True)
        take_over_forward(holder, head)
    take_over_forward(decoder, fast_decoder)
    return model


def obstacle_to_optimizing(model: nn.Module) -> str | None:
    if not any(isinstance(module, PreTrainedModel) and any(routed_experts(module)) for module in model.modules()):
        return f"{type(model).__name__} is not a transformers model. moe_layer.Step serves any module"
    if any(getattr(getattr(module, "config", None), "is_encoder_decoder", False) for module in model.modules()):
        return "it has an encoder and a decoder"
    if any(len(set(getattr(module, "hf_device_map", {}).values())) > 1 for module in model.modules()):
        return "its device_map spreads it over several devices"
    return None


def head_holder_and_decoder(model: nn.Module) -> tuple[Any, Any]:
    """The transformers model whose child is the language-model head, if there is one, and the model that feeds that."""
    models = [
        module for module in model.modules() if isinstance(module, PreTrainedModel) and any(routed_experts(module))
    ]
    for holder in reversed(models):
        children = list(holder.children())
        if holder.get_output_embeddings() in children and (inner := [each for each in models if each in children]):
            return holder, inner[0]
    return None, models[0].base_model


def fast_decoder_of(model: nn.Module) -> FastDecoder | None:
    return next(filter(None, (handler_of(module, FastDecoder) for module in model.modules())), None)


def fast_head_of(model: nn.Module) -> FastHead | None:
    return next(filter(None, (handler_of(module, FastHead) for module in model.modules())), None)
