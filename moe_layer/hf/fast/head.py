"""What the trainer asks of a transformers model: a micro-batch in, its summed loss out."""

from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layer.hf.fast.attention import keep_documents_apart, packed_rows
from moe_layer.hf.fast.recurrent import Restarts, obstacle_to_packing
from moe_layer.lora.peft_layers import as_one_linear
from moe_layer.nn.experts import routed_experts
from moe_layer.ops.loss import linear_cross_entropy
from moe_layer.train.data.batch import IGNORED, MicroBatch


def attach_loss(model: Any, *, fused: bool = True) -> None:
    """Makes `model(micro_batch)` return the sum of its targets' losses.

    The loss must be the model's own forward, because that is when an engine has the head's weight gathered.
    """
    if fused and (obstacle := _beyond_a_plain_head(model)):
        raise ValueError(
            f"the fused loss takes a plain linear head, and this model has {obstacle}: set train.loss=logits"
        )
    model.restarts = None
    if obstacle_to_packing(model) is None:  # otherwise a row holds one document, and padding only after it
        keep_documents_apart(model)
        model.restarts = restarts if (restarts := Restarts(model)).mixers else None
    model.forward = MethodType(_fused_loss if fused else _loss_of_logits, model)


def compile_dense_parts(model: Any) -> None:
    """Attention, norms and dense MLPs, each on its own: all layers share their graphs, and no collective is in one."""
    decoder = _decoder(model)
    for part in (*(part for layer in decoder.layers for part in layer.children()), decoder.norm):
        if not any(routed_experts(part)):
            part.compile()


def _fused_loss(model: Any, batch: MicroBatch) -> Tensor:
    with _documents_of(model, batch):
        hidden = _decoder(model)(**_inputs(batch)).last_hidden_state
    if (divisor := getattr(model.config, "logits_scaling", 1)) != 1:  # Granite's
        hidden = hidden / divisor
    return linear_cross_entropy(*as_one_linear(model.get_output_embeddings(), hidden), batch.labels, reduction="sum")


def _loss_of_logits(model: Any, batch: MicroBatch) -> Tensor:
    with _documents_of(model, batch):
        logits = type(model).forward(model, **_inputs(batch)).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch.labels.flatten(), ignore_index=IGNORED, reduction="sum")


def _documents_of(model: Any, batch: MicroBatch) -> AbstractContextManager[None]:
    if model.restarts is not None:
        model.restarts.lengths = batch.cu_seqlens.diff().tolist()
    return packed_rows(batch.position_ids)


def _decoder(model: Any) -> Any:
    """Llama 4's `get_decoder` returns the whole model."""
    inner = model.model if hasattr(model, "model") else model.get_decoder()
    return getattr(inner, "language_model", inner)


def _inputs(batch: MicroBatch) -> dict[str, Any]:
    return {
        "input_ids": batch.input_ids,
        "position_ids": batch.position_ids,
        # Given no mask, transformers would wait for the device to look for borders. Padding comes last, and needs none.
        "attention_mask": torch.ones_like(batch.input_ids, dtype=torch.bool),
        "moe_mask": batch.mask,
        "use_cache": False,
        "output_router_logits": False,
    }


def _beyond_a_plain_head(model: Any) -> str | None:
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    if not isinstance(head, nn.Linear) or head.bias is not None:
        return f"the head {head}"
    for name in (
        "final_logit_softcapping",
        "logit_scale",
        "output_multiplier",
        "lm_head_multiplier",
        "logits_mup_width_multiplier",
    ):
        if getattr(model.config.get_text_config(), name, None) not in (None, 1):
            return f"config.{name}"
    return None
