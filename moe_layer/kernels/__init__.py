"""Triton kernels: the grouped GEMMs in `gemm`, how kernels are launched in `runtime`, and the rest here."""
