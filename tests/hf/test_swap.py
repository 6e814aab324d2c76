import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

from moe_layer import MoELayer, Routing, hf, routing_stats, with_aux_loss
from moe_layer.hf.modeling import families
from moe_layer.nn.layer import moe_layers
from tests.hf.tiny import FAMILIES, VARIANTS, E, H, K, assert_match, batch, build, gradients, greedy, step

variants = pytest.mark.parametrize(("family", "changes"), VARIANTS.values(), ids=VARIANTS)
checkpointing = pytest.mark.parametrize("reentrant", [False, True])


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@variants
def test_a_swapped_model_computes_generates_and_saves_as_before(family, changes, tmp_path):
    stock, model = build(family, **changes), build(family, **changes)
    before = model.state_dict(keep_vars=True)
    assert hf.swap(model) is model

    assert len(list(moe_layers(model))) == 2
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    assert_match(step(model, batch()), step(stock, batch()))
    assert torch.equal(greedy(model), greedy(stock))

    model.save_pretrained(tmp_path)
    assert_match(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock.state_dict(), 0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("hooked_before", [False, True])
def test_router_logits_and_the_stock_auxiliary_loss_are_as_before(family, hooked_before):
    stock, model = build(family), build(family)
    if "router_logits" not in stock.model.can_record_outputs:
        pytest.skip("this transformers records no router logits for the family")
    if hooked_before:
        model(**batch(), output_router_logits=True)
    hf.swap(model)

    def recorded(model):
        output = model.model(batch()["input_ids"], output_router_logits=True, output_hidden_states=True)
        return dict(enumerate([*(output.get("router_logits") or ()), *output.hidden_states]))

    assert_match(recorded(model), recorded(stock))
    assert_match(step(model, batch(), output_router_logits=True), step(stock, batch(), output_router_logits=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_returns_what_it_did_and_can_be_swapped_alone(family):
    name, _ = next(moe_layers(hf.swap(build(family))))
    stock, block = build(family).get_submodule(name), hf.swap(build(family).get_submodule(name))
    x = torch.randn(2, 5, H)
    got, want = block(x), stock(x)
    assert isinstance(block, MoELayer)
    assert type(got) is type(want)
    pairs = isinstance(want, tuple)
    assert_match(dict(enumerate(got if pairs else [got])), dict(enumerate(want if pairs else [want])))


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "gpt_oss"])
def test_a_block_replays_a_routing(family):
    _, block = next(moe_layers(hf.swap(build(family))))
    x = torch.randn(2, 5, H)
    _, weights, ids = block.router.reorder(*block.router(x))
    for routing in (ids, Routing(ids, weights)):
        torch.testing.assert_close(block(x, routing=routing), block(x))
    with pytest.raises(AssertionError):
        torch.testing.assert_close(block(x, routing=(ids + 1) % E), block(x))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_attention_mask_reaches_balancing_also_under_checkpointing(family):
    """Padding on the right is invisible to real tokens, so cutting it off must change no gradient."""
    inputs = {key: value[1:] for key, value in batch().items()}
    real = int(inputs["attention_mask"].sum())
    unpadded = {"input_ids": inputs["input_ids"][:, :real], "labels": inputs["labels"][:, :real]}

    def run(inputs, reentrant=None, weight=1.0):
        model = hf.swap(build(family), aux_loss_weight=weight, z_loss_weight=weight / 10)
        step(model if reentrant is None else checkpointed(model, reentrant), inputs)
        assert [int(stats.load.sum()) for stats in routing_stats(model).values()] == [real * K] * 2
        return gradients(model)

    want = run(unpadded)
    for reentrant in (None, False, True):
        assert_match(run(inputs, reentrant), want)
    with pytest.raises(AssertionError):
        assert_match(run(unpadded, weight=0.0), want)


@checkpointing
def test_each_of_two_forwards_is_recomputed_with_its_own_mask(reentrant):
    def run(model):
        first, second = batch(), {key: value.flip(0) for key, value in batch(seed=5).items()}
        with_aux_loss(model(**first).loss + model(**second).loss, model).backward()
        return gradients(model)

    models = [hf.swap(build("qwen3_moe"), aux_loss_weight=1.0) for _ in range(2)]
    assert_match(run(checkpointed(models[0], reentrant)), run(models[1]))


@checkpointing
def test_recomputing_a_block_without_its_mask_is_an_error(reentrant):
    model = hf.swap(build("qwen3_moe"), aux_loss_weight=1.0)
    block = model.model.layers[0].mlp
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="whole decoder layers"):
        step(model, batch())
    unmasked = {**batch(), "attention_mask": None}
    assert_match(step(model, unmasked), step(hf.swap(build("qwen3_moe"), aux_loss_weight=1.0), unmasked))


