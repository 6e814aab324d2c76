"""`hf.optimize` on every architecture: stock's loss and gradients, from layers that are traced whole."""

import copy
import functools
import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from moe_layer import hf
from moe_layer.hf.fast.optimizing import fast_decoder_of
from moe_layer.hf.fast.recurrent import obstacle_to_packing
from moe_layer.step.recompute import class_forward
from tests.cycles import shapes_left_in_cycles
from tests.hf import tiny as small
from tests.hf.architectures import installed, tiny
from tests.hf.fast.test_optimize import DOCUMENTS, packed, padded
from tests.hf.test_architectures import UNSUPPORTED
from tests.oracle import relative_error
from tests.step import stand_ins

NO_NEXT_TOKEN = ("diffusion_gemma", "openai_privacy_filter")
NOT_COMPILED = ("ergo", "jamba")  # the manual has the same list
CHANGE_TOP_K_IN_PLACE = ("gemma4", "hunyuan_v1_moe", "qwen4_exp")  # which a checkpoint allows only once it is compiled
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
    grads = torch.autograd.grad(
        loss, list(filter(lambda each: each.requires_grad, model.parameters())), materialize_grads=True
    )
    return {"loss": loss.detach(), "gradients": torch.cat([grad.flatten() for grad in grads])}


def assert_like_stock(ours, stock):
    for side in ("right", "left"):
        inputs = padded(side) | {"use_cache": False}
        # Padding ahead of a sequence attends to nothing, and eager attention then gives it a mean of everything.
        inputs["labels"][:, 1:][inputs["attention_mask"][:, :-1] == 0] = -100
        want = step(stock, stock(**inputs).loss)
        if side == "right" or want["loss"].isfinite():  # in transformers 5.17 Qwen4's is NaN after left padding
            small.assert_match(step(ours, ours(**inputs).loss), want, 1e-4)
    if obstacle_to_packing(fast_decoder_of(ours).layers.model) is None:
        inputs = packed()
        small.assert_match(step(ours, ours(**inputs).loss), step(stock, one_by_one(stock, inputs)), 1e-4)


@pytest.mark.parametrize("architecture", architectures(installed(), *RECURRENT))
def test_padded_and_packed_batches_give_what_stock_gives(architecture):
    stock = stock_model(architecture)
    ours = hf.optimize(copy.deepcopy(stock))
    assert_like_stock(ours, stock)


@pytest.mark.parametrize("architecture", architectures(installed(), "llama4"))
def test_eager_layers_recompute_what_forward_computed(architecture):
    """Backward runs outside the settings that surround the model's forward."""
    stock = stock_model(architecture)
    assert_like_stock(hf.optimize(copy.deepcopy(stock), "all"), stock)


@pytest.mark.parametrize("architecture", architectures(installed(), "qwen3_moe"))
def test_a_pass_leaves_no_tensor_to_the_collector(architecture):
    inputs = padded() | {"use_cache": False}
    for recompute in ("none", "all"):
        model = hf.optimize(stock_model(architecture), recompute)
        assert shapes_left_in_cycles(lambda model=model: model(**inputs).loss.backward()) == [], recompute


@pytest.mark.parametrize("architecture", architectures((*RECURRENT, "gemma4")))
def test_each_kind_of_layer_is_compiled_once_and_replayed(architecture, monkeypatch, caplog):
    graphs, events = stand_ins.without_inductor(monkeypatch.setattr), stand_ins.graphs_on_host(monkeypatch.setattr)
    stock = stock_model(architecture)
    ours, compiled = hf.optimize(copy.deepcopy(stock), "most", compile=True), []
    for lengths in [(100, 20), (128, 128), (60, 5)]:
        inputs, events[:] = padded(lengths=lengths) | {"use_cache": False}, []
        small.assert_match(*(step(model, model(**inputs).loss) for model in (ours, stock)), 1e-4)
        compiled.append(graphs())
    layers = fast_decoder_of(ours).layers
    kinds = {
        tuple((type(part), getattr(part, "layer_type", None)) for part in layer.modules()) for layer in layers.blocks
    }
    assert layers.compiles_whole, caplog.text
    assert compiled == [len(kinds)] * 3
    assert events.count("replay") == 2 * len(layers.blocks)


