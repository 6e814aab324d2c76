"""The tensors of a model that must not be rounded to 16 bits: selection biases, and what transformers keeps in fp32."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from moe_layer.nn.experts import routed_experts

_SELECTION_BIAS = r"(e_score_correction|expert|selection|balancing)_bias(es)?$"
_UNLISTED = r"gate\.wg\.weight$"  # transformers builds Hunyuan's router in fp32, and names it in no list


def unrounded_keys(model: nn.Module, dtype: torch.dtype = torch.bfloat16) -> set[str]:
    """The state-dict keys of the selection biases, and of what transformers keeps in fp32 in a model of `dtype`."""
    lists = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if dtype == torch.float16 else [])]
    listed = {pattern for module in model.modules() for name in lists for pattern in vars(module).get(name) or ()}
    # transformers' loader reads its lists in the same way.
    pattern = re.compile("|".join([_SELECTION_BIAS, _UNLISTED, *(each.replace("*", ".*") for each in listed)]))
    return {key for key in _candidates(model) if pattern.search(key.replace(".base_layer.", "."))}


def unrounded_tensors(model: nn.Module, dtype: torch.dtype, *, trained: bool) -> dict[str, Tensor]:
    """Those of `unrounded_keys` that are in fp32, and that train or do not. An engine must not cast them to `dtype`."""
    keys = unrounded_keys(model, dtype) if dtype.itemsize == 2 else ()
    return {
        key: tensor
        for key, tensor in _candidates(model).items()
        if key in keys and tensor.dtype == torch.float32 and tensor.requires_grad == trained
    }


def trained_in_fp32(model: nn.Module, compute_dtype: torch.dtype | None) -> list[nn.Parameter]:
    """The dense parameters that train and compute in fp32 while the rest of the model computes in another dtype."""
    tensors = _candidates(model) if compute_dtype is None else unrounded_tensors(model, compute_dtype, trained=True)
    stacked = {parameter for _, experts in routed_experts(model) for parameter in experts.parameters()}
    trained = [p for p in tensors.values() if isinstance(p, nn.Parameter) and p.requires_grad and p not in stacked]
    in_fp32 = [parameter for parameter in trained if parameter.dtype == torch.float32]
    return [] if compute_dtype is None and len(in_fp32) == len(trained) else in_fp32


@contextmanager
def keeping_unrounded(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Surrounds code that casts the whole model to `dtype`, and afterwards restores the frozen `unrounded_tensors`."""
    exact = {key: tensor.data for key, tensor in unrounded_tensors(model, dtype, trained=False).items()}
    yield
    tensors = _candidates(model)
    for key, values in exact.items():
        tensors[key].data = values.to(tensors[key].device)


def _candidates(model: nn.Module) -> dict[str, Tensor]:
    """The floating-point parameters and buffers, under each of their names, but for experts' matrices and adapters."""
    stacks = {name for name, _ in routed_experts(model)}
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {
        key: tensor
        for key, tensor in tensors
        if tensor.is_floating_point() and key.rpartition(".")[0] not in stacks and not re.search(r"\.lora[._]", key)
    }
