"""The language-model head and its cross-entropy in one op."""

import torch.nn.functional as F
from torch import Tensor

from moe_layer.precision import accumulation_dtype


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """cross_entropy(hidden @ weight.T, labels) for hidden [..., H], weight [V, H] and labels [...]."""
    logits = F.linear(hidden, weight).flatten(0, -2)
    logits = logits.to(accumulation_dtype(logits.dtype))
    total = F.cross_entropy(logits, labels.flatten().long(), ignore_index=ignore_index, reduction="sum")
    return total if reduction == "sum" else total / (labels != ignore_index).sum().clamp(min=1)
