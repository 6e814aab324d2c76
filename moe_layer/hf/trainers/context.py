"""`Trainer` under context parallelism: the ranks that split their sequences run each one's batch in turn.

The data is then dealt, counted and resumed as it is without, and a step holds the same sequences at any `cp_size`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import Trainer

from moe_layer.core.assignments import assigned
from moe_layer.parallel.context import ContextRanks, context_of
from moe_layer.parallel.ranks import from_every_rank

_TOKENS_SO_FAR = "_total_train_tokens"  # TRL's count, to which every rank adds each batch that it runs


class ContextTrainer(Trainer):
    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if (ranks := self._context_ranks) is None:
            return super().evaluation_loop(*args, **kwargs)
        predict = self.prediction_step  # which TRL's trainers replace

        def own_prediction(model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
            turns = enumerate(self._batches_of(ranks, inputs))
            predictions = ((turn, predict(model, batch, *more, **options)) for turn, batch in turns)
            targets = self._get_num_items_in_batch([inputs], self.args.device)  # of all ranks' own batches
            with assigned([(self, "_get_num_items_in_batch", lambda *_: targets)]):
                (own,) = [prediction for turn, prediction in predictions if turn == ranks.rank]
            return own

        with assigned([(self, "prediction_step", own_prediction)]):
            return super().evaluation_loop(*args, **kwargs)

    def train_in_turns(self, run: Callable[[Any, bool], Tensor], inputs: Any) -> Tensor:
        """`run` takes a batch and whether it is this rank's own. Returns the mean of its losses."""
        if (ranks := self._context_ranks) is None:
            return run(inputs, True)
        backward, counted = self.accelerator.backward, getattr(self, _TOKENS_SO_FAR, None)
        with assigned([(self.accelerator, "backward", lambda loss, **kwargs: backward(loss / ranks.size, **kwargs))]):
            losses = [run(batch, turn == ranks.rank) for turn, batch in enumerate(self._batches_of(ranks, inputs))]
        if counted is not None:
            setattr(self, _TOKENS_SO_FAR, counted + (getattr(self, _TOKENS_SO_FAR) - counted) // ranks.size)
            self._metrics["train"]["num_tokens"] = [getattr(self, _TOKENS_SO_FAR)]  # type: ignore[attr-defined]
        return torch.stack(losses).mean()

    @functools.cached_property
    def _context_ranks(self) -> ContextRanks | None:
        return context_of(self.model)

    def _batches_of(self, ranks: ContextRanks, inputs: Any) -> list[Any]:
        if not isinstance(inputs, Mapping):
            raise ValueError(f"{type(self).__name__} makes its batches within a step, and so cannot take cp_size")
        first = self.args.process_index - ranks.rank
        return from_every_rank(tree_map_only(Tensor, Tensor.cpu, dict(inputs)))[first : first + ranks.size]
