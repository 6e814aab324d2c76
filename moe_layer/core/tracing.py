"""The pieces of TorchDynamo's private API that this package needs."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from moe_layer.core.private_api import private_api_of

_MOST_GRAPHS = 64  # for all kinds of layer, each in training and in evaluation, and at each level of recomputation


@private_api_of("torch")
def tracing_errors() -> tuple[type[Exception], ...]:
    """What `torch.compile` raises when it cannot compile a function whole. Nothing of the function has run by then."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException  # slow to import

    return TorchDynamoException, FailOnRecompileLimitHit


@private_api_of("torch")
def compiler_settings() -> AbstractContextManager[None]:
    """For layers that are compiled one by one. DDP needs no graph split, and a hook added later must be noticed."""
    import torch._dynamo

    return torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, optimize_ddp=False, skip_nnmodule_hook_guards=False)


@private_api_of("torch")
def mark_dynamic(tensor: torch.Tensor, axis: int) -> None:
    """Asks for code that serves any size of this axis, where the traced function allows that."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def compile_with_inductor(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """What `torch.compile` does by default with a graph that Dynamo has traced."""
    return torch._dynamo.lookup_backend("inductor")(graph, example_inputs)


@private_api_of("torch")
def valid_sizes(example_inputs: list[Any]) -> Callable[[int], bool]:
    """For a graph that has just been compiled: whether its guards would pass if all its dynamic sizes had a value."""
    sizes = [each for each in example_inputs if isinstance(each, torch.SymInt)]
    if not sizes:
        return lambda size: False
    shape_env = sizes[0].node.shape_env
    code = shape_env.produce_guards_expression(sizes, guards=shape_env.get_pruned_guards(sizes))
    return lambda size: code is None or bool(shape_env.evaluate_guards_expression(code, [size] * len(sizes)))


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
