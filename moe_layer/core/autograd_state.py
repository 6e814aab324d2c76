"""What the autograd engine is doing right now. The only file that reads its private API."""

from collections.abc import Callable

import torch


def in_backward() -> bool:
    """True during backward, and so while activation checkpointing recomputes a forward."""
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """True inside an `autograd.Function.forward`, where reentrant checkpointing runs its first pass.

    Gradients are off there, as under `no_grad`; what differs is that forward-mode AD is off too.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the backward in progress ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
