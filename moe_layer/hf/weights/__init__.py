"""Loading, saving and upcycling the weights of a transformers model."""
