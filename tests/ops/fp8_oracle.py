"""FP8's arithmetic as docs/fp8.md states it, in float64, with the gradients written out. It uses no FP8 dtype."""

import torch

from tests.oracle import activation_of


def _two_to_the(exponent):
    return ((exponent.long() + 1023) << 52).view(torch.float64)  # a GPU's pow is not exact


def rounded(values, height=1, width=128):
    """From fp32 to e4m3 (3 bits after the point, exponents from -6), times a power of two for each block."""
    values = values.float().double()
    largest = values.abs()
    for columns in largest.split(width, 1):
        for block in [columns] if height == 1 else columns.split(height):
            block[:] = block.amax(1, keepdim=True) if height == 1 else block.max()
    fraction, exponent = largest.frexp()
    scale_exponent = exponent - 9 + (fraction > 448 / 512)
    spacing = _two_to_the(torch.maximum(values.frexp().exponent - 1, scale_exponent - 6) - 3)
    return (values / spacing).round() * spacing


@torch.no_grad()
def results(
    dy,
    x,
    gate_up_proj,
    down_proj,
    expert_ids,
    weights,
    *,
    pre_mul=False,
    activation="swiglu",
    activation_limit=7.0,
    gate_up_bias=None,
    down_bias=None,
    transposed=False,
    interleaved=False,
):
    """The output and the gradients, named as `cases.output_and_gradients` names them."""

    def activate(h):
        return activation_of(h, activation, activation_limit, interleaved)

    def stored(values):
        return values.to(dtype).double()

    dtype = x.dtype  # in which the pre-activation and its gradient are stored
    dy, x, weights = dy.double(), rounded(x.double()), weights.double()
    y, dx, ds = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(weights)
    dw1, dw2, db1, db2 = [], [], [], []
    for e, (w1, w2) in enumerate(zip(gate_up_proj.double(), down_proj.double(), strict=True)):
        w1, w2 = (rounded(w.T if transposed else w, 128) for w in (w1, w2))
        b1, b2 = (0 if bias is None else bias[e].double() for bias in (gate_up_bias, down_bias))
        token, slot = torch.where(expert_ids == e)
        s, u = weights[token, slot, None], x[token] @ w1.T
        before, after = (s, 1) if pre_mul else (1, s)
        y.index_add_(0, token, after * (rounded(activate(before * u + b1)) @ w2.T + b2))

        u = stored(u)
        a, pull_back = torch.func.vjp(activate, before * u + b1)
        da = rounded(dy[token]) @ w2
        (dh,) = pull_back(after * da)
        ds[token, slot] = (dh * u).sum(1) if pre_mul else (da * a).sum(1) + (dy[token] * b2).sum(1)
        du = stored(before * (dh if gate_up_bias is None else stored(dh)))
        dx.index_add_(0, token, rounded(du) @ w1)
        dw1.append(du.T @ x[token])
        dw2.append(dy[token].T @ (after * a))
        db1.append(dh.sum(0))
        db2.append((after * dy[token]).sum(0))
    dw1, dw2 = (torch.stack(dw).mT if transposed else torch.stack(dw) for dw in (dw1, dw2))
    biases = {"gate_up_bias": torch.stack(db1), "down_bias": torch.stack(db2)}
    return {"y": y, "x": dx, "gate_up_proj": dw1, "down_proj": dw2, "weights": ds} | biases
