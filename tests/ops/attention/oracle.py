"""Attention in float64, one document at a time."""

import torch


def positions_of(rows, device="cpu"):
    """`rows` lists the lengths of each row's documents."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(device)


def visible(length, window=None, chunk=None):
    query, key = torch.arange(length)[:, None], torch.arange(length)
    mask = key <= query
    if window:
        mask &= query - key < window
    if chunk:
        mask &= query // chunk == key // chunk
    return mask


def attention(query, key, value, rows, *, scale, sinks=None, softcap=None, window=None, chunk=None):
    def alone(q, k, v):
        shared = torch.arange(len(q)) // (len(q) // len(k))
        scores = torch.einsum("hqd,hkd->hqk", q, k[shared]) * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        scores = scores.where(visible(q.shape[1], window, chunk).to(q.device), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, q.shape[1], 1)], -1)
        return scores.softmax(-1)[..., : q.shape[1]] @ v[shared]

    def documents(number, lengths):
        return zip(*(x[number].double().split(lengths, 1) for x in (query, key, value)), strict=True)

    return torch.stack([torch.cat([alone(*each) for each in documents(*row)], 1) for row in enumerate(rows)])
