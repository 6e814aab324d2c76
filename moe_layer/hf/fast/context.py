"""Context parallelism in a transformers model: the layers see a run of each sequence, and the caller sees it whole.

The ranks that share their sequences all pass the same batch, and all get the outputs and the loss that one process
would. So a gradient is the mean over ranks of each rank's loss, as it is without this.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from moe_layer.hf.fast.documents import Documents, Reach, map_per_token
from moe_layer.hf.fast.recurrent import mixers_without_ops, obstacle_to_packing, recurrent_mixers
from moe_layer.nn.adopted import load_counters
from moe_layer.parallel.context import ContextRanks
from moe_layer.step.agreement import Agreement

_SHORTEST_RUN = 8  # tokens, so that a short convolution reaches no further back than the rank before
_ROPE_BY_LENGTH = ("dynamic", "longrope")


def obstacle_to_splitting(model: Any, size: int) -> str | None:
    """Why so many ranks cannot split this model's sequences, if they cannot."""
    if (obstacle := obstacle_to_packing(model)) is not None:
        return obstacle
    if mixers := mixers_without_ops(model):
        return f"{type(mixers[0]).__name__} needs each document whole"
    if any(counter.config.capacity_factor is not None for _, counter in load_counters(model)):
        return "its capacity_factor would drop other pairs"
    rope = tree_leaves(getattr(model.config.get_text_config(), "rope_parameters", None))
    if kind := next((kind for kind in _ROPE_BY_LENGTH if kind in rope), None):
        return f"its rotary embedding of the type {kind} depends on the longest position that a rank sees"
    uneven = (heads for heads in _head_counts(model) if heads % size)
    return next((f"{size} does not divide a layer's {heads} heads" for heads in uneven), None)


def largest_cp_size(model: Any) -> int:
    """Its divisors are the numbers of ranks that can split this model's sequences."""
    return math.gcd(*_head_counts(model)) if obstacle_to_splitting(model, 1) is None else 1


def _head_counts(model: Any) -> list[int]:
    config, mixers = model.config.get_text_config(), recurrent_mixers(model)
    counts = [each.num_attention_heads for each in getattr(config, "per_layer_config", None) or [config]]
    return counts + [getattr(mixer, name, 0) for mixer in mixers for name in ("num_heads", "num_v_heads")]


def require_same_batch(ranks: ContextRanks, agree: Agreement, given: dict[str, Any], *, may_wait: bool) -> None:
    """Raises on every rank. Where the host must not wait for the device, only the shapes are compared."""
    names = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
    tensors = [given[name] for name in names if given.get(name) is not None]
    sums = [_checksum(each) for each in tensors if may_wait and not each.is_floating_point()]
    everyones = agree(hash((*(tuple(each.shape) for each in tensors), *map(int, sums))))
    for rank, theirs in enumerate(everyones):
        if theirs != everyones[first := rank - rank % ranks.size]:
            raise ValueError(
                f"ranks {first} and {rank} split their sequences between them, and were given different batches. "
                f"With cp_size={ranks.size}, deal the data by rank // {ranks.size}"
            )


def _checksum(values: Tensor) -> Tensor:
    return (values.flatten() * torch.arange(1, values.numel() + 1, device=values.device)).sum()


def own_targets(ranks: ContextRanks, targets: Tensor, ignored: int, most: int | None) -> tuple[Tensor, int]:
    """This rank's targets and a bound on their number, given one on all. Dealt in turn, each rank has as many."""
    turn = (targets != ignored).flatten().cumsum(0).view_as(targets) % ranks.size
    return targets.where(turn == ranks.rank, ignored), -(-(targets.numel() if most is None else most) // ranks.size)


@dataclass(frozen=True, eq=False)
class Run:
    """This rank's run of each sequence, which stands for the `Documents` in the layers. Sequences are padded to fit.

    Attention and recurrences need `starts` and `position_ids` for the whole sequence. Those come folded to
    [B, T, ranks], so that every argument of a layer has the same axis of tokens.
    """

    documents: Documents
    ranks: ContextRanks

    def arguments(self, whole: dict[str, Any]) -> dict[str, Any]:
        """The decoder's."""
        if whole["moe_mask"] is None and self._padding:
            whole = whole | {"moe_mask": torch.ones_like(self.documents.is_kept)}
        return {name: self._own(value) if isinstance(value, Tensor) else value for name, value in whole.items()}

    def joined(self, outputs: Any) -> Any:
        """The decoder's outputs for all ranks' tokens."""
        B, S = self.documents.is_kept.shape
        return map_per_token(lambda own: self.ranks.whole(own)[:, :S].contiguous(), outputs, (B, self._tokens))

    def starts(self, reach: Reach) -> Tensor:
        if reach not in self._starts:
            starts = self.documents.starts(reach)
            beyond = torch.arange(1, self._padding + 1, dtype=starts.dtype, device=starts.device) + starts.shape[1]
            self._starts[reach] = self._folded(torch.cat([starts, beyond.expand(len(starts), -1)], 1))
        return self._starts[reach]

    @functools.cached_property
    def position_ids(self) -> Tensor:
        return self._folded(F.pad(self.documents.position_ids, (0, self._padding)))

    @functools.cached_property
    def is_kept(self) -> Tensor:
        return self._own(self.documents.is_kept)

    @functools.cached_property
    def is_real(self) -> Tensor:
        documents = self.documents
        return self.is_kept if documents.is_real is documents.is_kept else self._own(documents.is_real)

    @property
    def reads_padding(self) -> bool:
        return self.documents.reads_padding

    @functools.cached_property
    def _starts(self) -> dict[Reach, Tensor]:
        return {}

    @property
    def _tokens(self) -> int:
        return max(-(-self.documents.is_kept.shape[1] // self.ranks.size), _SHORTEST_RUN)

    @property
    def _padding(self) -> int:
        return self._tokens * self.ranks.size - self.documents.is_kept.shape[1]

    def _own(self, values: Tensor) -> Tensor:
        padded = F.pad(values, (0, 0) * (values.ndim - 2) + (0, self._padding))
        return padded.chunk(self.ranks.size, 1)[self.ranks.rank].clone(memory_format=torch.contiguous_format)

    def _folded(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), self._tokens, self.ranks.size).clone()
