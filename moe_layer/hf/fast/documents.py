"""Where a batch's tokens go on the fast path, and which document each belongs to.

Attention, recurrent layers and routers all read this one value. It is made on the device, once for each forward.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moe_layer.ops.attention.spans import span_starts


@dataclass(frozen=True)
class Reach:
    """How far back a kind of layer attends. A model gets it where it asks for a mask, and hands it to those layers."""

    window: int | None = None
    chunk: int | None = None


@dataclass(frozen=True, eq=False)
class Documents:
    """The batch is [B, S]. The fields are in the layout that the layers see: [1, T] once flattened, or else [B, S]."""

    batch_shape: torch.Size
    source: Tensor | None  # each token's index among the B·S, or beyond them; None where no token has moved
    is_kept: Tensor  # false for padding, which comes last
    is_real: Tensor  # false also for padding that is kept because it has a target
    attends: Tensor  # false for padding ahead of a sequence's first real token, and for what is not kept
    reads_padding: bool  # whether anybody may read what the layers make of a token that is not real
    position_ids: Tensor  # from 0 in each document; padding is a document too
    _starts: dict[Reach, Tensor] = field(default_factory=dict)

    def pack(self, values: Tensor) -> Tensor:
        """[B, S, ...] in the layers' layout. Padding gets arbitrary ones of the values."""
        if self.source is None:
            return values
        flat = values.expand(*self.batch_shape, *values.shape[2:]).flatten(0, 1)
        return flat[self.source.clamp(max=len(flat) - 1)]

    def unpack(self, values: Tensor) -> Tensor:
        """Back to [B, S, ...], with zeros for padding."""
        if self.source is None:
            return values
        tokens, flat = self.batch_shape.numel(), values.flatten(0, 1)
        flat = flat.where(self.is_kept.view(-1, *[1] * (flat.ndim - 1)), 0)
        spread = flat.new_zeros(max(tokens, len(flat)), *flat.shape[1:]).index_copy_(0, self.source.flatten(), flat)
        return spread[:tokens].unflatten(0, self.batch_shape)

    def starts(self, reach: Reach) -> Tensor:
        """The first key that each query sees."""
        if reach not in self._starts:
            starts = span_starts(self.position_ids, window=reach.window, chunk=reach.chunk)
            beyond = torch.arange(1, starts.shape[1] + 1, dtype=starts.dtype, device=starts.device)
            self._starts[reach] = starts.where(self.attends, beyond)
        return self._starts[reach]

    @functools.cached_property
    def lengths(self) -> list[int]:
        """Of the documents, in order. This waits for the device."""
        begins = (self.position_ids.flatten() == 0).nonzero()[:, 0].tolist()
        return [end - begin for begin, end in zip(begins, [*begins[1:], self.position_ids.numel()], strict=True)]


def map_per_token(change: Callable[[Tensor], Tensor], outputs: Any, layout: tuple[int, ...]) -> Any:
    """A decoder's outputs, where `change` has had each that holds a row for every token, as [*layout, ...]."""

    @functools.cache  # The last of the hidden states stands twice.
    def changed(tensor: Tensor) -> Tensor:
        if tensor.ndim > 2 and tensor.shape[:2] == layout:
            return change(tensor)
        if tensor.ndim == 2 and len(tensor) == math.prod(layout):  # Router logits come flat.
            return change(tensor.unflatten(0, layout)).flatten(0, 1)
        return tensor

    return tree_map_only(Tensor, changed, outputs)


class Batch:
    """A batch as its caller describes it: by a padding mask, by positions that restart, or by both."""

    def __init__(
        self, like: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, has_target: Tensor | None
    ) -> None:
        self.shape, self._device = like.shape[:2], like.device
        B, S = self.shape
        self._keeps_padding = True  # perhaps, until the tokens are counted
        self._is_real = None if attention_mask is None else attention_mask != 0
        self._document = torch.arange(0, B * S, S, device=like.device)[:, None].expand(B, S)
        if position_ids is not None:
            self._document = self._document + F.pad(self._restarts(position_ids), (1, 0)).cumsum(1)
        if self._is_real is not None:
            self._has_begun = self._is_real.cumsum(1) > 0
            # With left padding, the usual loss has the last padding token predict the first real one.
            if has_target is None:
                has_target = F.pad(self._has_begun[:, 1:], (0, 1)) & ~self._has_begun
            self._is_kept = self._is_real | has_target

    def count(self) -> tuple[int, bool]:
        """The tokens to keep, and whether padding lies only at the ends, with no target after the last real token.

        Given a mask, this waits for the device.
        """
        if self._is_real is None:
            return self.shape.numel(), True
        is_late_padding = self._has_begun & ~self._is_real
        resumes = is_late_padding[:, :-1] & self._is_real[:, 1:]
        irregular = (is_late_padding & self._is_kept).sum() + resumes.sum()
        tokens, real, irregular = torch.stack([self._is_kept.sum(), self._is_real.sum(), irregular]).tolist()
        self._keeps_padding = tokens > real
        return tokens, irregular == 0

    def flattened(self, tokens: int) -> Documents:
        """As one sequence of so many tokens, which must have room for all that are kept."""
        size = self.shape.numel()
        if self._is_real is None:
            return self._documents(torch.arange(tokens, device=self._device)[None], reads_padding=False)
        is_dropped = F.pad(~self._is_kept.flatten(), (0, max(tokens - size, 0)), value=True)
        return self._documents(
            is_dropped.to(torch.uint8).argsort(stable=True)[None, :tokens], reads_padding=self._keeps_padding
        )

    def in_rows(self) -> Documents:
        """In its own shape, for which nothing need be known on the host."""
        if self._is_real is None:
            return self._documents(None, reads_padding=True)
        B, S = self.shape
        order = (~self._is_kept).to(torch.uint8).argsort(dim=1, stable=True)
        return self._documents(order + torch.arange(0, B * S, S, device=self._device)[:, None], reads_padding=True)

    def _restarts(self, position_ids: Tensor) -> Tensor:
        """Without a mask any jump begins a document, as in transformers. With one, positions may skip ahead."""
        step = position_ids.diff(dim=1)
        return step != 1 if self._is_real is None else (step <= 0) & self._is_real[:, 1:] & self._is_real[:, :-1]

    def _documents(self, source: Tensor | None, *, reads_padding: bool) -> Documents:
        def packed(values: Tensor) -> Tensor:
            return values if source is None else values.flatten()[source.clamp(max=values.numel() - 1)]

        document = packed(self._document)
        is_kept = torch.ones_like(document, dtype=torch.bool) if source is None else source < self.shape.numel()
        attends = is_real = is_kept
        if self._is_real is not None:
            is_kept = is_kept & packed(self._is_kept)
            attends, is_real = is_kept & packed(self._has_begun), is_kept & packed(self._is_real)
        document = document.where(attends, -1)
        index = torch.arange(document.shape[1], device=self._device)
        begins = F.pad(document.diff(dim=1) != 0, (1, 0))
        position_ids = index - (index * begins).cummax(1).values
        return Documents(self.shape, source, is_kept, is_real, attends, reads_padding, position_ids)
