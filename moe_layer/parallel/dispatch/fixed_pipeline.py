"""Fixed dispatch and the fused experts as one op, which hides a chunk's exchange behind the other chunks' GEMMs.

    forward    wire     x₀ x₁ x₂ ┄ y₀ ┄ y₁ ┄ y₂
               GEMMs       ─0─ ─1─ ─2─            sums
    backward   wire     dy₀ dy₁ dy₂ ┄ dx₀ ┄┄┄ dx₁ ┄┄┄ dx₂
               GEMMs        dgrad₀ wgrad₀ dgrad₁ wgrad₁ dgrad₂ wgrad₂ sums

To torch.compile it is opaque, so that this order holds. The routing of all chunks travels first, in one small message.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layer.core.custom_ops import declare_role, kernel_op
from moe_layer.core.types import ExpertsCall, ExpertWeights, Fp8, Permutation
from moe_layer.kernels.experts import ExpertsPass, Remote
from moe_layer.kernels.quantise import empty_rows, quantise_rows
from moe_layer.kernels.sort import sort_pairs
from moe_layer.ops.autograd import border
from moe_layer.ops.autograd.chunked import WeightSums, add_to_totals
from moe_layer.ops.autograd.experts import (
    differentiate,
    empty_gradients,
    experts_pass,
    keep,
    with_cast_weights,
    with_destinations,
)
from moe_layer.ops.reference import empty_permutation
from moe_layer.parallel.dispatch.chunks import Chunk, keeps_gathered_tokens, plan_chunks
from moe_layer.parallel.dispatch.slots import SlotExchange, exchange_of
from moe_layer.parallel.dispatch.windows import Arriving, Returning
from moe_layer.parallel.wire import Arrival


def pipelined_experts(call: ExpertsCall, handle: Tensor, ranks: int) -> Tensor:
    """`call` has this rank's tokens, with int32 ids over all ranks' experts, and this rank's weights."""
    tensors, scalars = border.flatten(call)
    return _forward_op(tensors, handle, ranks, *scalars)[0]


class _Layout:
    """The chunks of a call, and the tensors that forward leaves for backward."""

    def __init__(self, call: ExpertsCall, ranks: int) -> None:
        (T, K), (self.held, H, I) = call.expert_ids.shape, call.experts.down.weight.shape
        self.call, self.ranks, self.width = call, ranks, call.experts.up.weight.shape[1]
        keeps, row_bytes = call.options.kept_rows > 0, (H + I + self.width) * call.x.element_size()
        self.chunks = plan_chunks(T, K, ranks, self.held, row_bytes, bool(keeps))
        self.keeps_tokens = bool(keeps) and keeps_gathered_tokens(K, ranks)

    def empty_results(self) -> list[Tensor]:
        """y, all ranks' routing, and for each chunk its pre-activation, its permutation and perhaps its tokens."""
        x, ids = self.call.x, self.call.expert_ids
        (T, H), K = x.shape, ids.shape[1]
        results = [x.new_empty(T, H), ids.new_empty(self.ranks * T, 2 * K)]
        for chunk in self.chunks:
            gathered = self.ranks * chunk.size
            results.append(x.new_empty(chunk.kept_rows, self.width))
            results += empty_permutation(ids.new_empty(gathered, K), self.held, chunk.rows)
            if self.keeps_tokens:
                results += empty_rows(x, gathered, H) if self.call.experts.in_fp8 else [x.new_empty(gathered, H)]
        return results


