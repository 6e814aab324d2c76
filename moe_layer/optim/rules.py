"""The rules by which a group of parameters is updated. Each declares the state that it keeps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_layer.core.checks import require, require_one_of
from moe_layer.core.moments import LARGEST_BETAS
from moe_layer.core.precision import accumulation_dtype
from moe_layer.core.remainders import REMAINDER_DTYPES
from moe_layer.ops.adamw import Shard, adamw_
from moe_layer.optim import muon_rule
from moe_layer.optim.members import Member, Part

PRECISIONS = ("fp32", "lean")

Group = dict[str, Any]


class Rule(NamedTuple):
    moments: dict[str, dict[str, torch.dtype]]  # for each precision, the names and dtypes of what it keeps
    update: Callable[[Sequence[Part], Group, Tensor], None]  # the tensor is a factor for the gradients
    can_split: Callable[[Member], bool]  # whether pieces along the first axis can be updated one by one
    is_elementwise: bool = False  # so that the size of those pieces changes no bit


def state_dtypes(rule: str, precision: str, dtype: torch.dtype = torch.float32) -> dict[str, torch.dtype]:
    """The state of a parameter of `dtype`: tensors of its shape, sharded like it. There is a scalar `step` too."""
    wide = accumulation_dtype(dtype)
    state = {name: wide if each == torch.float32 else each for name, each in RULES[rule].moments[precision].items()}
    if dtype in REMAINDER_DTYPES:
        state["remainder"] = REMAINDER_DTYPES[dtype]
    return state


def state_bytes(rule: str, precision: str, dtype: torch.dtype = torch.float32) -> int:
    """For each element of such a parameter."""
    return sum(each.itemsize for each in state_dtypes(rule, precision, dtype).values())


def check_group(group: Group) -> None:
    require_one_of("rule", group["rule"], RULES)
    require_one_of("precision", group["precision"], PRECISIONS)
    for name in ("lr", "weight_decay"):
        require(_is_number(group[name]) and group[name] >= 0, name, "a number of at least 0", group[name])
    require(_is_number(group["eps"]) and group["eps"] > 0, "eps", "a positive number", group["eps"])
    limit, betas = group["max_grad_norm"], group["betas"]
    require(limit is None or (_is_number(limit) and limit > 0), "max_grad_norm", "a positive number or None", limit)
    is_pair = isinstance(betas, Sequence) and len(betas) == 2
    require(is_pair and all(_is_number(b) and 0 <= b < 1 for b in betas), "betas", "two numbers in [0, 1)", betas)
    if group["rule"] == "muon":
        momentum = group.get("momentum")
        require(momentum is not None, "the optimizer", 'optim.Muon for a group with rule="muon"', "AdamW")
        require(_is_number(momentum) and 0 <= group["momentum"] < 1, "momentum", "a number in [0, 1)", momentum)
        require_one_of("orthogonalize_in", group["orthogonalize_in"], (None, *muon_rule.DTYPES))
    elif group["precision"] == "lean":
        within = all(beta <= largest for beta, largest in zip(betas, LARGEST_BETAS, strict=True))
        require(within, "betas", f'at most {LARGEST_BETAS} for precision="lean"', betas)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _adamw(parts: Sequence[Part], group: Group, grad_scale: Tensor) -> None:
    precision = group["precision"]
    shards = [
        Shard(
            part.weight,
            part.grad,
            tuple(part.state[name] for name in RULES["adamw"].moments[precision]),
            part.state["step"],
            part.state.get("remainder"),
            part.run_starts() if precision == "lean" else None,
        )
        for part in parts
    ]
    options = {name: group[name] for name in ("eps", "weight_decay")}
    adamw_(shards, grad_scale, lr=float(group["lr"]), betas=tuple(group["betas"]), **options)


RULES = {
    "adamw": Rule(
        {
            "fp32": {"exp_avg": torch.float32, "exp_avg_sq": torch.float32},
            "lean": {"moments": torch.int16},  # core/moments.py has the format
        },
        _adamw,
        can_split=lambda member: member.parameter.ndim > 0,
        is_elementwise=True,
    ),
    "muon": Rule(
        {"fp32": {"momentum": torch.float32}, "lean": {"momentum": torch.bfloat16}},
        muon_rule.update,
        can_split=muon_rule.has_whole_matrices,
    ),
}
