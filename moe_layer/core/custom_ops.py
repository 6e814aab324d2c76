"""Registers our ops, and notes what each is, for whoever decides which results to keep for backward."""

from typing import Any, Literal

import torch

Role = Literal["routing", "experts", "attention", "gemm"]

_ROLES: dict[str, Role] = {}


def kernel_op(name: str, schema: str | None = None) -> Any:
    """Registers a function that launches kernels. They read through strides, so a compiler must not change those."""
    tags = (torch.Tag.needs_exact_strides,)
    return torch.library.custom_op(f"moe_layer::{name}", mutates_args=(), schema=schema, tags=tags)


def declare_role(role: Role, *op_names: str) -> None:
    _ROLES.update(dict.fromkeys(op_names, role))


def role_of(op: Any) -> Role | None:
    return _ROLES.get(op.name().partition(".")[0])


declare_role("gemm", "aten::mm", "aten::addmm", "aten::bmm")
declare_role(
    "attention",
    "flex_attention",
    *(f"aten::_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")),
)
