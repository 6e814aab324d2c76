"""The kernels as differentiable `torch.library` ops, behind the same functions as `moe_layer.ops.reference`."""

from moe_layer.kernels.quantise import quantise_matrices, quantise_rows
from moe_layer.ops.autograd.experts import fused_experts
from moe_layer.ops.autograd.grouped import grouped_gemm
from moe_layer.ops.autograd.permutation import permute, sort_pairs, unpermute

__all__ = ["fused_experts", "grouped_gemm", "permute", "quantise_matrices", "quantise_rows", "sort_pairs", "unpermute"]
