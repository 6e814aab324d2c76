"""Sharded checkpoints with checksums, as `train.py` and `Trainer` write them. See docs/checkpoints.md."""
