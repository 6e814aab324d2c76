"""Tensors in host memory that a GPU reads and writes without the host's help."""

import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from moe_layer.parallel.placement import local_tensor, repoint_


@torch.no_grad()
def host_zeros_like(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Sharded like `parameter`, and pinned if that is on a GPU.

    It has pages of its own, because torch's allocator of pinned memory would round its size up to a power of two.
    """
    zeros = torch.empty_like(parameter, dtype=dtype, device="cpu", memory_format=torch.contiguous_format)
    part = local_tensor(zeros)
    if part.numel() > 0:
        pages = mmap.mmap(-1, part.nbytes, access=mmap.ACCESS_COPY)
        repoint_(zeros, part := torch.frombuffer(pages, dtype=dtype).view(part.shape))
        if parameter.is_cuda:
            _pin(pages, part, parameter.device)
    return zeros


@torch.no_grad()
def move_to_host_(tensor: Tensor) -> None:
    """Frees its GPU memory. It stays a CUDA tensor, and kernels fetch what they read of it over the host's link."""
    pinned = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    pinned.view(tensor.dtype).view(tensor.shape).copy_(tensor)
    mapped = torch.as_tensor(_SeenFromTheGpu(pinned), device=tensor.device)
    repoint_(tensor, mapped.view(tensor.dtype).view(tensor.shape))


class _SeenFromTheGpu:
    """Pinned bytes have the same address there. A tensor made from this object keeps it alive."""

    def __init__(self, pinned: Tensor) -> None:
        self._pinned, data = pinned, (pinned.data_ptr(), False)
        self.__cuda_array_interface__ = {"shape": (len(pinned),), "typestr": "|u1", "data": data, "version": 2}


def _pin(pages: mmap.mmap, zeros: Tensor, device: torch.device) -> None:
    # Pinning would fault the pages in one by one. Large pages and torch's threads do that sooner.
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    zeros.zero_()
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device):
        if int(status := runtime.cudaHostRegister(zeros.data_ptr(), zeros.nbytes, 0)) != 0:
            raise MemoryError(f"cannot pin host memory for the optimizer's state ({status})")
    weakref.finalize(pages, runtime.cudaHostUnregister, zeros.data_ptr()).atexit = False
