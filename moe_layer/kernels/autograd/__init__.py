"""The kernels as differentiable `torch.library` ops, behind the same functions as `moe_layer.reference`."""

from moe_layer.kernels.autograd.experts import fused_experts
from moe_layer.kernels.autograd.grouped import grouped_gemm
from moe_layer.kernels.autograd.permutation import permute, sort_pairs, unpermute
from moe_layer.kernels.quantise import quantise_matrices, quantise_rows

__all__ = ["fused_experts", "grouped_gemm", "permute", "quantise_matrices", "quantise_rows", "sort_pairs", "unpermute"]
