"""Attention in float64, one document at a time."""

import torch


def positions_of(rows, device="cpu"):
    """`rows` lists the lengths of each row's documents. A negative length stands for so many tokens of padding."""
    return torch.stack([torch.cat([torch.arange(abs(length)) for length in row]) for row in rows]).to(device)


def padding_of(rows, device="cpu"):
    return torch.stack([torch.cat([torch.full([abs(length)], length < 0) for length in row]) for row in rows]).to(
        device
    )


def visible(length, window=None, chunk=None):
    query, key = torch.arange(abs(length))[:, None], torch.arange(abs(length))
    mask = (key <= query) & (length > 0)
    if window:
        mask &= query - key < window
    if chunk:
        mask &= query // chunk == key // chunk
    return mask


def attention(query, key, value, rows, *, scale, sinks=None, softcap=None, window=None, chunk=None):
    sinks = None if sinks is None else sinks.double()  # once, so that its gradient is summed in float64

    def alone(q, k, v):
        shared = torch.arange(len(q)) // (len(q) // len(k))
        scores = torch.einsum("hqd,hkd->hqk", q, k[shared]) * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        scores = scores.where(visible(q.shape[1], window, chunk).to(q.device), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, q.shape[1], 1)], -1)
        return scores.softmax(-1)[..., : q.shape[1]] @ v[shared]

    def documents(number, lengths):
        return zip(*(x[number].double().split([*map(abs, lengths)], 1) for x in (query, key, value)), strict=True)

    out = torch.stack([torch.cat([alone(*each) for each in documents(*row)], 1) for row in enumerate(rows)])
    return out * ~padding_of(rows, out.device)[:, None, :, None]


def starts_of(rows, device="cpu", **window):
    """The first key in each row of the whole mask, or the next token where a query sees none."""

    def of_row(lengths):
        seen = torch.cat([visible(length, **window).sum(1) for length in lengths])
        return torch.arange(len(seen)) + 1 - seen

    return torch.stack([of_row(row) for row in rows]).to(device, torch.int32)