class _Pipeline(_Layout):
    def __init__(self, call: ExpertsCall, exchange: SlotExchange) -> None:
        super().__init__(call, exchange.wire.size)
        self.exchange = exchange

    def forward(self) -> list[Tensor]:
        call, exchange, stats = self.call, self.exchange, self.exchange.meter.stats
        arriving_routing = exchange.gather(torch.cat([call.expert_ids, call.routing_weights.view(torch.int32)], 1))
        arriving = Arriving(self.chunks, self._gather_tokens)
        stats.rows_sent += len(call.x) * (self.ranks - 1)
        stats.peak_rows = max(stats.peak_rows, len(call.x) * self.ranks)
        experts, routing = with_cast_weights(call).experts, arriving_routing()

        kept, returning = [routing], self._returning()
        for chunk in self.chunks:
            ids, weights = self._routing_of(routing, chunk)
            permutation = sort_pairs(ids, self.held, chunk.rows)
            tokens = [arrival() for arrival in arriving.take()]
            rows, hidden = self._pass(chunk, tokens, ids, weights, experts, permutation).forward()
            returning.add(exchange.swap(rows))
            kept += [hidden, *permutation, *(tokens if self.keeps_tokens else ())]
            del tokens, rows
        return [returning.total(), *kept]

    def backward(self, kept: Sequence[Tensor], dy: Tensor, wanted: list[str]) -> dict[str, Tensor]:
        exchange, (routing, *kept) = self.exchange, kept
        arriving = Arriving(
            self.chunks,
            lambda chunk: ([] if self.keeps_tokens else self._gather_tokens(chunk), exchange.gather(dy[chunk.tokens])),
        )
        weight_sums = WeightSums(with_cast_weights(self.call).experts, wanted, len(self.chunks))
        names, each = with_destinations(wanted, self.call), len(kept) // len(self.chunks)

        returning = self._returning()
        totals: dict[str, Tensor] = {}
        weights_grads = []
        for index, chunk in enumerate(self.chunks):
            hidden, offsets, pair_of_row, row_of_pair, *tokens = kept[index * each : (index + 1) * each]
            routed, (arriving_tokens, arriving_dy) = self._routing_of(routing, chunk), arriving.take()
            tokens = tokens or [arrival() for arrival in arriving_tokens]
            adding = weight_sums.experts_for(index)
            step = self._pass(chunk, tokens, *routed, adding, Permutation(offsets, pair_of_row, row_of_pair))
            grads = step.backward(hidden, arriving_dy, names, lambda dx: returning.add(exchange.swap(dx)))
            if "routing_weights" in grads:
                weights_grads.append(grads.pop("routing_weights").unflatten(0, (self.ranks, -1)))
            add_to_totals(totals, grads)
            del step, tokens, arriving_tokens, arriving_dy

        arriving_weights = exchange.swap(torch.cat(weights_grads, 1).flatten(0, 1)) if weights_grads else None
        if "x" in wanted:
            totals["x"] = returning.total()
        if arriving_weights is not None:
            totals["routing_weights"] = arriving_weights().unflatten(0, (self.ranks, -1)).sum(0)
        return totals

    def _gather_tokens(self, chunk: Chunk) -> list[Arrival]:
        """In FP8 they travel as values and scales, which the up GEMM takes as they are."""
        x = self.call.x[chunk.tokens]
        return [self.exchange.gather(part) for part in (quantise_rows(x) if self.call.experts.in_fp8 else [x])]

    def _routing_of(self, routing: Tensor, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """All ranks' ids for the chunk, as this rank numbers its experts, and their weights."""
        ids, bits = routing.unflatten(0, (self.ranks, -1))[:, chunk.tokens].chunk(2, 2)
        ids = ids - self.exchange.wire.rank * self.held
        return ids.flatten(0, 1), bits.contiguous().flatten(0, 1).view(torch.float32)

    def _pass(
        self,
        chunk: Chunk,
        tokens: list[Tensor],
        ids: Tensor,
        weights: Tensor,
        experts: ExpertWeights,
        permutation: Permutation,
    ) -> ExpertsPass:
        x, fp8_x = (self.call.x, Fp8(*tokens)) if experts.in_fp8 else (tokens[0], None)
        options = self.call.options._replace(rows=chunk.rows, kept_rows=chunk.kept_rows)
        spare_sms = self.exchange.wire.sms if len(self.chunks) > 1 else 0
        remote = Remote(chunk.usual_rows, spare_sms, fp8_x)
        return experts_pass(ExpertsCall(x, ids, weights, experts, options), permutation, remote)

    def _returning(self) -> Returning:
        return Returning(self.chunks, self.call.x, self.call.expert_ids, self.held)


def _forward(tensors: Sequence[Tensor], handle: Tensor, ranks: int, *scalars: Any) -> list[Tensor]:
    return _Pipeline(border.unflatten(tensors, scalars), exchange_of(handle)).forward()


def _fake_forward(tensors: Sequence[Tensor], handle: Tensor, ranks: int, *scalars: Any) -> list[Tensor]:
    return _Layout(border.unflatten(tensors, scalars), ranks).empty_results()


def _backward(
    handle: Tensor, tensors: Sequence[Tensor], kept: Sequence[Tensor], dy: Tensor, wanted: str, *scalars: Any
) -> list[Tensor]:
    call, names = border.unflatten(tensors, scalars), wanted.split(",")
    grads = _Pipeline(call, exchange_of(handle)).backward(kept, dy, names)
    return [grads[name] if name == "routing_weights" else grads[name].to(dy.dtype) for name in names]


def _fake_backward(
    handle: Tensor, tensors: Sequence[Tensor], kept: Sequence[Tensor], dy: Tensor, wanted: str, *scalars: Any
) -> list[Tensor]:
    return empty_gradients(tensors, scalars, wanted.split(","))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.handle, _, *scalars = inputs
    keep(ctx, tensors, tuple(scalars), output[1:], may_recompute=True)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    needed, *others = ctx.needs_input_grad
    return differentiate(functools.partial(_backward_op, ctx.handle), ctx, needed, grads[0]), *[None] * len(others)


_forward_op = kernel_op(
    "dispatched_experts", f"(Tensor[] tensors, Tensor handle, int ranks, {border.SCALARS}) -> Tensor[]"
)(_forward)
_backward_op = kernel_op(
    "dispatched_experts_backward",
    f"(Tensor handle, Tensor[] tensors, Tensor[] kept, Tensor dy, str wanted, {border.SCALARS}) -> Tensor[]",
)(_backward)
declare_role("experts", "moe_layer::dispatched_experts")
_forward_op.register_fake(_fake_forward)
_backward_op.register_fake(_fake_backward)
_forward_op.register_autograd(_differentiate, setup_context=_keep)
