"""Packed rows give the loss and the gradients of their documents taken one by one through the stock model."""

import copy
import functools
import inspect
from itertools import pairwise
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

from moe_layer import hf
from moe_layer.hf.fast.head import attach_loss, compile_dense_parts
from moe_layer.ops.attention import softmax
from moe_layer.train.data import MicroBatch
from tests.hf import tiny

PACKED, UNPACKED = [5, 1, 10, 13, 3], [16, 16]  # the last of PACKED is padding
OPTIONS = {
    "mixtral": {"sliding_window": 4},
    "gpt_oss": {"sliding_window": 4},
    "granitemoe": {"logits_scaling": 3.0},
}


def batch_of(lengths, rows=2):
    input_ids = torch.randint(1, 50, (sum(lengths),))
    labels = torch.where(torch.rand(len(input_ids)) < 0.2, -100, input_ids.roll(-1))
    mask = torch.ones_like(input_ids, dtype=torch.bool)
    if padded := len(lengths) > rows:
        mask[-lengths[-1] :], labels[-lengths[-1] :] = False, -100
    positions = torch.cat([torch.arange(length) for length in lengths])
    borders = torch.tensor([0, *lengths]).cumsum(0).int()
    input_ids, labels, positions, mask = (each.view(rows, -1) for each in (input_ids, labels, positions, mask))
    counts = int(mask.sum()), int((labels >= 0).sum())
    return MicroBatch(input_ids, labels, positions, mask if padded else None, borders, max(lengths), *counts)


def one_by_one(model, batch):
    ids, labels = batch.input_ids.flatten(), batch.labels.flatten()
    return sum(
        F.cross_entropy(model(ids[None, start:end]).logits[0].float(), labels[start:end], reduction="sum")
        for start, end in pairwise(batch.cu_seqlens.tolist())
    )


def ours(stock, *, fused=True):
    model = hf.swap(copy.deepcopy(stock), skip_padding=True)
    attach_loss(model, fused=fused)
    return model


def errors(model, stock, batch):
    """Relative, of the loss and of all gradients together."""
    results = []
    for each, loss in ((model, model(batch)), (stock, one_by_one(stock, batch))):
        grads = torch.autograd.grad(loss, list(each.parameters()))
        results.append((loss.detach(), torch.cat([grad.flatten().float() for grad in grads])))
    return [float((got - want).norm() / want.norm()) for got, want in zip(*results, strict=True)]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family(family):
    stock = tiny.build(family, **OPTIONS.get(family, {}))
    # Linear attention has no borders, which the job warns of.
    hybrid = "linear_attention" in (getattr(stock.config, "layer_types", None) or ())
    for lengths in [UNPACKED] if hybrid else [UNPACKED, PACKED]:
        assert max(errors(ours(stock), stock, batch_of(lengths))) < 1e-5


def test_a_head_that_the_fused_loss_cannot_take_needs_the_logits():
    stock = tiny.build("qwen3_moe")
    stock.lm_head.bias = torch.nn.Parameter(torch.randn(stock.lm_head.out_features))
    with pytest.raises(ValueError, match=r"train\.loss=logits"):
        ours(stock)
    assert max(errors(ours(stock, fused=False), stock, batch_of(PACKED))) < 1e-5


def test_compiled_dense_parts_match_and_share_their_graphs(monkeypatch):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch.nn.Module, "compile", functools.partialmethod(torch.nn.Module.compile, backend=keep))
    torch.compiler.reset()
    stock = tiny.build("qwen3_moe", num_hidden_layers=3)
    model = ours(stock)
    compile_dense_parts(model)
    assert max(errors(model, stock, batch_of(PACKED))) < 1e-5
    assert len(graphs) == 2  # one norm and one attention


def test_layers_with_and_without_a_window_share_a_graph_of_flex_attention(monkeypatch):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(softmax, "_has_flex_kernels", lambda _: True)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    torch.compiler.reset()
    stock = tiny.build("gpt_oss", num_hidden_layers=4, sliding_window=4)
    model = ours(stock)
    for layer in model.model.layers:
        # Where the `kernels` package is installed, its wrapper has a guard of its own.
        forward = MethodType(inspect.unwrap(type(layer.self_attn).forward), layer.self_attn)
        layer.self_attn.forward = torch.compile(forward, backend=keep, fullgraph=True, dynamic=False)
    for lengths in (PACKED, UNPACKED):
        assert max(errors(model, stock, batch_of(lengths))) < 1e-5
    assert len(graphs) == 1
