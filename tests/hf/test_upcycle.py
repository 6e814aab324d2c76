import pytest
import torch
from transformers import AutoModelForCausalLM

from moe_layer import hf
from moe_layer.nn.layer import moe_layers
from tests.hf.tiny import assert_match, batch, build, greedy, step

_SCALED_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
_SLIDING = {"use_sliding_window": True, "sliding_window": 4}
DENSE = {
    "llama": ("llama", {"rope_parameters": _SCALED_ROPE, "head_dim": 8, "tie_word_embeddings": True}, "mixtral"),
    "llama-biases": ("llama", {"attention_bias": True, "head_dim": 8}, "granitemoe"),
    "qwen2": ("qwen2", {}, "qwen2_moe"),
    "qwen2-sliding": ("qwen2", {**_SLIDING, "max_window_layers": 1}, "qwen2_moe"),
    "qwen3": ("qwen3", {"attention_bias": True, "head_dim": 32}, "qwen3_moe"),
    "qwen3-sliding": ("qwen3", {**_SLIDING, "max_window_layers": 0}, "qwen3_moe"),
    "qwen3-unused-window": ("qwen3", {**_SLIDING, "max_window_layers": 2}, "qwen3_moe"),
}


def logits(model):
    return {"logits": model(**batch()).logits}


@pytest.mark.parametrize(("family", "changes", "target"), DENSE.values(), ids=DENSE)
@pytest.mark.parametrize(("top_k", "slices"), [(2, 1), (8, 4)])
def test_an_upcycled_model_and_its_export_give_the_dense_logits(family, changes, target, top_k, slices, tmp_path):
    dense = build(family, **changes)
    model = hf.upcycle(dense, num_experts=16, top_k=top_k, slices=slices)
    assert [(m.config.num_experts, m.config.intermediate_size) for _, m in moe_layers(model)] == [
        (16, 32 // slices)
    ] * 2
    assert_match(logits(model), logits(dense))
    assert_match(dense.state_dict(), build(family, **changes).state_dict(), 0)

    hf.save_pretrained(model, tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert reloaded.config.model_type == target
    assert_match(logits(reloaded), logits(dense))
    assert torch.equal(greedy(reloaded), greedy(dense))


def test_noise_has_the_size_asked_for_and_gives_the_router_a_gradient():
    dense = build("qwen3")
    plain, noisy, again, other = (
        hf.upcycle(dense, num_experts=4, top_k=2, noise=noise, seed=seed)
        for noise, seed in ((0, 0), (0.1, 0), (0.1, 0), (0.1, 1))
    )
    key, router = "model.layers.0.mlp.experts.down_proj", "model.layers.0.mlp.gate.weight"
    added = noisy.state_dict()[key] - plain.state_dict()[key]
    assert added.std() / plain.state_dict()[key].std() == pytest.approx(0.1, rel=0.05)
    assert torch.corrcoef(added.flatten(1)).triu(1).abs().max() < 0.1
    assert step(noisy, batch())[router].norm() > 1e3 * step(plain, batch())[router].norm()
    assert_match(again.state_dict(), noisy.state_dict(), 0)
    assert not any(torch.equal(other.state_dict()[name], noisy.state_dict()[name]) for name in (key, router))


def test_qwen2_s_silent_shared_expert_can_learn():
    model = hf.upcycle(build("qwen2"), num_experts=4, top_k=2)
    assert step(model, batch())["model.layers.0.mlp.shared_expert.down_proj.weight"].any()


def test_the_result_follows_the_dense_model_s_dtype_device_and_mode():
    model = hf.upcycle(build("llama").bfloat16().eval(), num_experts=4, top_k=2, bias_update_rate=0.1)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert not model.training
    assert not model.model.layers[0].mlp.gate.selection_bias.any()
    assert hf.upcycle(build("llama").to("meta"), num_experts=4, top_k=2).device.type == "meta"


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("mixtral", {}, {}, "model_type"),
        ("llama", {"mlp_bias": True}, {}, "mlp_bias"),
        ("qwen3", {**_SLIDING, "max_window_layers": 1}, {}, "layer_types"),
        ("llama", {}, {"slices": 4}, "slices must be a divisor of top_k"),
        ("llama", {}, {"top_k": 9}, "top_k"),
        ("llama", {}, {"noise": -1.0}, "noise"),
        ("llama", {}, {"renormalize": False}, "renormalize"),
        ("llama", {}, {"pre_mul": True}, "pre_mul"),
    ],
)
def test_what_would_not_be_exact_is_refused(family, changes, options, message):
    with pytest.raises(ValueError, match=message):
        hf.upcycle(build(family, **changes), **{"num_experts": 8, "top_k": 2, **options})
