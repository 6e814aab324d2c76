"""Attention, and what stands in its place, within each document of a packed row."""

from moe_layer.train.attention.backend import keep_documents_apart, packed_rows
from moe_layer.train.attention.borders import Restarts, obstacle_to_packing

__all__ = ["Restarts", "keep_documents_apart", "obstacle_to_packing", "packed_rows"]
