"""The activations and their derivatives, on fp32 tiles. Plain Triton and Gluon kernels both call these."""

import triton
import triton.language as tl

from moe_layer.core import types

_CLAMPED_SLOPE = tl.constexpr(types.CLAMPED_SWIGLU_SLOPE)


@triton.jit
def activate(gate, up, PLAN: tl.constexpr):
    """Returns the activation and its derivatives by `gate` and by `up`. The compiler drops what is not used.

    Clamps are written with `where`, which lets a NaN through as torch does.
    """
    if PLAN.activation == "relu2":
        rectified = tl.where(gate < 0, 0.0, gate)
        value, by_gate, by_up = rectified * rectified, 2 * rectified, rectified
    elif PLAN.activation == "clamped_swiglu":
        gate_clamped = gate > PLAN.limit
        gate = tl.where(gate_clamped, PLAN.limit, gate)
        opened, slope = _times_sigmoid(gate, gate * _CLAMPED_SLOPE, _CLAMPED_SLOPE, PLAN)
        value, by_gate, by_up = _times_clamped_up(opened, slope, gate_clamped, up, 1, PLAN)
    elif PLAN.activation == "preclamped_swiglu":
        gate_clamped = gate > PLAN.limit
        gate = tl.where(gate_clamped, PLAN.limit, gate)
        opened, slope = _times_sigmoid(gate, gate, 1.0, PLAN)
        value, by_gate, by_up = _times_clamped_up(opened, slope, gate_clamped, up, 0, PLAN)
    elif PLAN.activation == "postclamped_swiglu":
        opened, slope = _times_sigmoid(gate, gate, 1.0, PLAN)
        gate_clamped = opened > PLAN.limit
        opened = tl.where(gate_clamped, PLAN.limit, opened)
        value, by_gate, by_up = _times_clamped_up(opened, slope, gate_clamped, up, 0, PLAN)
    elif PLAN.gated:
        opened, slope = _gate_function(gate, PLAN)
        value, by_gate, by_up = opened * up, slope * up, opened
    else:
        value, by_gate = _gate_function(gate, PLAN)
        by_up = value
    return value, by_gate, by_up


@triton.jit
def _times_clamped_up(opened, slope, gate_clamped, up, SHIFT: tl.constexpr, PLAN: tl.constexpr):
    """opened · (clamp(up) + SHIFT) and its two derivatives, where `slope` is that of `opened` before its clamp."""
    up_clamped = tl.abs(up) > PLAN.limit
    up = tl.where(up_clamped, tl.where(up > 0, PLAN.limit, -PLAN.limit), up)
    if SHIFT:
        up += SHIFT
    return opened * up, tl.where(gate_clamped, 0.0, slope * up), tl.where(up_clamped, 0.0, opened)


@triton.jit
def _gate_function(x, PLAN: tl.constexpr):
    if PLAN.activation == "swiglu":
        value, slope = _times_sigmoid(x, x, 1.0, PLAN)
    elif PLAN.activation == "geglu_tanh" or PLAN.activation == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z); the constant is 2·√(2/π).
        inner = 1.5957691216057308 * x * (1 + 0.044715 * x * x)
        value, slope = _times_sigmoid(x, inner, 1.5957691216057308 * (1 + 3 * 0.044715 * x * x), PLAN)
    else:
        normal_cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * normal_cdf, normal_cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return value, slope


@triton.jit
def _times_sigmoid(x, inner, inner_slope, PLAN: tl.constexpr):
    """x · sigmoid(inner(x)) and its derivative."""
    if PLAN.approximate_sigmoid:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * inner], tl.float32, True, 1)
        sigmoid = 0.5 + 0.5 * tanh
    else:
        sigmoid = 1 / (1 + tl.exp(-inner))
    value = x * sigmoid
    return value, sigmoid + value * (1 - sigmoid) * inner_slope
