"""The pieces of TorchDynamo's private API that this package needs."""

import logging
from collections.abc import Callable
from typing import Any

import torch


def tracing_errors() -> tuple[type[Exception], ...]:
    """What `torch.compile` raises when it cannot compile a function whole. Nothing of the function has run by then."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException  # slow to import

    return TorchDynamoException, FailOnRecompileLimitHit


def hush_selective_checkpoints() -> None:
    """Dynamo's warning about in-place ops in one is for the author of the layer, not for whoever trains it."""
    logging.getLogger("torch._higher_order_ops.wrap").addFilter(lambda record: "context_fn" not in record.getMessage())


def call_with_temporary_assignments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function that sets attributes and puts their old values back before it returns.

    Inside a compiled activation checkpoint Dynamo refuses any assignment, since recomputation would not repeat it.
    One that is undone within the checkpoint leaves nothing to repeat.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args, **kwargs)
    return function(*args, **kwargs)
