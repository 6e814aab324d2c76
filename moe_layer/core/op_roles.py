"""What ops are, for whoever decides which results to keep for backward. Our ops declare it where they are defined."""

from typing import Any, Literal

Role = Literal["routing", "experts", "attention", "gemm"]

_ROLES: dict[str, Role] = {}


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
