"""A language model's loss without its logits, behind the stock signature and the stock outputs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.loss.loss_utils import ForCausalLMLoss

from moe_layer.core.assignments import Assignment, assigned
from moe_layer.core.host_values import read_later
from moe_layer.core.precision import compute_dtype
from moe_layer.hf.fast.context import own_targets
from moe_layer.hf.fast.decoder import FastDecoder, HeadRequest
from moe_layer.hf.fast.head_form import HeadForm
from moe_layer.hf.fast.lazy_logits import lazy_logits
from moe_layer.hf.internals import LOSS_ATTRIBUTE
from moe_layer.hf.modeling.training import task_loss_holder
from moe_layer.lora.peft_layers import adapted_layers, as_one_linear
from moe_layer.ops.loss import linear_cross_entropy
from moe_layer.parallel.context import context_of
from moe_layer.step.activations import loss_bytes
from moe_layer.step.takeover import Forward

IGNORED = -100


class FastHead:
    """Handles the `forward` of the model that holds the head.

    That forward still runs, so the family's own outputs and auxiliary loss stay as they are. Its head only notes the
    hidden states and gives logits of no width, and its loss function is the fused one.
    """

    def __init__(self, model: Any, decoder: FastDecoder, form: HeadForm | None) -> None:
        self.decoder, self.form = decoder, form
        # Whether the caller reads the logits, with gradients on and off. Computing them at once is then quicker.
        self.reads_logits = {True: False, False: False}
        self.may_be_read = False  # the caller has a loss of its own, so memory is left for the logits
        self._model, self._argument_names = model, tuple(inspect.signature(type(model).forward).parameters)[1:]

    def __call__(self, model: Any, previous: Forward, *args: Any, max_targets: int | None = None, **kwargs: Any) -> Any:
        given = {**dict(zip(self._argument_names, args, strict=False)), **kwargs}
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        # TRL's head, which may lie behind this one, makes a request of its own.
        if not self.decoder.is_enabled or tokens is None or given.get("fused_lm_head"):
            return previous(*args, **kwargs)
        targets, ignored = shifted_labels(given), given.get("ignore_index", IGNORED)
        is_aligned = targets is not None and targets.shape == tokens.shape[:2]
        fuses = is_aligned and self._may_fuse(given)
        has_target = (targets != ignored).to(tokens.device) if targets is not None and is_aligned else None
        request = HeadRequest(
            self.bytes_for(tokens.shape[:2].numel(), fused=fuses and not self.may_be_read), has_target
        )
        with assigned([(self.decoder, "request", request)]):
            if not fuses:
                return previous(*args, **kwargs)
            assert targets is not None
            assert has_target is not None
            count = (lambda: max_targets) if max_targets is not None else self.count_later(has_target)
            return self._fused(lambda: previous(*args, **kwargs), targets, ignored, count)

    def operands(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, the weight and the bias of one linear layer that acts as the head does, adapter and all."""
        head = self._model.get_output_embeddings()
        hidden, weight = as_one_linear(head, hidden)
        return hidden if compute_dtype(hidden) != hidden.dtype else hidden.to(weight.dtype), weight, head.bias

    def is_plain(self) -> bool:
        """Whether the head is a linear layer, perhaps with one adapter, and nobody watches its output."""
        head = self._model.get_output_embeddings()
        base = head.base_layer if any(adapted_layers(head)) else head
        is_watched = any(
            each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in (head, base)
        )
        return self.form is not None and type(base).forward is nn.Linear.forward and not is_watched

    def bytes_for(self, tokens: int, *, fused: bool) -> int:
        head = self._model.get_output_embeddings()
        trains = any(parameter.requires_grad for parameter in head.parameters())
        (vocabulary, hidden), ranks = head.weight.shape, context_of(self.decoder.layers.blocks[0])
        itemsize, cp = head.weight.element_size(), 1 if ranks is None else ranks.size
        return int(loss_bytes(tokens, hidden, vocabulary, itemsize, trains=trains, fused=fused, cp=cp))

    def count_later(self, has_target: Tensor) -> Callable[[], int | None]:
        """The number of targets travels to the host while the layers run. None where the host must not wait."""
        return read_later(has_target.sum()) if self.decoder.layers.may_wait else lambda: None

    def _may_fuse(self, given: dict[str, Any]) -> bool:
        keeps_all = isinstance(given.get("logits_to_keep", 0), int) and not given.get("logits_to_keep")
        returns_dict = given.get("return_dict", self._model.config.return_dict) is not False
        if self.reads_logits[torch.is_grad_enabled()] or not (keeps_all and returns_dict):
            return False
        holder, name = task_loss_holder(self._model)
        if self.is_plain() and getattr(holder, name) is ForCausalLMLoss:
            return True
        self.decoder.layers.observer.message(
            "The loss builds the logits, since the head or the loss is not a plain one"
        )
        return False

    def _fused(self, forward: Callable[[], Any], targets: Tensor, ignored: int, count: Callable[[], int | None]) -> Any:
        assert self.form is not None
        model, transform = self._model, self.form.transform
        operands: Any = None

        def note_hidden(hidden: Tensor) -> Tensor:
            nonlocal operands
            operands = self.operands(hidden)
            return hidden.new_empty(*hidden.shape[:-1], 0)

        def loss_function(*_: Any, num_items_in_batch: Any = None, **__: Any) -> Tensor:
            hidden, weight, bias = operands
            options: dict[str, Any] = {"bias": bias, "scale": transform.scale, "softcap": transform.softcap}
            options |= {"ignore_index": ignored, "max_targets": count()}
            labels, request = targets.to(hidden.device), self.decoder.request
            if request is not None and (ranks := request.context_ranks) is not None:
                own, options["max_targets"] = own_targets(ranks, labels, ignored, options["max_targets"])
                total = ranks.sum(linear_cross_entropy(hidden, weight, own, reduction="sum", **options))
                if num_items_in_batch is None:
                    return total / (labels != ignored).sum().clamp(min=1)
            elif num_items_in_batch is None:
                return linear_cross_entropy(hidden, weight, labels, **options)
            else:
                total = linear_cross_entropy(hidden, weight, labels, reduction="sum", **options)
            return total / (
                num_items_in_batch.to(total.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
            )

        holder, name = task_loss_holder(model)
        stand_ins: list[Assignment] = [(model.get_output_embeddings(), "forward", note_hidden)]
        with assigned([*stand_ins, (holder, LOSS_ATTRIBUTE if holder is model else name, loss_function)]):
            outputs = forward()
        hidden, weight, bias = operands
        if isinstance(self.decoder.layers.root, FSDPModule) and not self.decoder.layers.is_steady:
            weight, bias = weight.clone(), None if bias is None else bias.clone()  # FSDP2 will free its own copy
        trains = torch.is_grad_enabled()
        outputs.logits = lazy_logits(hidden, weight, bias, transform, lambda: self.reads_logits.update({trains: True}))
        return outputs


def shifted_labels(given: dict[str, Any]) -> Tensor | None:
    """The token that each position should predict."""
    labels = given.get("labels")
    if not isinstance(labels, Tensor) or given.get("shift_labels") is not None:
        return None if labels is None else given.get("shift_labels")
    return F.pad(labels[..., 1:], (0, 1), value=given.get("ignore_index", IGNORED))
