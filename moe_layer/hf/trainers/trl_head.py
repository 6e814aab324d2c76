"""Serves TRL's calls for each token's log-probability from the fast path and our own head."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from moe_layer.core.assignments import assigned
from moe_layer.hf.fast.context import own_targets
from moe_layer.hf.fast.decoder import HeadRequest
from moe_layer.hf.fast.head import IGNORED, FastHead
from moe_layer.ops.loss import linear_log_probs
from moe_layer.step.takeover import Forward, handler_of, take_over_forward

_STATS = ("entropy", "is_top1", "mean_logits")
_OF_THE_HEAD = ("fused_lm_head", "labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef")


def beside_ours(add_fused_lm_head: Callable[..., None], trainer: Any) -> Callable[..., None]:
    """TRL's function, followed by our head. TRL's own stays behind it, for whatever ours does not cover."""

    def add_both(
        model: Any, temperature: float = 1.0, outputs: tuple[str, ...] = ("log_probs",), **others: Any
    ) -> None:
        add_fused_lm_head(model, temperature=temperature, outputs=outputs, **others)
        if set(outputs) <= {"log_probs", *_STATS} and not any(others.values()):
            output_class = sys.modules[add_fused_lm_head.__module__].FusedCausalLMOutput
            accelerator = trainer.accelerator
            autocast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
            take_over_forward(
                model, _TrlHead(output_class, temperature, outputs, autocast if accelerator.native_amp else None)
            )

    return add_both


class _TrlHead:
    def __init__(
        self, output_class: type, temperature: float, outputs: tuple[str, ...], autocast: torch.dtype | None
    ) -> None:
        self._output_class, self._temperature, self._autocast = output_class, temperature, autocast
        self._stats = [name for name in _STATS if name in outputs]

    def __call__(self, model: Any, previous: Forward, *args: Any, **kwargs: Any) -> Any:
        head = handler_of(model, FastHead)
        is_covered = all(kwargs.get(name) is None for name in ("support_ids", "score_ids"))
        if not (kwargs.get("fused_lm_head") and is_covered and head and head.decoder.is_enabled and head.is_plain()):
            return previous(*args, **kwargs)
        # accelerate adds autocast to a model only once, and so not around the head of a second trainer.
        device = model.get_output_embeddings().weight.device
        with nullcontext() if self._autocast is None else torch.autocast(device.type, self._autocast):
            return self._scored(model, head, args, kwargs)

    def _scored(self, model: Any, head: FastHead, args: Any, given: dict[str, Any]) -> Any:
        assert head.form is not None
        is_shifted, config = given.get("shift_labels") is not None, model.config.get_text_config()
        targets = given["shift_labels"] if is_shifted else F.pad(given["labels"][:, 1:], (0, 1), value=IGNORED)
        arguments = {name: value for name, value in given.items() if name not in _OF_THE_HEAD and value is not None}
        has_target = targets != IGNORED
        count = head.count_later(has_target)
        request = HeadRequest(head.bytes_for(targets.numel(), fused=True), has_target, keeps_layout=True)
        with assigned([(head.decoder, "request", request)]):
            layers_output = head.decoder.module(*args, **arguments | {"use_cache": False})

        documents, mask = request.documents, given.get("attention_mask")
        if documents is not None:
            targets = documents.pack(targets).where(documents.is_kept, IGNORED)
            mask = documents.is_real
        hidden = layers_output.last_hidden_state
        hidden, weight, bias = head.operands(hidden if head.form.hidden_scale == 1 else hidden * head.form.hidden_scale)
        scale, softcap, _ = head.form.transform
        options = {"bias": bias, "scale": scale, "softcap": softcap, "temperature": self._temperature}
        most, ranks = count(), request.context_ranks
        if ranks is not None:
            targets, most = own_targets(ranks, targets, IGNORED, most)
        scores: Any = linear_log_probs(
            hidden, weight, targets, with_stats=bool(self._stats), max_targets=most, **options
        )  # type: ignore[call-overload]

        def as_given(values: Tensor) -> Tensor:
            values = values if ranks is None else ranks.sum(values.float()).to(values.dtype)
            values = values if documents is None else documents.unpack(values)
            return values if is_shifted else values[:, :-1]

        fields = {name: as_given(getattr(scores, name)) for name in self._stats}
        fields["log_probs"] = as_given(scores.log_probs if self._stats else scores)
        fields["label_mask"] = has_target if is_shifted else has_target[:, :-1]
        total = given.get("num_items_in_batch")
        loss = -fields["log_probs"].sum() / (has_target.sum().clamp(min=1) if total is None else total)
        if given.get("output_router_logits", getattr(config, "output_router_logits", False)):
            fields["aux_loss"] = _stock_aux_loss(layers_output.router_logits, config, mask, loss)
            coefficient = given.get("router_aux_loss_coef")
            coefficient = getattr(config, "router_aux_loss_coef", 0.0) if coefficient is None else coefficient
            loss = loss + coefficient * fields["aux_loss"]
        return self._output_class(loss=loss, **fields)


def _stock_aux_loss(router_logits: tuple[Tensor, ...] | None, config: Any, mask: Tensor | None, like: Tensor) -> Tensor:
    """It pools all layers, so they can pass as one, in a few kernels and not a few for each."""
    if not router_logits:
        return like.new_zeros(())
    mask = None if mask is None else mask.repeat(len(router_logits), 1)
    return load_balancing_loss_func(
        (torch.cat(router_logits),), router_logits[0].shape[-1], config.num_experts_per_tok, mask
    )
