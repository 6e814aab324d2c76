"""Launching kernels cheaply, on the right GPU, and compiling them for a GPU that is not there."""
