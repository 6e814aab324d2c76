"""Which implementation runs an op."""

import functools
import importlib.util
import os
import warnings

import torch

from moe_layer.checks import require_one_of

BACKENDS = ("auto", "torch", "triton", "hopper")


@torch.compiler.assume_constant_result
def resolve_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Returns "torch", "triton" or "hopper". A named backend that cannot run raises."""
    require_one_of("backend", backend, BACKENDS)
    return _resolve(backend, device, dtype)


@functools.cache
def _resolve(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    if backend == "torch" or (backend == "auto" and (device.type != "cuda" or dtype == torch.float64)):
        return "torch"
    obstacle = _triton_obstacle(device, dtype)
    if backend == "auto":
        if obstacle:
            warnings.warn(f"moe_layer uses its slower torch backend: {obstacle}", stacklevel=2)
            return "torch"
        return "triton"
    if backend == "hopper":
        obstacle = obstacle or "it is not built"
    if obstacle:
        raise ValueError(f"backend={backend!r} cannot run: {obstacle}")
    return backend


def _triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if dtype == torch.float64:
        return "the kernels take bfloat16, float16 or float32, got float64"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "Triton's interpreter multiplies bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return f"the kernels need a GPU (or TRITON_INTERPRET=1), and the tensors are on {device}"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return f"the kernels need an Ampere or later GPU, got {torch.cuda.get_device_name(device)}"
    return None
