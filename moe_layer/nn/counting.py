"""What happens to a routing whoever chose it: the padding mask, the capacity, its loads and its balancing losses."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from moe_layer.core.autograd_state import in_backward
from moe_layer.core.types import Choice, Routing
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.router_state import RouterState, Totals, record
from moe_layer.ops.routing import apply_capacity, count_pairs


class Scored(NamedTuple):
    """What a router that has the logits knows of a micro-batch, summed over its real tokens."""

    load: Tensor  # [S, E]
    sums: Tensor  # as in `Totals`
    aux_loss: Tensor | None


class SequenceSharers(Protocol):
    """The ranks that each hold a run of the same sequences."""

    size: int

    def sum(self, x: Tensor) -> Tensor: ...


def balances_global_batch(config: MoEConfig) -> bool:
    return config.aux_loss_weight > 0 and config.aux_loss_scope == "global_batch"


def state_for(config: MoEConfig) -> RouterState:
    return RouterState(needs_updates=config.bias_update_rate > 0 or balances_global_batch(config))


class LoadCounter(nn.Module):
    """The module that keeps a layer's statistics: our router, or else the experts that another router feeds."""

    config: MoEConfig
    state: RouterState
    selection_bias: Tensor | None  # [E], fp32 whatever the model is cast to
    global_load: Tensor | None  # [E], int64: the last step's loads over all ranks, for global-batch balancing
    recording: list[Tensor] | None = None  # within `record_routing`
    replayed: Tensor | None = None  # within `replay_routing`
    context_ranks: SequenceSharers | None = None  # while the layer sees only this rank's run of each sequence

    @property
    def counting_device(self) -> torch.device:
        raise NotImplementedError

    def replay(self, routing: Routing, mask: Tensor | None = None) -> Routing:
        """Applies the mask and the capacity to a caller's routing, and counts its loads."""
        mask = None if mask is None else mask.flatten()
        return self._capped_and_counted(self._without_padding(routing, mask), mask)

    def _without_padding(self, routing: Routing, mask: Tensor | None) -> Routing:
        if mask is None or not self.config.skip_padding:
            return routing
        return Routing(torch.where(mask[:, None], routing.expert_ids, -1), routing.weights, max_pairs=routing.max_pairs)

    def _scored_and_counted(self, routing: Routing, choice: Choice, mask: Tensor | None) -> Routing:
        """Ties the balancing losses of `choice` to the routing's weights."""
        if not self.training:
            return self._capped_and_counted(routing, mask)
        config = self.config
        load_loss, z_loss = self._load_loss(choice), choice.squared_logsumexp.sum()
        sums = torch.stack([load_loss.detach(), z_loss.detach(), choice.entropy.sum()]).float()
        loss = config.aux_loss_weight * load_loss + config.z_loss_weight * z_loss if config.has_aux_loss else None
        return self._capped_and_counted(routing, mask, Scored(choice.load, sums, loss))

    def _load_loss(self, choice: Choice) -> Tensor:
        """E · Σₑ (e's share of the pairs) · (e's probability), summed over tokens: 1 a token when balanced."""
        load = choice.load
        if self.global_load is not None:
            load = torch.where(self.global_load.sum() > 0, self.global_load, 1)  # even, before the first step
        elif self.context_ranks is not None:
            load = self.context_ranks.sum(load)
        share = load.to(choice.probability.dtype) / load.sum(-1, keepdim=True).clamp(min=1)
        return self.config.num_experts * (share * choice.probability).sum()

    def _capped_and_counted(self, routing: Routing, mask: Tensor | None, scored: Scored | None = None) -> Routing:
        config, ids = self.config, routing.expert_ids
        if self.recording is not None and not in_backward():
            self.recording.append(ids.detach())
        if not self.training and config.capacity_factor is None:
            return routing
        tokens = ids.new_full((), ids.shape[0], dtype=torch.int64) if mask is None else mask.sum()
        if config.capacity_factor is None:
            dropped = torch.zeros_like(tokens)
        else:
            routing, dropped = apply_capacity(routing, config.num_experts, config.capacity_factor, tokens, mask)
        if not self.training:
            return routing

        if scored is None:
            load = count_pairs(ids if mask is None else torch.where(mask[:, None], ids, -1), config.num_experts)
            scored = Scored(load, torch.zeros(3, dtype=torch.float32, device=ids.device), None)
        aux_loss = None if scored.aux_loss is None else scored.aux_loss / self._tokens_of_the_mean(tokens)
        counts = torch.cat([scored.load.sum(0), tokens[None], dropped[None]])
        weights = record(self.state, routing.weights, aux_loss, Totals(counts, scored.sums))
        return Routing(routing.expert_ids, weights, max_pairs=routing.max_pairs)

    def _tokens_of_the_mean(self, tokens: Tensor) -> Tensor:
        """Gradients are averaged over the ranks that share a sequence, so each divides by their mean count."""
        ranks = self.context_ranks
        return tokens.clamp(min=1) if ranks is None else ranks.sum(tokens).clamp(min=1) / ranks.size