@pytest.mark.parametrize("architecture", architectures(installed()))
def test_a_layer_of_each_kind_is_traced_whole(architecture, monkeypatch):
    """As in the trainer, whose micro-batches keep their shape."""
    compile_with = torch.compile
    stand_ins.without_inductor(monkeypatch.setattr)
    if architecture not in CHANGE_TOP_K_IN_PLACE:  # the others are only traced, in half the time
        monkeypatch.setattr(torch, "compile", functools.partial(compile_with, backend="eager"))
    stock, inputs = stock_model(architecture), packed(rows=1) | {"use_cache": False}
    ours = hf.optimize(copy.deepcopy(stock), "most", compile=True)
    layers, said = fast_decoder_of(ours).layers, []
    layers.is_steady, layers.observer = True, SimpleNamespace(message=said.append)
    del inputs["position_ids"]
    got = step(ours, ours(**inputs, moe_mask=torch.ones_like(inputs["input_ids"])).loss)
    small.assert_match(got, step(stock, stock(**inputs).loss), 1e-4)
    assert (layers.compiles_whole and not layers.loops_over_documents) == (architecture not in NOT_COMPILED), said


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", RECURRENT)
def test_recurrent_layers_in_graphs_are_as_exact_as_stock_in_bf16(architecture, caplog):
    exact = stock_model(architecture).cuda()
    rounded = copy.deepcopy(exact).bfloat16()
    ours = hf.optimize(copy.deepcopy(rounded), "all")
    for lengths in [(100, 20), (128, 128), (60, 5)]:
        inputs = {name: value.cuda() for name, value in padded(lengths=lengths).items()} | {"use_cache": False}
        got, bound, want = (step(model, model(**inputs).loss)["gradients"] for model in (ours, rounded, exact))
        # In bf16 some tokens go to other experts, whatever computes them.
        assert relative_error(got, want) < max(0.1, 2 * relative_error(bound, want))
    layers = fast_decoder_of(ours).layers
    assert layers.compiles_whole, caplog.text
    assert layers.graphs[0].reserved_bytes > 0


def test_mixers_keep_their_borders_where_only_the_parts_of_a_layer_are_compiled(monkeypatch):
    """As under counted dispatch."""
    monkeypatch.setattr("moe_layer.step.layers.compiled_part", lambda: class_forward)
    stock, inputs = stock_model("lfm2_moe"), packed()
    ours = hf.optimize(copy.deepcopy(stock), compile=True)
    layers = fast_decoder_of(ours).layers
    layers.prepare()
    layers.waits_for_host = True
    small.assert_match(step(ours, ours(**inputs).loss), step(stock, one_by_one(stock, inputs)), 1e-4)


class ReadsOnTheHost(TorchFunctionMode):
    """Notes where transformers reads a tensor's value, which on a GPU waits for it and rules out a CUDA graph."""

    def __init__(self):
        super().__init__()
        self.places = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("__bool__", "__int__", "__float__", "item", "tolist", "nonzero"):
            caller = inspect.currentframe().f_back
            if caller.f_globals["__name__"].startswith("transformers."):
                self.places.add(f"{caller.f_globals['__name__']}:{caller.f_lineno}")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("architecture", architectures(installed(), "qwen3_5_moe", "nemotron_h"))
def test_a_packed_pass_reads_no_value_on_the_host(architecture):
    ours, inputs = hf.optimize(stock_model(architecture)), packed()
    layers = fast_decoder_of(ours).layers
    if obstacle_to_packing(layers.model) is not None or layers.loops_over_documents:
        pytest.skip("it is not captured")
    layers.is_steady, layers.may_wait = True, False
    with ReadsOnTheHost() as reads:
        ours(**inputs, use_cache=False)
    assert reads.places == set()
