"""A training step's forward and backward passes, for any module: compiled, recomputed selectively, and replayed."""

from moe_layer.step.step import Step

__all__ = ["Step"]
