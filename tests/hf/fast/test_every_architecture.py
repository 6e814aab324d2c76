"""`hf.optimize` on every architecture: stock's loss and gradients, from layers that are traced whole."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F

from moe_layer import hf
from moe_layer.hf.fast.optimizing import fast_decoder_of
from moe_layer.hf.fast.recurrent import obstacle_to_packing
from tests.hf import tiny as small
from tests.hf.architectures import installed, tiny
from tests.hf.fast.test_optimize import DOCUMENTS, loss_and_gradients, packed, padded
from tests.hf.test_architectures import UNSUPPORTED
from tests.step import stand_ins

NO_NEXT_TOKEN = ("diffusion_gemma", "openai_privacy_filter")
NOT_COMPILED = {}
RECURRENT = ("qwen3_5_moe", "nemotron_h", "kimi_linear", "lfm2_moe")


def architectures(names, *quick):
    usable = (name for name in names if name in installed() and name not in (*UNSUPPORTED, *NO_NEXT_TOKEN))
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in usable]


def stock_model(architecture):
    """In training, where some draw random numbers that depend on the batch's shape."""
    model = tiny(architecture).train(architecture != "phimoe")
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def one_by_one(model, inputs):
    pieces = zip(*(inputs[name].flatten().split(DOCUMENTS) for name in ("input_ids", "labels")), strict=True)
    logits = [(model(ids[None], use_cache=False).logits[0, :-1], labels[1:]) for ids, labels in pieces]
    return F.cross_entropy(*map(torch.cat, zip(*logits, strict=True)))


def step(model, loss):
    """Towers that text does not reach have no gradients."""
    grads = torch.autograd.grad(loss, list(filter(lambda each: each.requires_grad, model.parameters())), materialize_grads=True)
    return {"loss": loss.detach(), "gradients": torch.cat([grad.flatten() for grad in grads])}


def assert_like_stock(ours, stock):
    for side in ("right", "left"):
        inputs = padded(side) | {"use_cache": False}
        small.assert_match(*(step(model, model(**inputs).loss) for model in (ours, stock)), 1e-4)
    if obstacle_to_packing(fast_decoder_of(ours).layers.model) is None:
        inputs = packed()
        small.assert_match(step(ours, ours(**inputs).loss), step(stock, one_by_one(stock, inputs)), 1e-4)


@pytest.mark.parametrize("architecture", architectures(installed(), *RECURRENT))
def test_padded_and_packed_batches_give_what_stock_gives(architecture, caplog):
    stock = stock_model(architecture)
    ours = hf.optimize(copy.deepcopy(stock))
    print("OBSTACLE", architecture, obstacle_to_packing(fast_decoder_of(ours).layers.model))
    assert_like_stock(ours, stock)
    print("SAID", architecture, [r.message for r in caplog.records if r.name.startswith("moe_layer")])


@pytest.mark.parametrize("architecture", architectures(RECURRENT))
def test_each_kind_of_layer_is_compiled_once_and_replayed(architecture, monkeypatch, caplog):
    graphs, events = stand_ins.without_inductor(monkeypatch.setattr), stand_ins.graphs_on_host(monkeypatch.setattr)
    stock = stock_model(architecture)
    ours, compiled = hf.optimize(copy.deepcopy(stock), "most", compile=True), []
    for lengths in [(100, 20), (128, 128), (60, 5)]:
        inputs, events[:] = padded(lengths=lengths) | {"use_cache": False}, []
        small.assert_match(*(step(model, model(**inputs).loss) for model in (ours, stock)), 1e-4)
        compiled.append(graphs())
    layers = fast_decoder_of(ours).layers
    kinds = {tuple(type(module).__name__ for module in layer.modules()) for layer in layers.blocks}
    assert layers.compiles_whole, caplog.text
    assert compiled == [len(kinds)] * 3
    assert events.count("replay") == 2 * len(layers.blocks)
