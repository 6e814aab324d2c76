"""Optimizers for any module, sharded or not. They clip as they update, and never wait for the GPU."""

from moe_layer.optim.adamw import AdamW
from moe_layer.optim.muon import Muon
from moe_layer.optim.patterns import freeze

__all__ = ["AdamW", "Muon", "freeze"]
