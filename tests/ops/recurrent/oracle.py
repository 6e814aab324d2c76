"""Token-by-token loops in float64, on one document at a time. They share no code with the package."""

import torch


def gated_delta_rule(q, k, v, log_decay, beta):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q / q.shape[-1] ** 0.5, k))
    state, outputs = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    for qt, kt, vt, gt, bt in zip(q, k, v, log_decay, beta, strict=True):
        state = state * gt.exp().view(len(vt), -1, 1)
        error = vt[:, None] - kt[:, None] @ state
        state = state + kt[:, :, None] @ (bt[:, None, None] * error)
        outputs.append((qt[:, None] @ state)[:, 0])
    return torch.stack(outputs)


def state_space_scan(x, dt, B, C, *, A):
    B, C = (each.repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (B, C))
    state, outputs = x.new_zeros(x.shape[1], B.shape[2], x.shape[2]), []
    for xt, step, Bt, Ct in zip(x, dt, B, C, strict=True):
        state = state * (step * A).exp()[:, None, None] + Bt[:, :, None] @ (step[:, None] * xt)[:, None]
        outputs.append((Ct[:, None] @ state)[:, 0])
    return torch.stack(outputs)


def causal_convolution(x, *, weight, bias=None, silu=False):
    window, outputs = [torch.zeros_like(x[0])] * weight.shape[1], []
    for token in x:
        window = [*window[1:], token]
        y = (torch.stack(window, 1) * weight).sum(1) + (0 if bias is None else bias)
        outputs.append(y / (1 + (-y).exp()) if silu else y)
    return torch.stack(outputs)
