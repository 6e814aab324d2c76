"""Keeps the documents of a packed row apart, in every layer that mixes tokens."""

from moe_layer.train.attention.backend import keep_documents_apart, packed_rows

__all__ = ["keep_documents_apart", "packed_rows"]
