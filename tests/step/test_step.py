"""`Step`, `AdamW` and `packed_attention` in a model that is not transformers', against a plain loop."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import moe_layer
from moe_layer import MoEConfig, MoELayer, Step
from moe_layer.optim import AdamW
from moe_layer.step.layers import layers_of
from moe_layer.step.pass_graphs import PassGraphs
from moe_layer.step.reporting import StepError
from tests.hf.tiny import assert_match, gradients, whole
from tests.ranks import run_ranks
from tests.step.stand_ins import without_inductor

WIDTH, HEADS, VOCABULARY = 64, 2, 50


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = MoELayer(MoEConfig(WIDTH, 64, 4, 2, activation="gelu", aux_loss_weight=0.1, init_std=0.1))

    def forward(self, x, position_ids):
        q, k, v = self.c_attn(self.ln_1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.c_proj(moe_layer.packed_attention(q, k, v, position_ids).transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class NanoGpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.lm_head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.h = nn.ModuleList([Block(), Block()])

    def forward(self, tokens, position_ids, targets):
        x = self.wte(tokens)
        for block in self.h:
            x = block(x, position_ids)
        return F.cross_entropy(self.lm_head(x).flatten(0, 1), targets.flatten())


def loss_fn(model, batch):
    return model(**batch)


def micro_batches(length=16, count=2):
    positions = (torch.arange(length) % 11).repeat(2, 1)
    drawn = torch.randint(VOCABULARY, (count, 2, 2, length))
    return [{"tokens": tokens, "position_ids": positions, "targets": targets} for tokens, targets in drawn]


def plain_step(model, batches, device="cpu"):
    losses = [loss_fn(model, {name: value.to(device) for name, value in batch.items()}) for batch in batches]
    for loss in losses:
        moe_layer.with_aux_loss(loss, model).backward()
    return torch.stack(losses).detach()


def follows_a_plain_loop(device, lengths, tolerance, **options):
    model = NanoGpt().to(device)
    plain, step = copy.deepcopy(model), Step(model, loss_fn, **options)
    optimizers = [AdamW(each, lr=1e-2, eps=1e-2) for each in (model, plain)]
    for number, length in enumerate(lengths):
        batches = micro_batches(length)
        got, want = step(batches), plain_step(plain, batches, device)
        assert_match({"losses": got, **gradients(model)}, {"losses": want, **gradients(plain)}, tolerance)
        for each, optimizer in zip((model, plain), optimizers, strict=True):
            optimizer.step()
            (each if number % 2 else optimizer).zero_grad()  # the module's sets them to None
            moe_layer.update_balance(each)
    return step, model


@pytest.mark.parametrize("recompute", [None, "all"])
def test_it_gives_the_gradients_of_a_plain_loop(recompute):
    step, model = follows_a_plain_loop("cpu", [16, 16, 24], 1e-5, recompute=recompute)
    batches = micro_batches()
    evaluated = step.evaluate(batches)
    assert model.training
    torch.testing.assert_close(evaluated, torch.stack([loss_fn(model.eval(), batch) for batch in batches]))


@pytest.mark.slow
def test_changing_lengths_cost_one_more_compilation(monkeypatch):
    compilations = without_inductor(monkeypatch.setattr)
    follows_a_plain_loop("cpu", [16, 16, 24, 40, 16], 1e-5, compile=True, recompute="most")
    assert compilations() == 2


@pytest.mark.gpu
def test_on_a_gpu_steady_shapes_are_replayed_whatever_clears_the_gradients(monkeypatch):
    replays, replay = [], PassGraphs.replay
    monkeypatch.setattr(PassGraphs, "replay", lambda *args: replays.append(None) or replay(*args))
    _, model = follows_a_plain_loop("cuda", [128, 128, 128, 128, 200, 128, 128, 128, 128, 128, 128], 1e-3)
    assert len(replays) >= 8
    assert layers_of(model).compiles_whole


def test_a_loss_fn_that_adds_the_auxiliary_loss_itself_sets_its_weight():
    model = NanoGpt()
    plain, batches = copy.deepcopy(model), micro_batches()
    Step(model, lambda model, batch: moe_layer.with_aux_loss(model(**batch), model) / 2)(batches)
    plain_step(plain, batches)
    assert_match(gradients(model), {name: grad / 2 for name, grad in gradients(plain).items()})


def sharded_step(reduce_once):
    model = NanoGpt()
    plain, batches = copy.deepcopy(model), [micro_batches(16 + 8 * rank) for rank in range(2)]
    step = Step(moe_layer.parallelize(model, ep_size=2, dispatch="fixed"), loss_fn, reduce_once=reduce_once)
    step(batches[dist.get_rank()])
    for own in batches:
        plain_step(plain, own)
    assert_match(whole(gradients(model)), {name: grad / 2 for name, grad in gradients(plain).items()})
    with pytest.raises(ValueError, match=r"as many micro-batches, got \[1, 2\]"):
        step(micro_batches(count=1 + dist.get_rank()))


@pytest.mark.parametrize("reduce_once", [False, True])
def test_ranks_may_hold_different_numbers_of_tokens(reduce_once):
    run_ranks(sharded_step, 2, reduce_once)


def compiling_fails_on(failing_ranks):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    compile = torch.compile
    backend = full_disk if dist.get_rank() in failing_ranks else "aot_eager"
    torch.compile = lambda *args, **kwargs: compile(*args, backend=backend, **kwargs)
    model = moe_layer.parallelize(NanoGpt(), ep_size=2, dispatch="fixed")
    try:
        return Step(model, loss_fn, compile=True, recompute="all")(micro_batches()).isfinite().all().item()
    except StepError as error:
        return str(error)


def test_ranks_compile_together_or_stop_with_the_cause():
    assert run_ranks(compiling_fails_on, 2, (0, 1)) == [True, True]
    for message in run_ranks(compiling_fails_on, 2, (1,)):
        assert "rank 1 of those that share the experts could not compile" in message
        assert "No space left on device" in message


@pytest.mark.parametrize(
    ("function", "batches", "message"),
    [
        (loss_fn, [], "micro_batches must be a non-empty list of dicts"),
        (loss_fn, {"tokens": None}, "micro_batches must be a non-empty list of dicts"),
        (lambda model, batch: torch.ones(2), [{}], "the result of loss_fn must be a scalar tensor"),
    ],
)
def test_bad_input_is_named(function, batches, message):
    with pytest.raises(ValueError, match=message):
        Step(NanoGpt(), function)(batches)
