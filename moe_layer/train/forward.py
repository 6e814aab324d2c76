"""What the trainer asks of a transformers model: a micro-batch in, its summed loss out."""

from types import MethodType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from moe_layer.lora.peft_layers import as_one_linear
from moe_layer.nn.layer import moe_layers
from moe_layer.ops.loss import linear_cross_entropy
from moe_layer.train.attention import keep_documents_apart, packed_rows
from moe_layer.train.data.batch import IGNORED, MicroBatch


def attach_loss(model: Any, *, fused: bool = True) -> None:
    """Makes `model(micro_batch)` return the sum of its targets' losses.

    The loss must be the model's own forward, because that is when an engine has the head's weight gathered.
    """
    if fused and (obstacle := _beyond_a_plain_head(model)):
        raise ValueError(
            f"the fused loss takes a plain linear head, and this model has {obstacle}: set train.loss=logits"
        )
    keep_documents_apart(model)
    model.forward = MethodType(_fused_loss if fused else _loss_of_logits, model)


def compile_dense_parts(model: Any) -> None:
    """Attention, norms and dense MLPs, each on its own: all layers share their graphs, and no collective is in one."""
    decoder = _decoder(model)
    for part in (*(part for layer in decoder.layers for part in layer.children()), decoder.norm):
        if not any(moe_layers(part)):
            part.compile()


def _fused_loss(model: Any, batch: MicroBatch) -> Tensor:
    with packed_rows(batch.position_ids):
        hidden = _decoder(model)(**_inputs(batch)).last_hidden_state
    if (divisor := getattr(model.config, "logits_scaling", 1)) != 1:  # Granite's
        hidden = hidden / divisor
    return linear_cross_entropy(*as_one_linear(model.get_output_embeddings(), hidden), batch.labels, reduction="sum")


def _loss_of_logits(model: Any, batch: MicroBatch) -> Tensor:
    with packed_rows(batch.position_ids):
        logits = type(model).forward(model, **_inputs(batch)).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch.labels.flatten(), ignore_index=IGNORED, reduction="sum")


def _decoder(model: Any) -> Any:
    """Llama 4's `get_decoder` returns the whole model."""
    return model.model if hasattr(model, "model") else model.get_decoder()


def _inputs(batch: MicroBatch) -> dict[str, Any]:
    return {
        "input_ids": batch.input_ids,
        "position_ids": batch.position_ids,
        # Given no mask, transformers would wait for the device to look for borders itself. Ours ignores this one.
        "attention_mask": batch.input_ids.new_ones(batch.input_ids.shape) if batch.mask is None else batch.mask,
        "moe_mask": batch.mask,
        "use_cache": False,
        "output_router_logits": False,
    }


def _beyond_a_plain_head(model: Any) -> str | None:
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    if not isinstance(head, nn.Linear) or head.bias is not None:
        return f"the head {head}"
    for name in ("final_logit_softcapping", "logit_scale", "output_multiplier", "lm_head_multiplier"):
        if getattr(model.config, name, None) not in (None, 1):
            return f"config.{name}"
    return None
