"""A published model's files: where they are, what they hold, and where that lies in the model."""