def test_a_mask_can_go_to_the_experts_alone_or_by_position():
    ids, mask = batch()["input_ids"], batch()["attention_mask"]
    for call in (lambda model: model(ids, moe_mask=mask), lambda model: model.model(ids, mask)):
        model = hf.swap(build("qwen3_moe"))
        call(model)
        assert [int(stats.tokens) for stats in routing_stats(model).values()] == [int(mask.sum())] * 2
    model(ids, mask, moe_mask=None)
    assert [int(stats.tokens) for stats in routing_stats(model).values()] == [int(mask.sum()) + mask.numel()] * 2
    with pytest.raises(ValueError, match="moe_mask"):
        model(ids, moe_mask=mask[:, 1:])


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_the_stock_auxiliary_loss_is_not_added_to_ours(family):
    model = hf.swap(build(family, router_aux_loss_coef=1.0), aux_loss_weight=0.1)
    assert_match(step(model, batch(), output_router_logits=True), step(model, batch()), 0)


def test_calling_with_aux_loss_as_well_counts_nothing_twice():
    model = hf.swap(build("qwen3_moe"), aux_loss_weight=1.0)
    with_aux_loss(model(**batch()).loss, model).backward()
    by_hand = gradients(model)
    step(model, batch())
    assert_match(by_hand, gradients(model), 0)


def test_an_optimizer_built_before_the_swap_trains_every_parameter():
    for family in FAMILIES:
        model = build(family)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        before = {name: p.detach().clone() for name, p in model.named_parameters() if ".experts." in name}
        step(hf.swap(model), batch())
        optimizer.step()
        assert len(before) >= 4
        assert not [name for name, old in before.items() if torch.equal(model.get_parameter(name), old)]


def test_overrides_reach_the_layers_and_the_config():
    model = hf.swap(build("deepseek_v3"), top_k=3, renormalize=False, routing_scale=2, top_groups=None)
    stock = build("deepseek_v3", num_experts_per_tok=3, norm_topk_prob=False, routed_scaling_factor=2.0, topk_group=4)
    assert model.config.to_dict() == stock.config.to_dict()
    assert_match(step(model, batch()), step(stock, batch()))


def test_a_family_s_own_selection_bias_is_the_one_that_moves_and_stays_fp32():
    model = hf.swap(build("deepseek_v3"), bias_update_rate=0.001).to(torch.bfloat16)
    router = model.model.layers[1].mlp.gate
    assert router.selection_bias is router.e_score_correction_bias
    assert_match(
        {0: router.selection_bias}, {0: build("deepseek_v3").model.layers[1].mlp.gate.e_score_correction_bias}, 0
    )
    assert model.state_dict().keys() == build("deepseek_v3").state_dict().keys()


