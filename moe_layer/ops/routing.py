"""From logits to a routing: the choice of experts, their weights, and the capacity."""

from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.core.backends import resolve_shared_backend
from moe_layer.core.types import Choice, ChoiceRule, Routing


def choose(
    logits: Tensor,
    rule: ChoiceRule,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    segments: int,
    expert_ids: Tensor | None = None,
    backend: str = "torch",
) -> Choice:
    """Chooses K experts per token, unless `expert_ids` are given, and weights them."""
    if expert_ids is None and resolve_shared_backend(backend, logits.device, logits.dtype) != "torch":
        from moe_layer.kernels import router  # imports Triton

        return router.choose(logits, rule, selection_bias, mask, segments)

    T, E = logits.shape
    # In log space, scores that underflow still renormalise to 1.
    log_scores = F.logsigmoid(logits) if rule.sigmoid else logits.log_softmax(-1)
    if expert_ids is None:
        expert_ids = _best_experts(logits.detach(), rule, selection_bias)
    live = (expert_ids >= 0) & (expert_ids < E)
    chosen = log_scores.gather(1, torch.where(live, expert_ids, 0))
    if rule.normalize:
        weights = chosen.masked_fill(~live, torch.finfo(chosen.dtype).min).softmax(-1)
    else:
        weights = chosen.exp()

    real = live.new_ones(T) if mask is None else mask
    if rule.skip_padding:
        live = live & real[:, None]
    expert_ids = torch.where(live, expert_ids, -1)

    def sum_real(values: Tensor) -> Tensor:
        return torch.where(real[:, None], values, 0).unflatten(0, (segments, T // segments)).sum(1)

    probability = log_scores.softmax(-1)
    return Choice(
        expert_ids,
        torch.where(live, weights * rule.scale, 0),
        count_pairs(torch.where(real[:, None], expert_ids, -1), E, segments),
        sum_real(probability),
        sum_real(logits.logsumexp(-1, keepdim=True).square())[:, 0],
        sum_real(torch.special.entr(probability.detach())).sum(-1),
    )


def _best_experts(logits: Tensor, rule: ChoiceRule, selection_bias: Tensor | None) -> Tensor:
    keys = logits
    if rule.choose_on_scores:
        keys = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
    if selection_bias is not None:
        keys = keys + selection_bias
    keys = keys.nan_to_num(torch.finfo(keys.dtype).max)  # finite, so that -inf ranks below every allowed expert
    if rule.top_groups < rule.num_groups:
        groups = keys.unflatten(-1, (rule.num_groups, keys.shape[-1] // rule.num_groups))
        group_scores = groups.topk(min(2, groups.shape[-1])).values.sum(-1)
        barred = torch.ones_like(group_scores, dtype=torch.bool)
        barred = barred.scatter(1, _largest(group_scores, rule.top_groups), False)
        keys = groups.masked_fill(barred[..., None], -torch.inf).flatten(1)
    return _largest(keys, rule.top_k)


def _largest(keys: Tensor, count: int) -> Tensor:
    """Like topk's indices, but ties go to the lower one."""
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :count]


def count_pairs(expert_ids: Tensor, num_experts: int, segments: int = 1) -> Tensor:
    """Live pairs per segment and expert, [S, E]. Unlike bincount, it never waits for the device."""
    live = (expert_ids >= 0) & (expert_ids < num_experts)
    bins = torch.where(live, expert_ids, num_experts).long().reshape(segments, expert_ids.numel() // segments)
    return bins.new_zeros(segments, num_experts + 1).scatter_add(1, bins, torch.ones_like(bins))[:, :num_experts]


def apply_capacity(
    routing: Routing, num_experts: int, factor: float, real_tokens: Tensor, mask: Tensor | None
) -> tuple[Routing, Tensor]:
    """Keeps each expert's ⌈factor · real tokens · K / E⌉ heaviest pairs. Also returns how many were dropped."""
    shape = routing.expert_ids.shape
    numerator, denominator = _exact_ratio(factor, num_experts)
    capacity = -(-numerator * shape[1] * real_tokens // (denominator * num_experts))

    live = (routing.expert_ids >= 0) & (routing.expert_ids < num_experts)
    competes = live if mask is None else live & mask[:, None]
    ids = torch.where(competes, routing.expert_ids, num_experts).flatten()
    by_weight = routing.weights.detach().flatten().argsort(descending=True, stable=True)
    sorted_ids, by_expert = ids[by_weight].sort(stable=True)
    place = torch.arange(ids.shape[0], device=ids.device) - torch.searchsorted(sorted_ids, sorted_ids)
    fits = torch.zeros_like(ids, dtype=torch.bool).scatter(0, by_weight[by_expert], place < capacity)

    kept = live & (fits.view(shape) | ~competes)
    capped = Routing(
        torch.where(kept, routing.expert_ids, -1), torch.where(kept, routing.weights, 0), max_pairs=routing.max_pairs
    )
    return capped, (live & ~kept).sum()


@torch.compiler.assume_constant_result
def _exact_ratio(factor: float, num_experts: int) -> tuple[int, int]:
    """1.1 as 11/10: in floating point ⌈1.1 · 50⌉ is 56. A factor of E already drops nothing."""
    return Fraction(min(max(factor, 1e-6), num_experts)).limit_denominator(10**6).as_integer_ratio()
