"""The fast path through a model's stack of layers, behind its stock signature and its stock outputs."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_layer.core.assignments import assigned
from moe_layer.hf.fast.attention import packed_attention_settings
from moe_layer.hf.fast.context import Run, obstacle_to_splitting, require_same_batch
from moe_layer.hf.fast.documents import Batch, Documents, map_per_token
from moe_layer.hf.fast.layers import DecoderLayers
from moe_layer.hf.fast.recurrent import obstacle_to_packing
from moe_layer.hf.modeling.masks import is_from_attention_mask
from moe_layer.nn.adopted import load_counters
from moe_layer.parallel.context import SPLITS_SEQUENCES, ContextRanks, context_of
from moe_layer.step.buckets import bucket_of
from moe_layer.step.layers import Shapes
from moe_layer.step.takeover import Forward

_CACHES = ("cache", "past_key_values", "cache_params")
_READ = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "moe_mask")
_OF_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch")
_REPEATING_POSITIONS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_WORTH_SHEDDING = 0.8  # under `Step`, a batch whose tokens fill less of its shape is flattened


@dataclass
class HeadRequest:
    """What the model's head tells the layers before they run, and what it learns from them."""

    other_bytes: int  # that the head will need
    has_target: Tensor | None = None  # [B, S]
    keeps_layout: bool = False  # the outputs stay as the layers made them, and `documents` then says how that is
    documents: Documents | None = None
    context_ranks: ContextRanks | None = None  # that have split the batch, and so share the head's work


class _Intent(NamedTuple):
    """Of one rank."""

    is_fast: bool
    tokens: int = 0
    may_flatten: bool = False
    size: int = 0  # with its padding


