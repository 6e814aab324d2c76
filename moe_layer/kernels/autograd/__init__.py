"""The kernels as differentiable `torch.library` ops, behind the same functions as `moe_layer.reference`."""

from moe_layer.kernels.autograd.experts import fused_experts
from moe_layer.kernels.autograd.grouped import grouped_gemm
from moe_layer.kernels.autograd.permutation import permute, sort_pairs, unpermute

__all__ = ["fused_experts", "grouped_gemm", "permute", "sort_pairs", "unpermute"]
