"""The pieces of torch's private API that make tensors which hold no memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def unowned_view(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator gets back once `tensor` is gone. That is safe only in a graph's pool."""
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.detach().new_empty(0).set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())


def tensor_without_storage(subclass: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass whose `__torch_dispatch__` supplies its values."""
    return Tensor._make_wrapper_subclass(subclass, shape, dtype=dtype, device=device)
