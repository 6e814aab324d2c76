"""The layer and its parts, as `torch.nn` modules."""
