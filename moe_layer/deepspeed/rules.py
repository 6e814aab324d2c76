"""The DeepSpeed set-ups that would train wrongly without a word, each with its reason and its alternative."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from moe_layer.nn.layer import moe_layers
from moe_layer.parallel.unrounded import unrounded_tensors


def check_config(config: dict[str, Any], options: dict[str, Any], model: nn.Module) -> None:
    """`options` are the further arguments of `deepspeed.initialize`."""
    if problems := [*_zero_problems(config), *_layout_problems(config, options), *_dtype_problems(config, model)]:
        raise ValueError(f"this DeepSpeed set-up is refused: {'. '.join(problems)}")


def check_training_objects(optimizer: Any, lr_scheduler: Any) -> None:
    if isinstance(optimizer, Optimizer) and any(optimizer.state.values()):
        raise ValueError(
            "optimizer already has state, which is shaped for all experts: pass a new one, or a function that builds "
            "it from parameter groups"
        )
    if lr_scheduler is not None and not callable(lr_scheduler):
        raise ValueError(
            "lr_scheduler was built before the experts got their own parameter groups, and would not reach them: "
            "pass a function that builds it from the optimizer"
        )


def parameter_dtype(config: dict[str, Any]) -> torch.dtype:
    """The dtype to which DeepSpeed casts the parameters."""
    if _enabled(config, "fp16"):
        return torch.float16
    return torch.bfloat16 if _enabled(config, "bf16") or _enabled(config, "bfloat16") else torch.float32


def _zero_problems(config: dict[str, Any]) -> Iterator[str]:
    zero = _zero_section(config)
    stage = int(zero.get("stage", 0))
    if stage >= 3:
        yield (
            "zero_optimization.stage=3 would join different ranks' experts as if they were shards of one tensor; "
            "use stage 2, or moe_layer.parallelize, which shards the parameters too"
        )
    for key in ("contiguous_gradients", "reduce_scatter"):
        if stage in (1, 2) and not zero.get(key, True):
            yield f"zero_optimization.{key}=false would average different experts' gradients; leave it true"
    half = next((key for key in ("bf16", "bfloat16", "fp16") if _enabled(config, key)), None)
    if stage == 0 and half and config.get("gradient_clipping", 1.0) > 0:
        yield (
            f"with {half} at ZeRO stage 0, gradient_clipping (1.0 by default) would leave the experts out of the norm; "
            "use stage 1, or set gradient_clipping to 0"
        )
    if stage == 0 and _enabled(config, "torch_autocast") and "b" not in str(config["torch_autocast"].get("dtype", "")):
        yield (
            "torch_autocast in float16 at ZeRO stage 0 would skip an overflowing step on some ranks only; "
            "use stage 1, or set torch_autocast.dtype to bfloat16"
        )


def _layout_problems(config: dict[str, Any], options: dict[str, Any]) -> Iterator[str]:
    other_layouts = {
        "mpu": options.get("mpu") is not None,
        "mesh_param": options.get("mesh_param") is not None,
        "tensor_parallel": config.get("tensor_parallel", {}).get("autotp_size", 0) > 1,
        "sequence_parallel_size": config.get("sequence_parallel_size", 1) > 1,
        "expert_parallel": _enabled(config, "expert_parallel"),
        "use_data_before_expert_parallelism": config.get("use_data_before_expert_parallelism", False),
        "hybrid_engine": _enabled(config, "hybrid_engine"),
    }
    for key in (key for key, used in other_layouts.items() if used):
        yield f"{key} would regroup the ranks that hold the experts; remove it, and choose the layout with ep_size"
    if config.get("checkpoint", {}).get("load_universal", False):
        yield (
            "checkpoint.load_universal would take one rank's experts for all; "
            "change the layout with load_checkpoint(load_module_only=True)"
        )


def _dtype_problems(config: dict[str, Any], model: nn.Module) -> Iterator[str]:
    in_fp32 = unrounded_tensors(model, parameter_dtype(config), trained=True)
    if in_fp32 and int(_zero_section(config).get("stage", 0)) == 0:
        yield f"16 bits at ZeRO stage 0 would round {min(in_fp32)}, which this model keeps in fp32; use stage 1"
    rounds_buffers = config.get("data_types", {}).get("buffer_dtype") not in (None, "fp32", "float32", "float")
    if rounds_buffers and any(layer.router.selection_bias is not None for _, layer in moe_layers(model)):
        yield "data_types.buffer_dtype would round the selection bias, and with it the bias's updates; remove it"


def _zero_section(config: dict[str, Any]) -> dict[str, Any]:
    zero = config.get("zero_optimization", {})
    return {"stage": int(zero)} if isinstance(zero, bool) else zero


def _enabled(config: dict[str, Any], section: str) -> bool:
    return bool(config.get(section, {}).get("enabled", False))
