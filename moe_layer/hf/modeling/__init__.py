"""Our layer inside the modules of a transformers model."""
