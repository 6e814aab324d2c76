"""The experts' op on a long sequence, a chunk of tokens at a time. Its results have the shapes of a whole call's."""

from collections.abc import Callable, Collection, Iterator, Set

import torch
from torch import Tensor

from moe_layer.core.long_calls import token_chunks
from moe_layer.core.types import ExpertsCall, ExpertWeights, GradDestination, Permutation, Projection
from moe_layer.kernels.experts import ExpertsPass, empty_gradient
from moe_layer.kernels.sort import sort_pairs

PassOf = Callable[[ExpertsCall, Permutation], ExpertsPass]


class WeightSums:
    """Where several chunks make up a weight's gradient, their GEMMs add it up in fp32, and the last one rounds it."""

    def __init__(self, experts: ExpertWeights, wanted: Collection[str], chunks: int) -> None:
        self._experts, self._chunks = experts, chunks
        self._sums = {
            name: empty_gradient(projection.weight.data, torch.float32)
            for name, projection in experts._asdict().items()
            if name in wanted and chunks > 1
        }

    def experts_for(self, index: int) -> ExpertWeights:
        def adding(name: str, projection: Projection) -> Projection:
            if name not in self._sums:
                return projection
            destination = GradDestination(self._sums[name], first=index == 0, last=index == self._chunks - 1)
            return projection._replace(grad=destination)

        return ExpertWeights(adding("up", self._experts.up), adding("down", self._experts.down))


def add_to_totals(totals: dict[str, Tensor], grads: dict[str, Tensor]) -> None:
    """In fp32 from the second chunk on."""
    for name, grad in grads.items():
        totals[name] = totals[name].float().add_(grad) if name in totals else grad


def is_long(call: ExpertsCall) -> bool:
    """A bound on the live pairs says nothing about a chunk's, so a call that has one stays whole."""
    return len(token_chunks(len(call.x))) > 1 and call.options.rows == call.expert_ids.numel()


def forward(call: ExpertsCall, pass_of: PassOf) -> tuple[Tensor, Tensor]:
    """The tokens' results, and the chunks' pre-activations one after the other."""
    y = torch.empty_like(call.x)
    hidden = call.x.new_empty(call.options.kept_rows, call.experts.up.weight.shape[1])
    for tokens, rows, chunk in _chunks(call):
        y[tokens], hidden[rows] = pass_of(chunk, _sorted(chunk)).forward()
    return y, hidden


def backward(
    call: ExpertsCall, pass_of: PassOf, hidden: Tensor, dy: Tensor, returned: Collection[str], wanted: Set[str]
) -> dict[str, Tensor]:
    """The `returned` gradients. The others that are `wanted` have a destination. Each chunk is sorted again."""
    inputs = {"x": call.x, "routing_weights": call.routing_weights}
    by_token = {name: torch.empty_like(tensor) for name, tensor in inputs.items() if name in returned}
    chunks = list(_chunks(call))
    sums = WeightSums(call.experts, returned, len(chunks))
    totals: dict[str, Tensor] = {}
    for index, (tokens, rows, chunk) in enumerate(chunks):
        adding = chunk._replace(experts=sums.experts_for(index))
        grads = pass_of(adding, _sorted(chunk)).backward(hidden[rows], dy[tokens], wanted)
        for name, whole in by_token.items():
            whole[tokens] = grads.pop(name)
        add_to_totals(totals, grads)
    return by_token | {name: total.to(dy.dtype) for name, total in totals.items()}


def _chunks(call: ExpertsCall) -> Iterator[tuple[slice, slice, ExpertsCall]]:
    """Each chunk's tokens, its rows among all the pairs, and its own call."""
    top_k = call.expert_ids.shape[1]
    for tokens in token_chunks(len(call.x)):
        rows = slice(tokens.start * top_k, tokens.stop * top_k)
        count = rows.stop - rows.start
        options = call.options._replace(rows=count, kept_rows=min(count, call.options.kept_rows))
        routing = call.expert_ids[tokens], call.routing_weights[tokens]
        yield tokens, rows, ExpertsCall(call.x[tokens], *routing, call.experts, options)


def _sorted(call: ExpertsCall) -> Permutation:
    return sort_pairs(call.expert_ids, call.experts.up.weight.shape[0], call.options.rows)
