"""FP8's arithmetic as docs/fp8.md states it, in float64, with the gradients written out. It uses no FP8 dtype."""

import torch

from tests.oracle import activation_of


def _two_to_the(exponent):
    return ((exponent.long() + 1023) << 52).view(torch.float64)  # a GPU's pow is not exact


def rounded(values, height=1):
    """From fp32 to e4m3 (3 bits after the point, exponents from -6), times a power of two per height × 128 block."""
    blocks = values.float().double().reshape(len(values) // height, height, values.shape[1] // 128, 128)
    fraction, exponent = blocks.abs().amax((1, 3), keepdim=True).frexp()
    scale_exponent = exponent - 9 + (fraction > 448 / 512)
    spacing = _two_to_the(torch.maximum(blocks.frexp().exponent - 1, scale_exponent - 6) - 3)
    return ((blocks / spacing).round() * spacing).view(values.shape)


@torch.no_grad()
def results(dy, x, gate_up_proj, down_proj, expert_ids, weights, pre_mul=False, activation="swiglu", transposed=False):
    """The output and the gradients, named as `cases.output_and_gradients` names them."""
    dtype = x.dtype  # in which the pre-activation and its gradient are stored
    dy, x, weights = dy.double(), rounded(x.double()), weights.double()
    y, dx, ds, dw1, dw2 = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(weights), [], []
    for e, (w1, w2) in enumerate(zip(gate_up_proj.double(), down_proj.double(), strict=True)):
        w1, w2 = (rounded(w.T if transposed else w, 128) for w in (w1, w2))
        token, slot = torch.where(expert_ids == e)
        s, u = weights[token, slot, None], x[token] @ w1.T
        before, after = (s, 1) if pre_mul else (1, s)
        y.index_add_(0, token, after * rounded(activation_of(before * u, activation, None, False)) @ w2.T)

        u = u.to(dtype).double()
        a, pull_back = torch.func.vjp(lambda h: activation_of(h, activation, None, False), before * u)
        da = rounded(dy[token]) @ w2
        (dh,) = pull_back(after * da)
        ds[token, slot] = (dh * u if pre_mul else da * a).sum(1)
        du = (before * dh).to(dtype).double()
        dx.index_add_(0, token, rounded(du) @ w1)
        dw1.append(du.T @ x[token])
        dw2.append(dy[token].T @ (after * a))
    dw1, dw2 = (torch.stack(dw).mT if transposed else torch.stack(dw) for dw in (dw1, dw2))
    return {"y": y, "x": dx, "gate_up_proj": dw1, "down_proj": dw2, "weights": ds}
