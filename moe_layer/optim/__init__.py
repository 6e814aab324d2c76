"""Optimizers for any module, sharded or not. They clip as they update, and never wait for the GPU."""

from moe_layer.optim.adamw import AdamW

__all__ = ["AdamW"]