def test_a_jitter_override_replaces_mixtral_s_own():
    model = hf.swap(build("mixtral", router_jitter_noise=0.3), jitter=0.0)
    assert_match(step(model, batch()), step(build("mixtral"), batch()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_swapped_model_of_its_own(duplicate):
    model = hf.swap(build("deepseek_v3"), aux_loss_weight=1.0)
    twin = duplicate(model)
    got = step(twin, batch())
    assert all(int(stats.tokens) == 0 for stats in routing_stats(model).values())
    assert_match(got, step(model, batch()), 0)


def test_a_deleted_model_frees_its_weights_at_once():
    model = hf.swap(build("qwen3_moe"), aux_loss_weight=1.0)
    weight = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_swapped_model_compiles_whole():
    model = hf.swap(build("deepseek_v3"), aux_loss_weight=0.1)
    want = step(model, batch())
    model.model.compile(backend="eager", fullgraph=True)
    assert_match(step(model, batch()), want)


def test_a_registered_family_swaps(monkeypatch):
    monkeypatch.setattr(families, "_FAMILIES", dict(families._FAMILIES))
    changes = {"num_experts": E, "num_experts_per_tok": K, "norm_topk_prob": True}
    stock, model = build("flex_olmo", **changes), build("flex_olmo", **changes)
    del families._FAMILIES["FlexOlmoSparseMoeBlock"]
    with pytest.raises(ValueError, match=r"jitter.*FlexOlmoSparseMoeBlock.*register_family"):
        hf.swap(model, jitter=0.1)
    hf.register_family(type(model.model.layers[0].mlp), options={"renormalize": "norm_topk_prob"})
    assert_match(step(hf.swap(model), batch()), step(stock, batch()))
    assert len(list(moe_layers(model))) == 2
    with pytest.raises(ValueError, match="renormalise"):
        hf.register_family("Block", fixed={"renormalise": True})


def test_an_activation_that_we_do_not_fuse_runs_between_two_gemms():
    stock, model = (build("qwen3_moe", hidden_act="mish") for _ in range(2))
    assert_match(step(hf.swap(model), batch()), step(stock, batch()))


def fp8_experts(block):
    block.experts.down_proj = nn.Parameter(block.experts.down_proj.to(torch.float8_e4m3fn), requires_grad=False)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (fp8_experts, "quantised.*down_proj"),
        (lambda block: block.experts.register_buffer("down_proj_scale_inv", torch.ones(E)), "quantised"),
        (lambda block: block.add_module("norm", nn.LayerNorm(H)), "'norm'"),
        (lambda block: block.gate.register_buffer("temperature", torch.ones(1)), "temperature"),
        (lambda block: setattr(block, "forward", block.forward), "replaced its forward"),
    ],
)
def test_a_block_that_we_would_not_compute_exactly_is_refused_and_nothing_is_swapped(spoil, message):
    model = build("qwen3_moe")
    spoil(model.model.layers[1].mlp)
    with pytest.raises(ValueError, match=f"model.layers.1.mlp.*{message}"):
        hf.swap(model)
    assert not list(moe_layers(model))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", {}, "nothing to swap.*upcycle"),
        ("qwen3_moe", {"topk": 2}, "'topk'"),
        ("qwen3_moe", {"top_k": 9}, "top_k must be at most"),
        ("qwen3_moe", {"num_experts": 4}, "num_experts must be 8"),
        ("qwen3_moe", {"shared_intermediate_size": 16}, "shared_intermediate_size must be 0"),
        ("deepseek_v3", {"selection_bias": False}, "selection_bias must be True"),
    ],
)
def test_a_swap_that_cannot_be_done_says_why(family, overrides, message):
    with pytest.raises(ValueError, match=message):
        hf.swap(build(family), **overrides)


def test_gpt_oss_in_mxfp4_is_refused():
    model = build("gpt_oss")
    model.model.layers[0].mlp.experts = Mxfp4GptOssExperts(model.config)
    with pytest.raises(ValueError, match=r"quantised.*dequantize=True"):
        hf.swap(model)


def test_a_second_swap_is_refused():
    with pytest.raises(ValueError, match="already swapped"):
        hf.swap(hf.swap(build("qwen3_moe")), top_k=1)
