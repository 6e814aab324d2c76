"""The fast path in transformers' models: packed attention, recurrent layers that restart, and a head without logits."""
