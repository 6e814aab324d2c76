"""How to call the peers. The only file of the benchmark that touches their private API."""

import functools
import os
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from moe_layer.bench.cases import Search
from moe_layer.nn.config import MoEConfig

Function = TypeVar("Function", bound=Callable[..., Tensor])
Peer = tuple[Callable[..., Tensor], tuple[str, ...]]  # the block, and notes on how it was held back

# Rows, columns and ping-pong, each in clusters of 2×1. The first is its default on Hopper.
SONIC_TILES = ((128, 192, True), (128, 128, True), (192, 128, True), (128, 256, False), (256, 128, False))


def compile_alone(function: Function) -> Callable[..., Tensor]:
    """`torch.compile` for static shapes, in a process that shares the machine with other compilers."""
    from torch._inductor import config

    config.compile_threads = 1
    config.autotune_local_cache = False  # else it would keep choices that it timed while the GPU was shared
    return torch.compile(function, dynamic=False, fullgraph=True)


def transformers_layer(style: str, config: MoEConfig) -> tuple[nn.Module, nn.Module]:
    """transformers' own layer on the meta device, with `grouped_mm` experts and no shared one; and its router."""
    options = {
        "hidden_size": config.hidden_size,
        "num_experts_per_tok": config.top_k,
        "experts_implementation": "grouped_mm",
    }
    E, I = config.num_experts, config.intermediate_size
    if style == "llama4":
        from transformers.models.llama4 import modeling_llama4 as llama4

        llama4_config = llama4.Llama4TextConfig(num_local_experts=E, intermediate_size=I, **options)
        with torch.device("meta"):
            layer = llama4.Llama4TextMoe(llama4_config)
        layer.shared_expert = _Zeros()
        return layer, layer.router
    if style == "gpt-oss":
        from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

        gpt_oss_config = gpt_oss.GptOssConfig(num_local_experts=E, intermediate_size=I, **options)
        with torch.device("meta"):
            layer = gpt_oss.GptOssMLP(gpt_oss_config)
        return layer, layer.router
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3

    qwen3_config = qwen3.Qwen3MoeConfig(
        num_experts=E, moe_intermediate_size=I, norm_topk_prob=config.renormalize, **options
    )
    with torch.device("meta"):
        layer = qwen3.Qwen3MoeSparseMoeBlock(qwen3_config)
    return layer, layer.gate


class _Zeros(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


def liger_block(search: Search) -> Peer:
    from liger_kernel.ops import fused_moe_kernels
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
    from triton.runtime import Autotuner

    def block(x: Tensor, experts: dict[str, Tensor], ids: Tensor, weights: Tensor) -> Tensor:
        return LigerFusedMoEFunction.apply(x, experts["gate_up_proj"], experts["down_proj"], ids, weights)

    if search.full:
        return block, ()
    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, Autotuner):
            _shorten_triton_search(kernel)
    return block, ("it searched only its largest tiles (--full-search lifts that)",)


def _shorten_triton_search(kernel: Any) -> None:
    """Keeps a GEMM's largest tile and a sum's wide ones, and times each for 25 ms."""
    from triton.testing import do_bench

    configs = kernel.configs
    largest = {name: max(config.kwargs[name] for config in configs) for name in configs[0].kwargs}
    if "BLOCK_H" in largest:
        wide = [config for config in configs if config.kwargs["BLOCK_H"] in (512, 2048) and config.num_warps == 4]
        kept = [config for config in wide if config.kwargs["BLOCK_K"] in (1, 2, 8)]
    else:
        kept = [config for config in configs if config.kwargs == largest and config.num_stages <= 4]
    kernel.configs = kept or configs
    kernel.do_bench = functools.partial(do_bench, warmup=5, rep=25)


def sonic_block(search: Search) -> Peer:
    """What its `moe_TC_softmax_topk_layer` does after the routing decision."""
    from sonicmoe import functional as sonic
    from sonicmoe.enums import ActivationType

    def block(x: Tensor, experts: dict[str, Tensor], ids: Tensor, weights: Tensor) -> Tensor:
        up, down = experts["gate_up_proj"].permute(1, 2, 0), experts["down_proj"].permute(1, 2, 0)
        (T, K), E = ids.shape, up.shape[2]
        counts, offsets, *rows = (ids.new_empty(size) for size in (E, E + 1, T * K, T * K, T * K))
        sonic.TC_topk_router_metadata_triton(ids, E, counts, offsets, *rows)
        common = (*rows, None, False, ActivationType.SWIGLU)  # every token has K experts
        a, h = sonic._UpProjection.apply(x, up, None, offsets, T * K, K, *common, False, True)  # training; concatenated
        return sonic._DownProjection.apply(a, h, down, None, weights, offsets, T, K, *common)

    os.environ["QUACK_FORCE_CACHE_UPDATE"] = "1"  # its saved choices do not say which GPU they were timed on
    notes = ["it read gate and up concatenated, as transformers stores them; its default is interleaved"]
    if not search.full:
        notes.append(_shorten_sonic_search(search.part))
    if bound := _exceeded_torch_bound("sonic-moe"):
        notes.append(f"it ran on torch {torch.__version__}, and declares {bound}")
    return block, tuple(notes)


def _shorten_sonic_search(part: int | None) -> str:
    from quack import gemm_interface
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel

    def is_listed(tile: Any) -> bool:
        listed = (tile.tile_m, tile.tile_n, tile.pingpong) in (SONIC_TILES if part is None else [SONIC_TILES[part]])
        return tile.device_capacity != 9 or (listed and tile.cluster_m == 2 and not tile.swap_ab)

    os.environ["QUACK_COMPILE_WORKERS"] = "1"  # the parts are compiled already
    for kernel in (gemm_interface.gemm_tuned, gemm_interface.gemm_gated_tuned, gemm_interface.gemm_dgated_tuned):
        major = torch.cuda.get_device_capability()[0]
        tiles = [config for config in kernel.configs if config.kwargs["config"].device_capacity == major]
        kernel.configs = [config for config in tiles if is_listed(config.kwargs["config"])]
    _shorten_triton_search(token_gather_sum_kernel)
    return f"on Hopper it searched {len(SONIC_TILES)} tiles a GEMM (--full-search lifts that)"


def _exceeded_torch_bound(package: str) -> str | None:
    from packaging.requirements import Requirement

    for distribution in metadata.distributions(name=package):
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.name == "torch" and not requirement.specifier.contains(torch.__version__, prereleases=True):
                return str(requirement)
    return None
