"""A family that keeps its own router is balanced as one with ours is."""

import copy

import pytest
import torch

from moe_layer import hf, routing_stats, update_balance
from moe_layer.nn.adopted import AdoptedExperts, load_counters
from moe_layer.parallel.materialize import materialize
from moe_layer.train.models.source import FromConfig
from tests.hf import tiny as small
from tests.hf.architectures import installed, tiny
from tests.hf.test_architectures import UNSUPPORTED
from tests.hf.tiny import E, batch


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"all": torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])}


def watch_routers(model, logits_path, router_path):
    """Each layer's logits and chosen experts, from the stock modules."""
    logits, chosen = [], []
    for name, module in model.named_modules():
        if name.endswith(logits_path):
            module.register_forward_hook(lambda _, __, out: logits.append(out[0] if isinstance(out, tuple) else out))
        if name.endswith(router_path):
            module.register_forward_hook(lambda _, __, out: chosen.append(out[2]))
    return logits, chosen


@pytest.mark.parametrize(
    ("architecture", "logits_path", "router_path"),
    [("minimax_m2", "mlp.gate", "mlp.gate"), ("gemma4", "router.proj", ".router")],
)
@pytest.mark.parametrize("scope", ["micro_batch", "global_batch"])
def test_the_losses_are_those_written_out_on_the_stock_model(architecture, logits_path, router_path, scope):
    stock, inputs = tiny(architecture).train(), batch() | {"use_cache": False}
    ours = hf.swap(copy.deepcopy(stock), aux_loss_weight=0.5, z_loss_weight=0.1, aux_loss_scope=scope)
    ours(**inputs).loss.backward()
    update_balance(ours)  # the global batch's loads are now this batch's

    real, seen = inputs["attention_mask"].flatten().bool(), watch_routers(stock, logits_path, router_path)
    loss = stock(**inputs).loss
    for logits, chosen in zip(*seen, strict=True):
        share = chosen[real].flatten().bincount(minlength=E) / chosen[real].numel()
        loss = loss + 0.5 * E * (share * logits[real].softmax(1).mean(0)).sum()
        loss = loss + 0.1 * logits[real].logsumexp(1).square().mean()
    small.assert_match(gradients(ours, ours(**inputs).loss), gradients(stock, loss), 1e-4)


def test_the_familys_own_selection_bias_moves_against_the_loads():
    model = hf.swap(tiny("minimax_m2").train(), bias_update_rate=0.25)
    before = {key: value.clone() for key, value in model.state_dict().items() if key.endswith("correction_bias")}
    model(**batch(), use_cache=False)
    update_balance(model)
    for (key, old), stats in zip(before.items(), routing_stats(model).values(), strict=True):
        torch.testing.assert_close(
            model.state_dict()[key], old + 0.25 * (stats.load.float().mean() - stats.load).sign()
        )
    with pytest.raises(ValueError, match="in float32 for bias_update_rate"):
        update_balance(model.bfloat16())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"bias_update_rate": 0.1}, "no buffer for one"), ({"aux_loss_weight": 1, "aux_loss_scope": "sequence"}, "keeps")],
)
def test_what_its_router_cannot_do_is_named(overrides, message):
    with pytest.raises(ValueError, match=message):
        hf.swap(tiny("phimoe"), **overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture", [name for name in installed() if name not in (*UNSUPPORTED, "diffusion_gemma")]
)
def test_every_family_has_a_load_loss_over_its_real_tokens(architecture):
    model, inputs = hf.swap(tiny(architecture).train(), aux_loss_weight=0.01), batch()
    model(inputs["input_ids"], attention_mask=inputs["attention_mask"], use_cache=False)
    counters = dict(load_counters(model))
    balanced = {name: each for name, each in routing_stats(model).items() if counters[name].config.has_aux_loss}
    losses = [float(stats.load_loss) for stats in balanced.values() if stats.load.any()]
    assert losses
    assert max(int(stats.tokens) for stats in balanced.values()) == inputs["attention_mask"].sum()
    assert all(0.3 < loss < E for loss in losses), losses
    assert all(each.lent_logits is None for each in counters.values() if isinstance(each, AdoptedExperts))


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gemmas_expert_scales_get_their_gradient_from_a_plain_sum(compiles):
    stock = tiny("gemma4")
    routers = [
        next(each for each in model.modules() if hasattr(each, "per_expert_scale"))
        for model in (stock, hf.swap(copy.deepcopy(stock)))
    ]
    x, gradients, adds = torch.randn(40, routers[0].hidden_size), [], []
    for router in routers:
        run = torch.compile(router, backend="aot_eager", fullgraph=True) if compiles else router
        loss = run(x)[1].square().sum()
        with torch.profiler.profile() as profile:
            gradients += torch.autograd.grad(loss, router.per_expert_scale)
        adds.append(any("index_put" in event.name for event in profile.events()))
    torch.testing.assert_close(*gradients)
    assert adds == [True, False]
    torch.testing.assert_close(routers[1](x), routers[0](x))


def test_a_new_ernie_gets_routers_that_tell_its_experts_apart():
    model = materialize(FromConfig(tiny("ernie4_5_moe").config, {"aux_loss_weight": 0.01}, seed=0).build(), "cpu")
    assert model.model.layers[1].mlp.gate.weight.std() > 0


def test_a_new_gemma_has_about_the_same_gradient_in_bf16_as_in_fp32():
    model = materialize(FromConfig(tiny("gemma4").config.get_text_config(), {}, seed=0).build(), "cpu")
    tokens, gradients = torch.randint(2, 90, (2, 64)), []
    for each in (model, copy.deepcopy(model).bfloat16()):
        each(tokens, labels=tokens).loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten().float() for parameter in each.parameters()]))
    assert gradients[0].dist(gradients[1]) < 0.3 * gradients[0].norm()  # with norms of one, it is 1.9
