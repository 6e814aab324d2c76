"""Differentiable functions on tensors. Each has a torch backend beside its kernels."""

from moe_layer.ops.api import fused_experts, grouped_gemm, permute, unpermute

__all__ = ["fused_experts", "grouped_gemm", "permute", "unpermute"]
