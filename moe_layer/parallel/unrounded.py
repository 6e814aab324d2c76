"""The tensors of a model that must not be rounded to 16 bits, because their last bits choose the experts."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from moe_layer.nn.experts import routed_experts

_SELECTION_BIAS = re.compile(r"(e_score_correction|expert|selection|balancing)_bias(es)?$")


def unrounded_keys(model: nn.Module, dtype: torch.dtype = torch.bfloat16) -> set[str]:
    """The state-dict keys of the selection biases, and of what transformers keeps in fp32 in a model of `dtype`."""
    lists = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if dtype == torch.float16 else [])]
    patterns = {pattern for module in model.modules() for name in lists for pattern in vars(module).get(name) or ()}
    listed = [re.compile(pattern.replace("*", ".*")) for pattern in patterns]  # as transformers' loader reads them
    stacks = tuple(f"{name}." for name, _ in routed_experts(model))
    return {
        key
        for key, tensor in _tensors(model).items()
        if tensor.is_floating_point() and not key.startswith(stacks) and not re.search(r"\.lora[._]", key)
        if any(pattern.search(key.replace(".base_layer.", ".")) for pattern in (_SELECTION_BIAS, *listed))
    }


def unrounded_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Those of `unrounded_keys` that are in fp32 and do not train, which an engine has to leave as they are.

    The head is not among them, since the fused loss multiplies it with 16-bit activations.
    """
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    keys, of_head = unrounded_keys(model), set(() if head is None else head.parameters())
    return {
        key: tensor
        for key, tensor in _tensors(model).items()
        if key in keys and tensor.dtype == torch.float32 and not tensor.requires_grad and tensor not in of_head
    }


@contextmanager
def keeping_unrounded(model: nn.Module) -> Iterator[None]:
    """Surrounds code that casts the whole model to 16 bits, and afterwards restores the `unrounded_tensors`."""
    exact = {key: tensor.data for key, tensor in unrounded_tensors(model).items()}
    yield
    tensors = _tensors(model)
    for key, values in exact.items():
        tensors[key].data = values.to(tensors[key].device)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())
