"""What a decoder layer keeps for backward, at each level of recomputation.

    none      what the compiler sees fit to keep
    experts   its input, and the results of attention and of the dense GEMMs
    most      its input, and the result of attention
    all       its input

The router's kernel and the experts' op never run twice. That op keeps its sorted indices, and above "none" its own
backward repeats the up GEMM, which is all that it needs of forward.
"""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from moe_layer.core.custom_ops import Role, role_of
from moe_layer.core.tracing import hush_selective_checkpoints

LEVELS = ("none", "experts", "most", "all")

_KEPT: dict[str, tuple[Role, ...]] = {
    "experts": ("routing", "experts", "attention", "gemm"),
    "most": ("routing", "experts", "attention"),
    "all": ("routing", "experts"),
}
SHALLOW_DEPTH = 128  # so shallow a GEMM is as quick to repeat as its result is to read

LayerForward = Callable[..., Any]  # takes the layer, then its arguments


class Recompute(NamedTuple):
    """How much a whole model recomputes."""

    level: str
    spared_layers: int = 0  # so many take the level before it

    @property
    def amount(self) -> tuple[int, int]:
        """Orders them from the least recomputation to the most."""
        return LEVELS.index(self.level), -self.spared_layers

    def by_layer(self, kinds: Sequence[Hashable]) -> list[str]:
        """Each layer's level. Whole kinds of layer are spared in turn, so that at most one kind is compiled twice."""
        levels = [self.level] * len(kinds)
        if self.spared_layers:
            turns = {kind: turn for turn, (kind, _) in enumerate(Counter(kinds).most_common())}
            for index in sorted(range(len(kinds)), key=lambda i: (turns[kinds[i]], -i))[: self.spared_layers]:
                levels[index] = level_before(self.level) or self.level
        return levels


def level_before(level: str) -> str | None:
    """The one that repeats a little less."""
    return LEVELS[index - 1] if (index := LEVELS.index(level)) else None


def sparing_most(level: str, layers: int, fits: Callable[[Recompute], bool]) -> Recompute:
    """As many layers as fit take the level before this one. All of them would be that level itself."""
    counts = range(1, layers if level_before(level) else 0)
    return Recompute(level, bisect.bisect_left(counts, True, key=lambda count: not fits(Recompute(level, count))))


def class_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The layer's own code, past whatever has taken over its `forward`."""
    return type(layer).forward(layer, *args, **kwargs)


@functools.cache
def selective_forward(level: str, forward: LayerForward) -> LayerForward:
    """For a compiled layer. In eager code each op would take a detour through Python, and be kept even if unneeded."""
    if level == "none":
        return forward
    hush_selective_checkpoints()
    contexts = functools.partial(create_selective_checkpoint_contexts, functools.partial(_policy, _KEPT[level]))

    def selective(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(functools.partial(forward, layer, **kwargs), *args, use_reentrant=False, context_fn=contexts)

    return selective


def repeats_whole_layers(level: str) -> bool:
    """Whether backward runs all of a layer again, when that layer is not compiled."""
    return level in ("most", "all")


def _policy(kept: tuple[Role, ...], context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    role = role_of(op)
    # An op that draws random numbers must not run again. torch's attention has that tag even without dropout.
    draws = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    keep = draws or (role in kept and (role != "gemm" or _depth(args) > SHALLOW_DEPTH))
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def _depth(gemm_arguments: tuple[Any, ...]) -> int:
    """The length of a GEMM's sums. A bias may come before the two matrices, and a dtype after them."""
    return [each for each in gemm_arguments if isinstance(each, torch.Tensor)][-1].shape[-2]