class FastDecoder:
    """Handles the `forward` of the model that holds the layers. Calls that it cannot speed up run as before."""

    request: HeadRequest | None = None  # of the forward in progress

    def __init__(self, decoder: nn.Module, layers: DecoderLayers) -> None:
        self.layers, self.is_enabled = layers, True
        self.default_other_bytes = 0
        self.module, self._obstacle_to_packing = decoder, obstacle_to_packing(layers.model)
        self._argument_names = tuple(inspect.signature(type(decoder).forward).parameters)[1:]
        vars(decoder)[SPLITS_SEQUENCES] = True

    def __call__(self, decoder: nn.Module, previous: Forward, *args: Any, **kwargs: Any) -> Any:
        layers, request = self.layers, self.request or HeadRequest(self.default_other_bytes)
        if not self.is_enabled:
            self._refuse_training_unsplit("the fast path is switched off")
            return previous(*args, **kwargs)
        layers.prepare()
        ranks = self._context_ranks
        given = {**dict(zip(self._argument_names, args, strict=False)), **kwargs}
        if "moe_mask" in given and is_from_attention_mask(given["moe_mask"]):
            del given["moe_mask"]
        batch, own = self._inspect(decoder, given, request)
        intents = [_Intent(*each) for each in layers.agree(tuple(own))]
        if batch is None or not all(intent.is_fast for intent in intents):
            self._refuse_training_unsplit("this call runs without the fast path, for a cache or as the log says")
            with layers.standing_aside():
                return previous(*args, **kwargs)
        if self._obstacle_to_packing is not None:
            return self._with_stock_attention(previous, {**given, **kwargs}, request)

        if ranks is not None:
            require_same_batch(ranks, layers.agree, given, may_wait=layers.may_wait)
        runs = 1 if ranks is None else ranks.size
        tokens, shapes = runs * bucket_of(-(-max(intent.tokens for intent in intents) // runs)), self._shapes_of_rows()
        flattens = all(intent.may_flatten for intent in intents)
        if flattens and layers.is_steady:
            flattens = layers.sheds_padding = tokens <= _WORTH_SHEDDING * max(intent.size for intent in intents)
        documents = batch.flattened(tokens) if flattens else batch.in_rows()
        run, request.context_ranks = None if ranks is None else Run(documents, ranks), ranks
        with (
            assigned([(layers, "documents", run or documents), *self._attention_settings]),
            layers.running(
                "bucketed" if flattens else shapes,
                may_compile=not layers.loops_over_documents,
                other_bytes=request.other_bytes,
            ),
        ):
            arguments = _packed_arguments(given, documents)
            outputs = previous(**arguments) if run is None else run.joined(previous(**run.arguments(arguments)))
        if request.keeps_layout:
            request.documents = documents
        if request.keeps_layout or documents.source is None:
            return outputs
        return map_per_token(documents.unpack, outputs, documents.is_kept.shape)

    def _inspect(self, decoder: Any, given: dict[str, Any], request: HeadRequest) -> tuple[Batch | None, _Intent]:
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if tokens is None or tokens.numel() == 0 or _wants_a_cache(decoder, given, request):
            return None, _Intent(False)
        if (obstacle := self._obstacle(decoder, given, tokens)) is not None:
            self.layers.observer.message(f"Some calls run without the fast path: {obstacle}")
            return None, _Intent(False)
        batch = Batch(tokens, given.get("attention_mask"), given.get("position_ids"), request.has_target)
        if not self.layers.may_wait or self._obstacle_to_packing is not None:
            return batch, _Intent(True)
        count, is_regular = batch.count()
        if not is_regular:
            self.layers.observer.message(
                "Some calls run without the fast path: their padding has labels, or lies between real tokens"
            )
        may_flatten = "moe_mask" not in given and not (decoder.training and self._trains_by_sequence)
        return batch, _Intent(is_regular, count, may_flatten, batch.shape.numel())

    def _obstacle(self, decoder: Any, given: dict[str, Any], tokens: Tensor) -> str | None:
        known = (*_READ, *_OF_THE_LOSS, *(_REPEATING_POSITIONS if given.get("position_ids") is not None else ()))
        for name, value in given.items():
            if name not in known and not isinstance(value, bool | int | float | str | None):
                return "routing is replayed" if name == "moe_replayed" else f"they have {name}"
        for name in ("attention_mask", "position_ids"):
            value = given.get(name)
            if value is not None and not (isinstance(value, Tensor) and value.shape[1:] == tokens.shape[1:2]):
                return f"their {name} is not of shape [batch, sequence]"
        if given.get("attention_mask") is not None and "moe_mask" in given:
            return "they have both an attention_mask and a moe_mask"
        if given.get("output_attentions", decoder.config.output_attentions):
            return "they ask for the attention weights"
        if given.get("is_causal", getattr(decoder.config, "is_causal", True)) is False:
            return "their attention is not causal"
        if any(each.recording is not None or each.replayed is not None for each in self._counters):
            return "routing is recorded or replayed"
        return None

    def _with_stock_attention(self, previous: Forward, given: dict[str, Any], request: HeadRequest) -> Any:
        """Its masks follow the batch's shape, so these layers are compiled only while that is steady."""
        layers = self.layers
        if not layers.is_steady:
            layers.observer.message(f"The layers are not compiled, and work on padding: {self._obstacle_to_packing}")
        elif "moe_mask" in given and given.get("attention_mask") is None and given["moe_mask"] is not None:
            # The trainer gives such a model one document for each sequence, so transformers need not look for borders.
            given = given | {"attention_mask": torch.ones_like(given["moe_mask"])}
        with layers.running(self._shapes_of_rows(), may_compile=layers.is_steady, other_bytes=request.other_bytes):
            return previous(**{name: given[name] for name in given if name not in _OF_THE_LOSS} | {"use_cache": False})

    def _refuse_training_unsplit(self, reason: str) -> None:
        """Generating needs no split, and each rank then runs its whole batch."""
        if self.module.training and torch.is_grad_enabled() and context_of(self.layers.blocks[0]) is not None:
            raise ValueError(f"context parallelism cannot split these sequences: {reason}")

    def _shapes_of_rows(self) -> Shapes:
        return "steady" if self.layers.is_steady else "varying"

    @functools.cached_property
    def _context_ranks(self) -> ContextRanks | None:
        ranks = context_of(self.module)
        if ranks is not None and (obstacle := obstacle_to_splitting(self.layers.model, ranks.size)) is not None:
            raise ValueError(f"context parallelism cannot split this model's sequences: {obstacle}")
        return ranks

    @functools.cached_property
    def _attention_settings(self) -> list[Any]:
        return packed_attention_settings(self.module)

    @functools.cached_property
    def _counters(self) -> list[Any]:
        return [counter for _, counter in load_counters(self.module)]

    @functools.cached_property
    def _trains_by_sequence(self) -> bool:
        """A balancing loss for each sequence needs them apart, and attention with dropout builds all its scores."""
        configs = [counter.config for counter in self._counters]
        has_dropout = any(getattr(module, "attention_dropout", 0) for module in self.module.modules())
        return has_dropout or any(each.aux_loss_weight > 0 and each.aux_loss_scope == "sequence" for each in configs)


def _wants_a_cache(decoder: Any, given: dict[str, Any], request: HeadRequest) -> bool:
    """A config's `use_cache` is only a default, which a call that trains or has labels has no use for."""
    if given.get("use_cache") or any(given.get(name) is not None for name in _CACHES):
        return True
    is_inference = not decoder.training and request.has_target is None
    return (
        is_inference
        and given.get("use_cache") is None
        and getattr(decoder.config.get_text_config(), "use_cache", False)
    )


def _packed_arguments(given: dict[str, Any], documents: Documents) -> dict[str, Any]:
    arguments = {name: given[name] for name in given if name not in (*_READ, *_OF_THE_LOSS, *_REPEATING_POSITIONS)}
    if given.get("position_ids") is None:
        given = given | {"position_ids": torch.arange(documents.batch_shape[1], device=documents.is_kept.device)[None]}
    for name in ("input_ids", "inputs_embeds", "position_ids"):
        if given.get(name) is not None:
            arguments[name] = documents.pack(given[name])
    # Given no mask, transformers would wait for the device to look for borders.
    masks = {"attention_mask": documents.is_kept, "moe_mask": given.get("moe_mask", documents.is_real)}
    return arguments | masks | {"use_cache": False}
