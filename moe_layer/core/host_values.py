"""Numbers that travel from the device to the host while the device goes on working."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def read_later(tensor: Tensor) -> Callable[[], Any]:
    """A function that gives `tensor.tolist()`. It waits for the work that was queued until now, and for none after."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy = tensor.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> Any:
        arrived.synchronize()
        return copy.tolist()

    return read
