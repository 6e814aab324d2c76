"""What each parameter of a model is for, as far as an optimizer cares. It is read off modules and their usual names."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from moe_layer.core.types import Activation
from moe_layer.nn.adopted import AdoptedExperts
from moe_layer.nn.experts import Experts, SharedExpert
from moe_layer.nn.lora import ExpertLora
from moe_layer.nn.router import Router

ROLES = ("routers", "embeddings", "head", "norms", "biases", "rates", "gates", "matrices", "others")
DECAYING = ("head", "gates", "matrices", "others")

_ROUTERS = ("gate", "router")  # beside the experts of a family that keeps its own router
_HEADS = ("lm_head", "head", "score", "classifier")
_POSITION_TABLES = re.compile(r"pos(ition(al)?)?_emb|rel_pos")
_RATES = ("A_log", "dt_bias")  # of recurrent layers
# The output gates of attention and of shared experts, and what sets a recurrent layer's decay and strength.
_GATES = re.compile(r"(output|shared_expert)_gate|(b|dt|[fg]|[fg]_[ab])_proj|in_proj_(a|b|ba|z)")
_BY_HEAD = re.compile(r"(q|k|v|kv|qkv|q_b|kv_b)_proj|in_proj_qkv|qkv|c_attn|w[qkv]")
_GATE_AND_UP = ("gate_up_proj", "input_linear")


class Blocks(NamedTuple):
    """How the last two axes of a parameter hold matrices that have jobs of their own, such as the heads."""

    number: int = 1
    axis: int = -2  # along which they lie
    interleaved: bool = False


class Role(NamedTuple):
    name: str  # one of ROLES
    blocks: Blocks = Blocks()


def roles_of(model: nn.Module) -> dict[Tensor, Role]:
    routers = {parameter for router in _routers(model) for parameter in router.parameters()}
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    heads = {parameter for head in _heads(model) for parameter in head.parameters()}
    roles: dict[Tensor, Role] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in routers:
                role = Role("routers")
            elif parameter in tables or _POSITION_TABLES.search(name):
                role = Role("embeddings")
            elif name in _RATES:
                role = Role("rates")
            elif name.endswith("bias"):
                role = Role("biases")
            elif "norm" in type(module).__name__.lower() or path.endswith("norm") or parameter.ndim <= 1:
                role = Role("norms")
            elif parameter in heads:
                role = Role("head")
            else:
                role = _role_of_matrix(model, path, module, name)
            roles.setdefault(parameter, role)
    return roles


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    for path, module in model.named_modules():
        if isinstance(module, Router):
            yield module
        elif isinstance(module, AdoptedExperts):
            block = model.get_submodule(path.replace(".base_layer", "").rpartition(".")[0])
            yield from (child for name, child in block.named_children() if name in _ROUTERS)


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """What transformers calls the output embeddings, what is named like a head, and a last layer that gives logits."""
    if hasattr(model, "get_output_embeddings") and (head := model.get_output_embeddings()) is not None:  # type: ignore[operator]
        yield head
    linear = {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    yield from (module for path, module in linear.items() if path.rpartition(".")[2] in _HEADS)
    table = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
    if table is not None:
        yield from (last for last in list(linear.values())[-1:] if last.out_features == table.num_embeddings)


def _role_of_matrix(model: nn.Module, path: str, module: nn.Module, name: str) -> Role:
    if isinstance(module, Experts) and name == module.matrix_names[0]:
        config = module.config
        halves = Blocks(2, -1 if config.transposed else -2, config.interleaved)
        return Role("matrices", halves if Activation(config.activation).gated else Blocks())
    if isinstance(module, ExpertLora) or (isinstance(module, Experts) and name in module.matrix_names):
        return Role("matrices")
    is_transposed = type(module).__name__ == "Conv1D"  # GPT-2's linear layer
    if not (isinstance(module, nn.Linear) or is_transposed):
        return Role("others")

    above, _, layer = path.removesuffix(".base_layer").rpartition(".")
    parent, shape = model.get_submodule(above), module.get_parameter(name).shape
    axis, (outputs, inputs) = (-1, shape[::-1]) if is_transposed else (-2, shape)
    if _GATES.fullmatch(layer) or outputs == 1:
        return Role("gates")
    if layer in _GATE_AND_UP and outputs % 2 == 0 and (not isinstance(parent, SharedExpert) or parent.activation.gated):
        return Role("matrices", Blocks(2, axis))
    if _BY_HEAD.fullmatch(layer):
        return Role("matrices", Blocks(_head_count(parent, layer, outputs, inputs), axis))
    return Role("matrices")


def _head_count(attention: Any, layer: str, outputs: int, inputs: int) -> int:
    """How many heads a projection's outputs make up, or 1 if its module does not say."""

    def first_size(*names: str) -> int | None:
        return next((size for name in names if isinstance(size := getattr(attention, name, None), int)), None)

    heads = first_size("num_heads", "n_heads", "n_head")
    if layer == "kv_b_proj":  # each head's keys and values lie together
        width = heads and outputs // heads
    else:
        width = first_size("qk_head_dim", "head_dim", "head_size", "head_k_dim") or (heads and inputs // heads)
    return outputs // width if width and outputs % width == 0 else 1
