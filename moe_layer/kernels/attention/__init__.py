"""Packed causal attention on Hopper: forward, the queries' gradient, and the keys' and values' gradients."""
