"""Optimizers for sharded and unsharded models."""
