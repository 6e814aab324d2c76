"""`hf.optimize` gives what the stock model gives: on padded batches as they are, and on packed documents one by one."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

from moe_layer import hf, record_routing, routing_stats
from moe_layer.hf.fast import lazy_logits
from moe_layer.hf.fast.optimizing import fast_decoder_of
from tests.hf import tiny

OPTIONS = {
    "mixtral": {"sliding_window": 4},
    "gpt_oss": {"sliding_window": 4},
    "granitemoe": {"logits_scaling": 3.0},
    "llama4_text": {"attention_chunk_size": 4},
}
DOCUMENTS = [5, 1, 10, 13, 3]


def pair(family="qwen3_moe", **options):
    stock = tiny.build(family, **OPTIONS.get(family, {})).train()
    return hf.optimize(copy.deepcopy(stock), **options), stock


def padded(side="right", lengths=(12, 7, 3)):
    ids = torch.randint(2, tiny.VOCAB, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = {
        "right": mask,
        "left": mask.flip(1),
        "both": torch.stack([row.roll((~row).sum().item() // 2) for row in mask]),
    }[side]
    labels = ids.masked_fill(~mask | (torch.rand(ids.shape) < 0.2), -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def packed(rows=2):
    ids, positions = torch.randint(2, tiny.VOCAB, (sum(DOCUMENTS),)), torch.cat([torch.arange(n) for n in DOCUMENTS])
    labels = ids.masked_fill((positions == 0) | (torch.rand(len(ids)) < 0.2), -100)
    return {"input_ids": ids.view(rows, -1), "position_ids": positions.view(rows, -1), "labels": labels.view(rows, -1)}


def one_by_one(model, inputs):
    pieces = zip(*(inputs[name].flatten().split(DOCUMENTS) for name in ("input_ids", "labels")), strict=True)
    logits = [(model(ids[None]).logits[0, :-1], labels[1:]) for ids, labels in pieces]
    return F.cross_entropy(*map(torch.cat, zip(*logits, strict=True)))


def loss_and_gradients(model, loss):
    grads = torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])
    return {"loss": loss.detach(), "gradients": torch.cat([grad.flatten() for grad in grads])}


def assert_same_step(ours, stock, inputs, **more):
    tiny.assert_match(*(loss_and_gradients(model, model(**inputs, **more).loss) for model in (ours, stock)))


@pytest.fixture
def logits_built(monkeypatch):
    calls, build = [], lazy_logits._logits
    monkeypatch.setattr(lazy_logits, "_logits", lambda *args: calls.append(None) or build(*args))
    return calls


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_on_padding_and_on_packed_documents(family, logits_built, caplog):
    ours, stock = pair(family)
    assert_same_step(ours, stock, padded())
    inputs = packed()
    tiny.assert_match(
        loss_and_gradients(ours, ours(**inputs).loss), loss_and_gradients(stock, one_by_one(stock, inputs))
    )
    assert logits_built == []
    assert "moe_layer" not in caplog.text


@pytest.mark.parametrize("recompute", ["experts", "all"])
@pytest.mark.parametrize("side", ["left", "both"])
def test_padding_on_either_side_with_the_stock_auxiliary_loss(side, recompute):
    ours, stock = pair(recompute=recompute)
    ours.gradient_checkpointing_enable()
    assert_same_step(ours, stock, padded(side), output_router_logits=True, num_items_in_batch=torch.tensor(31))


def test_padding_reaches_neither_the_layers_nor_the_experts():
    ours, _ = pair()
    shapes = []
    ours.model.layers[1].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    ours.model.layers[1].mlp.experts.register_forward_pre_hook(
        lambda _, args: shapes.append(int((args[1].expert_ids >= 0).sum()))
    )
    ours(**padded(lengths=(120, 2, 3, 1)))
    assert shapes == [(1, 128), 126 * tiny.K]
    assert {int(stats.tokens) for stats in routing_stats(ours).values()} == {126}


@pytest.mark.parametrize("fault", ["labels on padding", "a hole"])
def test_padding_that_matters_takes_the_stock_path_and_says_so(fault, caplog):
    ours, stock = pair()
    inputs = padded()
    if fault == "a hole":
        inputs["attention_mask"][0, 4] = 0
    else:
        inputs["labels"] = inputs["input_ids"]
    assert_same_step(ours, stock, inputs)
    assert "their padding has labels, or lies between real tokens" in caplog.text


def test_the_outputs_are_the_stock_ones_and_the_logits_come_when_read(logits_built):
    ours, stock = pair()
    inputs = padded("both")
    inputs["labels"][~inputs["attention_mask"].bool().roll(1, 1)] = -100
    got, want = (
        model(**inputs, output_hidden_states=True, output_router_logits=True, use_cache=False)
        for model in (ours, stock)
    )
    assert (type(got), got.keys()) == (type(want), want.keys())
    logits = got.logits.float().clone()
    assert (logits.shape, logits_built) == (want.logits.shape, [])
    real = inputs["attention_mask"].bool()
    for mine, theirs in zip((logits, *got.hidden_states), (want.logits, *want.hidden_states), strict=True):
        torch.testing.assert_close(mine[real], theirs[real])
    tiny.assert_match(
        *(
            loss_and_gradients(model, out.loss + out.logits[real].square().mean())
            for model, out in ((ours, got), (stock, want))
        )
    )
    assert type(ours(**inputs).logits) is torch.Tensor, "a caller that has read them gets them at once"


def test_logits_that_are_read_too_late_raise():
    ours, _ = pair()
    outputs = ours(**padded())
    outputs.loss.backward()
    torch.optim.SGD(ours.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="read them before"):
        outputs.logits.sum()


def test_a_bias_a_cap_and_a_scale_need_no_logits_and_anything_else_gets_them(logits_built, caplog):
    stock = tiny.build("qwen3_moe").train()
    stock.lm_head.bias = torch.nn.Parameter(torch.randn(tiny.VOCAB))

    def with_logits(change):
        class Changed(type(stock)):
            def forward(self, input_ids=None, labels=None, **kwargs):
                logits = change(self.lm_head(self.model(input_ids, **kwargs).last_hidden_state * 0.5))
                return type(stock(input_ids))(loss=self.loss_function(logits, labels, tiny.VOCAB), logits=logits)

        model = copy.deepcopy(stock)
        model.__class__ = Changed
        return hf.optimize(copy.deepcopy(model)), model

    ours, capped = with_logits(lambda x: torch.tanh(x * 3 / 2) * 2)
    assert_same_step(ours, capped, padded())
    assert "builds the logits" not in caplog.text
    assert_same_step(*with_logits(torch.sigmoid), padded())
    assert "builds the logits" in caplog.text
    assert logits_built == []


def test_generating_copying_and_saving_are_as_before(tmp_path):
    ours, stock = pair()
    ours(**padded()).loss.backward()
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    assert tiny.greedy(ours).equal(tiny.greedy(stock))
    assert ours(padded()["input_ids"]).keys() == stock(padded()["input_ids"]).keys()
    assert ours.config.to_dict() == stock.config.to_dict()
    assert ours.config._attn_implementation == stock.config._attn_implementation
    for duplicate in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        torch.nn.init.zeros_(duplicate.model.norm.weight)
        assert fast_decoder_of(duplicate) is None
        assert not duplicate(**padded()).logits.any()
        assert not hf.optimize(duplicate)(**padded()).logits.any()
    assert_same_step(ours.train(), stock.train(), padded())


def test_a_recorded_routing_has_a_row_for_every_token():
    ours, _ = pair()
    with record_routing(ours) as passes:
        ours(**padded())
    assert len(passes[0]) == 36


def test_a_head_for_another_task():
    stock = AutoModelForSequenceClassification.from_config(tiny.config_of("qwen3_moe"), experts_implementation="eager")
    assert_same_step(hf.optimize(copy.deepcopy(stock)), stock, padded() | {"labels": torch.tensor([0, 1, 1])})


def test_what_cannot_be_optimized_is_named():
    with pytest.raises(ValueError, match="recompute must be one of"):
        pair(recompute="some")
    with pytest.raises(ValueError, match="optimized already"):
        hf.optimize(pair()[0], compile=True)
