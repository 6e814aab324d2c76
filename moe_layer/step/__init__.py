"""A training step's forward and backward passes, for any module: compiled, recomputed selectively, and replayed."""
