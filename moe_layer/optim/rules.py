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
from moe_layer.optim.members import Member, local

PRECISIONS = ("fp32", "lean")

Group = dict[str, Any]
LocalState = dict[str, Tensor]  # this rank's part of a parameter's state, on the parameter's device
Update = Callable[[Sequence[tuple[Member, LocalState]], Group, Tensor], None]  # with a factor for the gradients


class Rule(NamedTuple):
    moments: dict[str, dict[str, torch.dtype]]  # for each precision, the names and dtypes of what it keeps
    update: Update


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
    if group["precision"] == "lean":
        within = all(beta <= largest for beta, largest in zip(betas, LARGEST_BETAS, strict=True))
        require(within, "betas", f'at most {LARGEST_BETAS} for precision="lean"', betas)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _adamw(members: Sequence[tuple[Member, LocalState]], group: Group, grad_scale: Tensor) -> None:
    precision = group["precision"]
    shards = [
        Shard(
            local(member.parameter),
            member.local_grad(),
            tuple(state[name] for name in RULES["adamw"].moments[precision]),
            state["step"],
            state.get("remainder"),
            member.run_starts() if precision == "lean" else None,
        )
        for member, state in members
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
    ),
}
