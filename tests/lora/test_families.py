"""The presets' targets and the inference engines' layout, on every family."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_layer import add_lora, hf
from moe_layer.lora import load_adapter, save_adapter
from moe_layer.lora.updates import find_updates
from tests.hf.architectures import installed, tiny
from tests.hf.test_architectures import UNSUPPORTED, logits, step
from tests.hf.tiny import build
from tests.lora.adapted import as_if_trained
from tests.oracle import relative_error
from tests.tiers import slow_but

pytest.importorskip("peft")


@pytest.mark.parametrize(
    "architecture", slow_but([n for n in installed() if n not in UNSUPPORTED], "deepseek_v4", "nemotron_h")
)
def test_every_adapter_of_a_preset_trains(architecture):
    changes = {"attn_layer_period": 2, "attn_layer_offset": 1} if architecture == "jamba" else {}
    for modules in (["self_attn"], ["all-linear"]):
        model = as_if_trained(add_lora(hf.swap(tiny(architecture, **changes)), 2, modules=modules, experts=False))
        in_decoder, trained = set(model.get_decoder().parameters()), step(model)
        factors = [update.b for update in find_updates(model).values() if model.get_parameter(update.b) in in_decoder]
        assert factors
        assert [key for key in factors if key not in trained] == []


NAMES = {
    "mixtral": ("block_sparse_moe.experts", ("w1", "w3", "w2")),
    "qwen3_moe": ("mlp.experts", ("gate_proj", "up_proj", "down_proj")),
    "gpt_oss": ("mlp.experts", ("gate_proj", "up_proj", "down_proj")),
    "llama4_text": ("feed_forward.experts", ("gate_proj", "up_proj", "down_proj")),
}


@pytest.mark.parametrize("family", slow_but(NAMES, "mixtral"))
def test_an_adapter_by_expert_is_the_update_of_each_published_layer_and_loads_back(family, tmp_path):
    model = as_if_trained(add_lora(hf.swap(build(family)), 3, alpha=5, modules=["q_proj"]))
    save_adapter(model, tmp_path, by_expert=True)
    hf.save_pretrained(model, tmp_path / "merged")
    stored, config = (
        load_file(tmp_path / "adapter_model.safetensors"),
        json.loads((tmp_path / "adapter_config.json").read_text()),
    )
    (experts, names), own = NAMES[family], NAMES[family][0].replace("block_sparse_moe", "mlp")
    assert config["target_modules"] == sorted([*names, "q_proj"])
    assert len(stored) == 2 * 2 * (8 * 3 + 1)

    before, after = build(family).state_dict(), hf.from_pretrained(tmp_path / "merged").state_dict()
    gate_up, down = (
        (after[key] - before[key])[5] for key in (f"model.layers.1.{own}.{n}_proj" for n in ("gate_up", "down"))
    )
    gate_up, down = (gate_up.T, down.T) if family in ("gpt_oss", "llama4_text") else (gate_up, down)
    for name, want in zip(
        names, (*((gate_up[::2], gate_up[1::2]) if family == "gpt_oss" else gate_up.chunk(2)), down), strict=True
    ):
        a, b = (stored[f"base_model.model.model.layers.1.{experts}.5.{name}.lora_{factor}.weight"] for factor in "AB")
        assert relative_error(config["lora_alpha"] / config["r"] * b @ a, want) < 1e-4
    assert relative_error(logits(load_adapter(hf.swap(build(family)), tmp_path).eval()), logits(model.eval())) < 1e-5

    # As other trainers write it, the gate and the up projection have an A each. Here it is the same update.
    for key in [key for key in stored if f".{names[1]}.lora_" in key]:
        stored[key] = stored[key] * (2 if "lora_A" in key else 0.5)
    save_file(stored, tmp_path / "adapter_model.safetensors")
    wider = load_adapter(hf.swap(build(family)), tmp_path).eval()
    assert max(update.rank for update in find_updates(wider).values()) == 6
    assert torch.allclose(logits(wider), logits(model), atol=1e-5)
