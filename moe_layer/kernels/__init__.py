"""Triton kernels. Only `spec` can be imported without Triton."""
