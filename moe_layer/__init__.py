"""A Mixture-of-Experts training layer: routing, fused grouped GEMMs and expert parallelism.

Letters used throughout: T tokens on a rank, H hidden size, I expert width, E experts, K experts per token,
R rows in expert order (one per live token-expert pair), EP ranks that share one set of experts.
"""

import importlib
from typing import TYPE_CHECKING, Any

from moe_layer import trainer_hooks
from moe_layer.core import compiler_cache
from moe_layer.core.types import Adapter, Permutation, Routing
from moe_layer.nn.balance import routing_stats, update_balance, with_aux_loss
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.fp8_reuse import reuse_fp8_weights
from moe_layer.nn.layer import MoELayer
from moe_layer.nn.replay import record_routing, replay_routing
from moe_layer.ops.api import fused_experts, grouped_gemm, permute, unpermute

if TYPE_CHECKING:
    from moe_layer.lora import add_lora
    from moe_layer.ops.attention.softmax import packed_attention
    from moe_layer.ops.loss import linear_cross_entropy, linear_log_probs
    from moe_layer.parallel import clip_grad_norm_, parallelize
    from moe_layer.step import Step

__version__ = "0.1.0"
__all__ = [
    "Adapter",
    "MoEConfig",
    "MoELayer",
    "Permutation",
    "Routing",
    "Step",
    "add_lora",
    "clip_grad_norm_",
    "fused_experts",
    "grouped_gemm",
    "linear_cross_entropy",
    "linear_log_probs",
    "packed_attention",
    "parallelize",
    "permute",
    "record_routing",
    "replay_routing",
    "reuse_fp8_weights",
    "routing_stats",
    "unpermute",
    "update_balance",
    "with_aux_loss",
]

# Loaded on first use, because they bring in FSDP2, transformers or DeepSpeed.
_LAZY_NAMES = {
    "clip_grad_norm_": "parallel",
    "parallelize": "parallel",
    "linear_cross_entropy": "ops.loss",
    "linear_log_probs": "ops.loss",
    "packed_attention": "ops.attention.softmax",
    "add_lora": "lora",
    "Step": "step",
}
_LAZY_MODULES = ("deepspeed", "hf", "lora", "optim", "parallel")


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


compiler_cache.key_by_our_source()
compiler_cache.settle_assembler()
trainer_hooks.install()
