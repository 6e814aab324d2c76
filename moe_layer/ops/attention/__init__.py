"""Softmax attention within each document of a packed sequence."""
