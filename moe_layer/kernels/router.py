"""The router's scores, top-k and statistics in one kernel, and their backward in another.

`moe_layer.routing.choose` is the plain-torch twin, and says what the results mean.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.core.custom_ops import declare_role, kernel_op
from moe_layer.core.types import Choice, ChoiceRule
from moe_layer.kernels.runtime.launch import cdiv, launch, next_power_of_2

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def choose(
    logits: Tensor, rule: ChoiceRule, selection_bias: Tensor | None, mask: Tensor | None, segments: int
) -> Choice:
    mask = None if mask is None else mask.contiguous()
    expert_ids, weights, load, sums = _choose(logits.contiguous(), selection_bias, mask, segments, *rule)
    probability, squared_logsumexp, entropy = sums.split([logits.shape[1], 1, 1], 1)
    return Choice(expert_ids, weights, load, probability, squared_logsumexp.squeeze(1), entropy.detach().squeeze(1))


def _blocking(logits: Tensor, segments: int) -> tuple[int, int, tuple[int, int, int]]:
    """Tokens and programs per segment, and the kernels' E, EXPERTS and BLOCK."""
    T, E = logits.shape
    experts = next_power_of_2(E)
    block = min(max(1024 // experts, 1), 64)
    return T // segments, cdiv(T // segments, block), (E, experts, block)


declare_role("routing", "moe_layer::choose")


@kernel_op("choose")
def _choose(
    logits: Tensor,
    selection_bias: Tensor | None,
    mask: Tensor | None,
    segments: int,
    top_k: int,
    sigmoid: bool,
    choose_on_scores: bool,
    normalize: bool,
    scale: float,
    num_groups: int,
    top_groups: int,
    skip_padding: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rule = ChoiceRule(top_k, sigmoid, choose_on_scores, normalize, scale, num_groups, top_groups, skip_padding)
    return route(logits, selection_bias, mask, segments, rule)


def route(
    logits: Tensor, selection_bias: Tensor | None, mask: Tensor | None, segments: int, rule: ChoiceRule
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Ids, weights, loads, and [S, E + 2] sums: of probabilities, of squared log-sum-exps and of entropies."""
    length, programs, constants = _blocking(logits, segments)
    ids, weights, load, sums = _empty_results(logits, rule.top_k, segments, programs)
    arguments = (logits, selection_bias, mask, ids, weights, load, sums, length, rule, *constants)
    launch(moe_route, (segments * programs,), logits.device, *arguments, next_power_of_2(rule.top_k))
    return ids, weights, load.sum(1), sums.sum(1)


def _empty_results(logits: Tensor, top_k: int, *leading: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    T, E = logits.shape
    ids, load = (logits.new_empty(shape, dtype=torch.int64) for shape in ((T, top_k), (*leading, E)))
    return ids, logits.new_empty(T, top_k), load, logits.new_empty(*leading, E + 2)


def route_backward(
    logits: Tensor,
    mask: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    grad_weights: Tensor,
    grad_sums: Tensor,
    sigmoid: bool,
    normalize: bool,
    scale: float,
) -> Tensor:
    grad, segments = torch.empty_like(logits), grad_sums.shape[0]
    length, programs, constants = _blocking(logits, segments)
    tensors = (logits, mask, ids, weights, grad_weights, grad_sums, grad)
    options = (ids.shape[1], sigmoid, normalize, scale)
    launch(moe_route_backward, (segments * programs,), logits.device, *tensors, length, *options, *constants)
    return grad


_choose_backward = kernel_op("choose_backward")(route_backward)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], inputs[2], *output[:2])
    ctx.rule = ChoiceRule(*inputs[4:])


def _choose_grad(ctx: Any, _ids: Any, grad_weights: Tensor, _load: Any, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
    rule = ctx.rule
    grads = grad_weights.contiguous(), grad_sums.contiguous()
    return _choose_backward(*ctx.saved_tensors, *grads, rule.sigmoid, rule.normalize, rule.scale), *[None] * 11


_choose.register_fake(lambda logits, bias, mask, segments, top_k, *_: _empty_results(logits, top_k, segments))
_choose_backward.register_fake(lambda logits, *_: torch.empty_like(logits))
_choose.register_autograd(_choose_grad, setup_context=_keep)


@triton.jit(do_not_specialize=["length"])
def moe_route(
    logits,
    selection_bias,
    mask,
    ids,
    weights,
    load,
    sums,
    length,
    RULE: tl.constexpr,
    E: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
):
    K: tl.constexpr = RULE.top_k
    _segment, token, inside, real = _my_tokens(mask, length, BLOCK)
    expert, slot = tl.arange(0, EXPERTS)[None, :], tl.arange(0, SLOTS)[None, :]
    values, log_scores, log_probability, logsumexp = _scores(logits, token, inside, expert, E, RULE.sigmoid)

    keys = tl.exp(log_scores) if RULE.choose_on_scores else values
    if selection_bias is not None:
        keys += tl.load(selection_bias + expert, expert < E, 0.0)
    keys = tl.where(expert < E, _finite(keys), -float("inf"))
    if RULE.top_groups < RULE.num_groups:
        keys = _bar_weak_groups(keys, expert, E // RULE.num_groups, RULE.num_groups, RULE.top_groups)

    taken = tl.zeros((BLOCK, EXPERTS), tl.int1)
    chosen_ids = tl.zeros((BLOCK, SLOTS), tl.int32)
    chosen = tl.full((BLOCK, SLOTS), -float("inf"), tl.float32)
    for k in tl.static_range(K):
        _, best, keys = _take_largest(keys, expert)
        taken |= expert == best
        chosen_ids = tl.where(slot == k, best, chosen_ids)
        chosen = tl.where(slot == k, _row_sum(tl.where(expert == best, log_scores, 0.0)), chosen)
    if RULE.normalize:
        chosen = tl.exp(chosen - tl.max(chosen, 1, keep_dims=True))
        chosen /= _row_sum(chosen)
    else:
        chosen = tl.exp(chosen)

    routed = real if RULE.skip_padding else inside
    pair, stored = token * K + slot, inside & (slot < K)
    tl.store(ids + pair, tl.where(routed, chosen_ids, -1), stored)
    tl.store(weights + pair, tl.where(routed, chosen * RULE.scale, 0.0), stored)

    probability = tl.where(real, tl.exp(log_probability), 0.0)
    program = tl.program_id(0).to(tl.int64)
    tl.store(load + program * E + expert, tl.sum((taken & real).to(tl.int32), 0, keep_dims=True), expert < E)
    sums += program * (E + 2)
    tl.store(sums + expert, tl.sum(probability, 0, keep_dims=True), expert < E)
    tl.store(sums + E, tl.sum(tl.where(real, logsumexp * logsumexp, 0.0)))
    tl.store(sums + E + 1, -tl.sum(tl.where(probability == 0, 0.0, probability * log_probability)))


@triton.jit(do_not_specialize=["length"])
def moe_route_backward(
    logits,
    mask,
    ids,
    weights,
    grad_weights,
    grad_sums,
    grad_logits,
    length,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    E: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    segment, token, inside, real = _my_tokens(mask, length, BLOCK)
    expert = tl.arange(0, EXPERTS)[None, :]
    values, _, log_probability, logsumexp = _scores(logits, token, inside, expert, E, SIGMOID)
    probability = tl.exp(log_probability)

    # First by the log scores. A weight is its own derivative by its log score.
    grad, spread = tl.zeros((BLOCK, EXPERTS), tl.float32), tl.zeros((BLOCK, EXPERTS), tl.float32)
    for k in tl.static_range(K):
        here = expert == tl.load(ids + token * K + k, inside, -1).to(tl.int32)
        weight = tl.load(weights + token * K + k, inside, 0.0)
        grad = tl.where(here, weight * tl.load(grad_weights + token * K + k, inside, 0.0), grad)
        spread = tl.where(here, weight / SCALE, spread)
    if NORMALIZE:
        grad -= spread * _row_sum(grad)
    grad_sums += segment * (E + 2)
    pull = tl.load(grad_sums + expert, expert < E, 0.0)
    grad += tl.where(real, probability * (pull - _row_sum(probability * pull)), 0.0)

    grad = grad * tl.sigmoid(-values) if SIGMOID else grad - probability * _row_sum(grad)
    grad += tl.where(real, 2 * tl.load(grad_sums + E) * logsumexp * tl.exp(values - logsumexp), 0.0)
    tl.store(grad_logits + token * E + expert, grad, inside & (expert < E))


@triton.jit
def _my_tokens(mask, length, BLOCK: tl.constexpr):
    """A program's tokens all lie in one segment."""
    programs = tl.cdiv(length, BLOCK)
    segment = (tl.program_id(0) // programs).to(tl.int64)
    position = tl.program_id(0) % programs * BLOCK + tl.arange(0, BLOCK)[:, None]
    token, inside = segment * length + position, position < length
    real = inside if mask is None else tl.load(mask + token, inside, 0) != 0
    return segment, token, inside, real


@triton.jit
def _scores(logits, token, inside, expert, E: tl.constexpr, SIGMOID: tl.constexpr):
    """The logits, their log scores, those normalised over the experts, and the logits' log-sum-exp."""
    values = tl.where(expert < E, tl.load(logits + token * E + expert, inside & (expert < E), 0.0), -float("inf"))
    log_probability, logsumexp = _log_softmax(values)
    log_scores = log_probability
    if SIGMOID:
        log_scores = tl.minimum(values, 0.0) - tl.log(1 + tl.exp(-tl.abs(values)))
        log_probability, _ = _log_softmax(log_scores)
    return values, log_scores, log_probability, logsumexp


@triton.jit
def _log_softmax(values):
    top = tl.max(values, 1, keep_dims=True)
    log_total = tl.log(_row_sum(tl.exp(values - top)))
    return values - top - log_total, top + log_total


@triton.jit
def _bar_weak_groups(keys, expert, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """Group g's score is kept in column g."""
    scores = tl.full(keys.shape, -float("inf"), tl.float32)
    for group in tl.static_range(GROUPS):
        score, _, rest = _take_largest(tl.where(expert // SIZE == group, keys, -float("inf")), expert)
        if SIZE > 1:
            score += tl.max(rest, 1, keep_dims=True)
        scores = tl.where(expert == group, _finite(score), scores)
    allowed = tl.zeros(keys.shape, tl.int1)
    for _turn in tl.static_range(TOP_GROUPS):
        _, best, scores = _take_largest(scores, expert)
        allowed |= expert // SIZE == best
    return tl.where(allowed, keys, -float("inf"))


@triton.jit
def _take_largest(keys, column):
    """Each row's largest key, its column (the lower, in a tie), and the keys without it."""
    largest = tl.max(keys, 1, keep_dims=True)
    best = tl.min(tl.where(keys == largest, column, keys.shape[1]), 1, keep_dims=True)
    return largest, best, tl.where(column == best, -float("inf"), keys)


@triton.jit
def _finite(keys):
    return tl.where(keys < _LARGEST, tl.maximum(keys, -_LARGEST), _LARGEST)  # NaN ranks first


@triton.jit
def _row_sum(values):
    return tl.sum(values, 1, keep_dims=True)
