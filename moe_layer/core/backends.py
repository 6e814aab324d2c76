"""Which implementation runs an op."""

import functools
import importlib.util
import os
import warnings

import torch

from moe_layer.core.checks import require_one_of

BACKENDS = ("auto", "torch", "triton", "hopper")
KNOWN_TRITONS = ("3.6", "3.7", "3.8", "3.9")  # they compile the Hopper kernels, and launch as `relaunch` expects


@torch.compiler.assume_constant_result
def resolve_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Returns "torch", "triton" or "hopper". A named backend that cannot run raises."""
    require_one_of("backend", backend, BACKENDS)
    return _resolve(backend, device, dtype)


def resolve_shared_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """For work besides the GEMMs. The Hopper backend leaves that to the portable kernels, which take fp32 too."""
    return resolve_backend("triton" if backend == "hopper" else backend, device, dtype)


@torch.compiler.assume_constant_result
def resolve_fp8_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Returns "hopper", or "torch", which only emulates FP8: on a GPU that must be asked for by name."""
    require_one_of("backend", backend, BACKENDS)
    return _resolve_fp8(backend, device, dtype)


@functools.cache
def _resolve_fp8(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    if backend == "triton":
        raise ValueError('fp8 cannot run on the portable kernels: set backend to "auto", "hopper" or "torch"')
    on_gpu = backend == "auto" and device.type == "cuda"
    if on_gpu and (obstacle := _triton_obstacle(device, dtype) or _hopper_obstacle(device, dtype)):
        raise ValueError(f'fp8 cannot run on the Hopper kernels: {obstacle}. backend="torch" emulates it, slowly')
    return _resolve(backend, device, dtype)


@functools.cache
def _resolve(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    if backend == "torch" or (backend == "auto" and (device.type != "cuda" or dtype == torch.float64)):
        return "torch"
    obstacle = _triton_obstacle(device, dtype)
    if backend != "auto":
        if obstacle := obstacle or (_hopper_obstacle(device, dtype) if backend == "hopper" else None):
            raise ValueError(f"backend={backend!r} cannot run: {obstacle}")
        return backend
    if obstacle:
        warnings.warn(f"moe_layer uses its slower torch backend: {obstacle}", stacklevel=2)
        return "torch"
    if not is_hopper(device) or dtype == torch.float32:
        return "triton"
    if obstacle := _hopper_obstacle(device, dtype):
        warnings.warn(f"moe_layer uses its slower portable kernels: {obstacle}", stacklevel=2)
        return "triton"
    return "hopper"


def _triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if dtype == torch.float64:
        return "the kernels take bfloat16, float16 or float32, got float64"
    if _interpreting():
        return "Triton's interpreter multiplies bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return f"the kernels need a GPU (or TRITON_INTERPRET=1), and the tensors are on {device}"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return f"the kernels need an Ampere or later GPU, got {torch.cuda.get_device_name(device)}"
    return None


def _hopper_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    import triton

    if not is_hopper(device):
        return f"it needs an H100, H200 or another sm_90 GPU, and the tensors are on {device}"
    if dtype == torch.float32:
        return "it takes bfloat16 or float16, got float32"
    if triton_release() not in KNOWN_TRITONS:
        return f"the Hopper kernels are written for Triton {', '.join(KNOWN_TRITONS)}, got {triton.__version__}"
    return None


def triton_release() -> str:
    import triton

    return ".".join(triton.__version__.split(".")[:2])


@torch.compiler.assume_constant_result
def is_hopper(device: torch.device) -> bool:
    on_nvidia = device.type == "cuda" and torch.version.hip is None and not _interpreting()
    return on_nvidia and torch.cuda.get_device_capability(device) == (9, 0)


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
