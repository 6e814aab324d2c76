"""Inputs for each kind of recurrent op, and its errors against the oracle, document by document."""

import functools
from typing import NamedTuple

import torch

from moe_layer.ops.recurrent.convolution import causal_convolution
from moe_layer.ops.recurrent.recurrence import gated_delta_rule, state_space_scan
from tests.ops.recurrent import oracle
from tests.oracle import relative_error


class Case(NamedTuple):
    op: object
    oracle: object
    per_token: dict
    shared: dict


def _slices(shape, widths, dtype, device):
    """As a layer has them: parts of one projection."""
    joined = torch.randn(*shape, sum(heads * width for heads, width in widths), device=device).to(dtype)
    parts = joined.split([heads * width for heads, width in widths], 2)
    return [part.unflatten(2, width) for part, width in zip(parts, widths, strict=True)]


def _rates(heads, device):
    """From heads that remember thousands of tokens to heads that forget within one."""
    return -torch.logspace(-3, 0.7, heads, device=device)


def delta_rule(shape, dtype, device, key_heads=1, heads=2, K=32, V=16, per_channel=False):
    q, k, v = _slices(shape, [(key_heads, K), (key_heads, K), (heads, V)], dtype, device)
    k += torch.randn(K, device=device)  # keys that overlap, as trained ones do, make the solve matter
    steps = torch.rand(*shape, heads, K if per_channel else 1, device=device) * 2
    log_decay = (steps * _rates(heads, device)[:, None]).squeeze(3).to(torch.promote_types(dtype, torch.float32))
    beta = torch.rand(*shape, heads, device=device).to(dtype)
    inputs = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta}
    return Case(gated_delta_rule, oracle.gated_delta_rule, inputs, {})


def mamba(shape, dtype, device, groups=1, heads=2, K=32, V=16):
    x, B, C = _slices(shape, [(heads, V), (groups, K), (groups, K)], dtype, device)
    wide = torch.promote_types(dtype, torch.float32)
    inputs = {"x": x, "dt": torch.rand(*shape, heads, device=device, dtype=wide) * 2, "B": B, "C": C}
    return Case(state_space_scan, oracle.state_space_scan, inputs, {"A": _rates(heads, device).to(wide)})


def convolution(shape, dtype, device, channels=24, taps=4, bias=True, silu=True):
    x = _slices(shape, [(1, channels), (1, 16)], dtype, device)[0][:, :, 0]
    shared = {"weight": torch.randn(channels, taps, device=device).to(dtype) / 2}
    shared |= {"bias": torch.randn(channels, device=device).to(dtype)} if bias else {}
    ours = functools.partial(causal_convolution, silu=silu, **({} if bias else {"bias": None}))
    return Case(ours, functools.partial(oracle.causal_convolution, silu=silu), {"x": x}, shared)


def positions_of(lengths, rows, device):
    return torch.cat([torch.arange(length, device=device) for length in lengths]).view(rows, -1)


def results(case, positions, dout=None, **options):
    """The output and every gradient, by name, and the output's gradient."""
    leaves = {name: each.detach().requires_grad_() for name, each in (case.per_token | case.shared).items()}
    out = case.op(**leaves, position_ids=positions, **options)
    dout = torch.randn_like(out) if dout is None else dout
    gradients = torch.autograd.grad(out, list(leaves.values()), dout)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}, dout


def expected(case, lengths, dout):
    """For each document alone, on the CPU. The gradients of shared inputs are summed."""

    def leaf(tensor):
        return tensor.detach().cpu().double().requires_grad_()

    shared, documents = {name: leaf(each) for name, each in case.shared.items()}, []
    pieces = {name: each.flatten(0, 1).split(lengths) for name, each in case.per_token.items()}
    for index, dpiece in enumerate(dout.flatten(0, 1).split(lengths)):
        leaves = {name: leaf(each[index]) for name, each in pieces.items()}
        out = case.oracle(**leaves, **shared)
        out.backward(dpiece.cpu().double())
        documents.append({"out": out.detach()} | {name: each.grad for name, each in leaves.items()})
    return documents, {name: each.grad for name, each in shared.items()}


def worst_errors(got, wanted, lengths):
    documents, shared = wanted
    errors = {name: relative_error(got[name], want) for name, want in shared.items()}
    for name in documents[0]:
        pieces = zip(got[name].flatten(0, 1).split(lengths), documents, strict=True)
        errors[name] = max(relative_error(piece, want[name]) for piece, want in pieces)
    return errors


# As published models have them, with fewer heads.
TRUE_SIZES = {
    "qwen3.5": functools.partial(delta_rule, key_heads=2, heads=4, K=128, V=128),
    "kda": functools.partial(delta_rule, key_heads=2, heads=2, K=128, V=128, per_channel=True),
    "nemotron": functools.partial(mamba, groups=1, heads=8, K=128, V=64),
    "qwen3.5-convolution": functools.partial(convolution, channels=1024, bias=False),
    "nemotron-convolution": functools.partial(convolution, channels=1536),
    "lfm2-convolution": functools.partial(convolution, channels=512, taps=3, bias=False, silu=False),
}
SMALL = {
    "delta": delta_rule,
    "delta-ragged": functools.partial(delta_rule, key_heads=2, heads=6, K=72, V=80),
    "kda": functools.partial(delta_rule, K=48, per_channel=True),
    "mamba": mamba,
    "mamba-one-group": functools.partial(mamba, heads=3, K=16, V=8),
    "convolution": convolution,
    "convolution-plain": functools.partial(convolution, taps=3, bias=False, silu=False),
}
