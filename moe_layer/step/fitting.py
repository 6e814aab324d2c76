"""Keeps a model's passes within its GPU's memory, as larger micro-batches arrive."""

from collections.abc import Callable

from moe_layer.step.budget import Budget
from moe_layer.step.recompute import LEVELS, Recompute


class Fitting:
    """Memory is measured again only for a pass that is larger than any before, since measuring takes milliseconds."""

    def __init__(self, asked: Recompute | None) -> None:
        self.recompute = asked or Recompute(LEVELS[0])  # the ranks may raise it together
        self.is_open = asked is None
        self._budget: Budget | None = None
        self._largest = (0, 0)  # the tokens and the other bytes of the training passes so far

    def recompute_for(
        self,
        tokens: int,
        other_bytes: int,
        measure: Callable[[], Budget],
        *,
        trains: bool,
        by_layer: bool,
        graphed: bool,
    ) -> Recompute:
        """The least recomputation for which this rank has room. It never falls, since each level is a compilation."""
        largest = (max(tokens, self._largest[0]), max(other_bytes, self._largest[1])) if trains else self._largest
        if self._budget is None or largest != self._largest:
            self._budget, self._largest = measure(), largest
            if trains and self.is_open:
                least = self._budget.least_recompute(*largest, by_layer=by_layer, graphed=graphed)
                return max(self.recompute, least, key=lambda each: each.amount)
        return self.recompute

    def has_room(self, recompute: Recompute, tokens: int, other_bytes: int, *, share: float) -> bool:
        """Whether graphs for so many tokens would take at most that share of the room."""
        return self._budget is not None and self._budget.fits_graphs(recompute, tokens, other_bytes, share=share)

    def start_again(self) -> None:
        self._largest = (0, 0)
