"""Keeps the documents of a packed row apart, in every layer that mixes tokens."""

from moe_layer.train.attention.backend import PACKED, packed_rows

__all__ = ["PACKED", "packed_rows"]
