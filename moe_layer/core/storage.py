"""The pieces of torch's private API for memory: tensors that hold none, and the allocator's settings."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layer.core.private_api import private_api_of


@private_api_of("torch")
def unowned_view(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator gets back once `tensor` is gone. That is safe only in a graph's pool."""
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.detach().new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())


@private_api_of("torch")
def tensor_without_storage(subclass: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass whose `__torch_dispatch__` supplies its values."""
    return Tensor._make_wrapper_subclass(subclass, shape, dtype=dtype, device=device)


@private_api_of("torch")
def let_segments_grow() -> None:
    """From now on the CUDA allocator's segments grow in place, so that a GPU can be filled without fragments.

    Settings of the user's own are kept, and so is the allocator beside vLLM, whose pool cannot work with these.
    """
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys() and "vllm" not in sys.modules:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
