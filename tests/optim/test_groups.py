"""Which parameters decay, which are Muon's, and what patterns choose."""

import re

import pytest
from torch import nn

import moe_layer
from moe_layer import MoEConfig, MoELayer, hf
from moe_layer.nn.adopted import AdoptedExperts
from moe_layer.nn.experts import routed_experts
from moe_layer.nn.router import Router
from moe_layer.optim import AdamW, Muon, freeze
from moe_layer.optim.roles import roles_of
from tests.hf import architectures
from tests.hf.test_architectures import UNSUPPORTED, logits
from tests.tiers import slow_but


def small():
    moe = MoELayer(MoEConfig(8, 4, 4, 2, expert_bias=True, router_bias=True))
    parts = {"embed": nn.Embedding(5, 8), "norm": nn.RMSNorm(8), "linear": nn.Linear(8, 8), "moe": moe}
    return nn.ModuleDict(parts | {"frozen": nn.Linear(8, 8).requires_grad_(False)})


def setting_by_name(model, optimizer, key):
    of_parameter = {parameter: group[key] for group in optimizer.param_groups for parameter in group["params"]}
    return {name: of_parameter[each] for name, each in model.named_parameters() if each in of_parameter}


def test_only_trainable_matrices_decay():
    decay = setting_by_name(model := small(), AdamW(model), "weight_decay")
    assert {name for name in decay if decay[name]} == {
        "linear.weight",
        "moe.experts.gate_up_proj",
        "moe.experts.down_proj",
    }
    assert set(decay) == {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def parameters_that_route(model):
    """Found without names: those that the experts' weights depend on, and the experts' input does not."""
    found = set()

    def leaves(tensor):
        seen, todo = set(), [tensor.grad_fn]
        while todo:
            if (node := todo.pop()) is not None and node not in seen:
                seen.add(node)
                todo += [following for following, _ in node.next_functions]
        return {node.variable for node in seen if hasattr(node, "variable")}

    def look(experts, args, kwargs):
        x, _, weights = (*args, *kwargs.values())
        found.update(leaves(weights) - leaves(x))

    for _, experts in routed_experts(model):
        if isinstance(experts, AdoptedExperts):
            experts.register_forward_pre_hook(look, with_kwargs=True)
    logits(model)
    return found | {each for module in model.modules() if isinstance(module, Router) for each in module.parameters()}


FAMILIES = [name for name in architectures.installed() if name not in UNSUPPORTED]


@pytest.mark.parametrize("family", slow_but(FAMILIES, "lfm2_moe", "kimi_linear"))
def test_in_every_family_routers_rates_and_norms_neither_decay_nor_go_to_muon(family):
    model = hf.swap(architectures.tiny(family))
    optimizer = Muon(model)
    decay, rule = (setting_by_name(model, optimizer, key) for key in ("weight_decay", "rule"))
    routing, head = parameters_that_route(model), model.get_output_embeddings()
    assert routing
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and (
            parameter in routing or re.search(r"A_log$|norm\.\w+$|bias$|embed_tokens", name)
        ):
            assert (decay[name], rule[name]) == (0, "adamw"), name
        elif head is not None and parameter is head.weight:
            assert rule[name] == "adamw"
        elif re.search(r"\.experts\.(gate_up|up|down)_proj$|self_attn\.[qkvo]_proj\.weight$", name):
            assert (decay[name], rule[name]) == (0.1, "muon"), name


@pytest.mark.parametrize(
    ("family", "blocks"),
    [
        ("qwen3_moe", {"q_proj": 4, "k_proj": 4, "o_proj": 1, "gate_up_proj": 2}),
        ("deepseek_v3", {"q_a_proj": 1, "q_b_proj": 4, "kv_a_proj_with_mqa": 1, "kv_b_proj": 4}),
    ],
)
def test_muon_splits_projections_by_head(family, blocks):
    roles = roles_of(model := hf.swap(architectures.tiny(family)))
    found = {name.removesuffix(".weight").rpartition(".")[2]: roles[each] for name, each in model.named_parameters()}
    assert {name: found[name].blocks.number for name in blocks} == blocks


def test_patterns_give_rates_and_decays_and_the_first_wins():
    groups = {"routers": {"lr": 1.0}, "rest": {"match": ["experts.*_proj", "norm", "moe.router"], "weight_decay": 0.5}}
    optimizer = AdamW(model := small(), lr=2.0, groups=groups)
    rates, decays = (setting_by_name(model, optimizer, key) for key in ("lr", "weight_decay"))
    assert {name for name in rates if rates[name] == 1} == {"moe.router.weight", "moe.router.bias"}
    assert {name for name in decays if decays[name] == 0.5} == {
        "norm.weight",
        "moe.experts.gate_up_proj",
        "moe.experts.down_proj",
    }
    assert decays["linear.weight"] == 0.1


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"rooters": {"lr": 1}}, "'rooters' matches no parameter that trains. Did you mean routers?"),
        ({"frozen": {"lr": 1}}, "'frozen' matches no parameter that trains"),
        ({"both": {"match": ["norm", "line"], "lr": 1}}, "groups.both: 'line' matches no"),
        ({"moe": {"lr": 1}, "routers": {"lr": 2}}, "groups.routers would be empty"),
        ({"norm": {"learning_rate": 1}}, "groups.norm must be a mapping with some of lr"),
        ({"norm": 0.1}, "groups.norm must be a mapping"),
        ({"norm": {"lr": "1e-3"}}, "groups.norm.lr must be a number"),
        ({"norm": {"rule": "muon"}}, "norm.weight, which is not a matrix"),
        ({"linear.weight": {"rule": "muon"}}, "must be optim.Muon"),
    ],
)
def test_a_wrong_group_is_named(groups, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        AdamW(small(), groups=groups)


def test_freezing_takes_patterns_and_leaves_something_to_train():
    freeze(model := small(), ["routers", "embeddings", "biases"])
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained == {"norm.weight", "linear.weight", "moe.experts.gate_up_proj", "moe.experts.down_proj"}
    with pytest.raises(ValueError, match="nothing to train"):
        freeze(model, "*")


def test_adapters_train_under_muon_and_those_of_routers_do_not_decay():
    model = moe_layer.add_lora(hf.swap(architectures.tiny("qwen3_moe")), rank=2, modules=["q_proj", "gate"])
    optimizer = Muon(model)
    rule, decay = (setting_by_name(model, optimizer, key) for key in ("rule", "weight_decay"))
    of_routers = {name for name in rule if ".gate." in name}
    assert of_routers == {name for name in rule if rule[name] == "adamw"} == {name for name in rule if not decay[name]}
    assert 0 < len(of_routers) < len(rule)
