"""Swapped models: beside PEFT's LoRA, and to and from stock PEFT."""

import copy
import json

import pytest
import torch
import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401  (once, before ranks fork)
from transformers import AutoModelForCausalLM

from moe_layer import add_lora, hf
from moe_layer.cli import main
from moe_layer.core import boxes
from moe_layer.lora import load_adapter, save_adapter
from tests.hf.tiny import FAMILIES, assert_match, batch, build, step
from tests.lora.adapted import as_if_trained
from tests.oracle import relative_error
from tests.ranks import run_ranks
from tests.tiers import slow_but

peft = pytest.importorskip("peft")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
LAYOUTS = ("qwen3_moe", "llama4_text", "gpt_oss")  # one of each way to store experts
every_family = pytest.mark.parametrize("family", slow_but(FAMILIES, *LAYOUTS))


@torch.no_grad()
def logits(model):
    return model.eval()(batch()["input_ids"]).logits


def assert_same_logits(got, want, family="qwen3_moe"):
    assert relative_error(logits(got), logits(want)) < 1e-5
    assert relative_error(logits(build(family)), logits(want)) > 0.05


def under_peft(model, **settings):
    torch.manual_seed(3)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "init_lora_weights": False, **settings}))


def swapped(family="qwen3_moe", **overrides):
    return hf.swap(build(family), **overrides)


@every_family
def test_an_adapter_or_merged_weights_give_the_same_logits_in_stock_code(family, tmp_path, monkeypatch):
    monkeypatch.setattr(boxes, "CHUNK_ELEMENTS", 700)
    model = as_if_trained(add_lora(swapped(family), 3, alpha=5, dropout=0.1, modules=["self_attn"]))
    save_adapter(model, tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(build(family), tmp_path / "adapter"), model, family)
    assert_same_logits(load_adapter(swapped(family), tmp_path / "adapter"), model, family)
    hf.save_pretrained(model, tmp_path / "merged")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), model, family)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", LAYOUTS)
def test_the_router_the_embedding_and_the_head_take_adapters(family, tied, tmp_path):
    def stock():
        return build(family, tie_word_embeddings=tied)

    model = add_lora(hf.swap(stock()), 3, alpha=5, modules=["router", "embed_tokens", "lm_head"])
    assert torch.equal(logits(model), logits(hf.swap(stock())))
    grads = step(as_if_trained(model, std=0.02).train(), batch())
    for factor in (".lora.a", ".lora.b", "embedding_A.default", "embedding_B.default", "lm_head.lora_A.default.weight"):
        assert any(key.endswith(factor) and grad.any() for key, grad in grads.items()), factor
    save_adapter(model, tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(stock(), tmp_path / "adapter"), model, family)
    assert_same_logits(load_adapter(hf.swap(stock()), tmp_path / "adapter"), model, family)
    hf.save_pretrained(model, tmp_path / "merged")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), model, family)


def test_all_linear_means_every_linear_layer_but_the_head():
    model = add_lora(swapped("qwen2_moe"), modules="all-linear")
    adapted = {name.split(".")[-2] for name, _ in model.named_modules() if name.endswith(".lora_A")}
    assert adapted == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")} | {"shared_expert_gate"}


def test_shared_experts_may_be_adapted_although_their_names_are_the_experts(tmp_path):
    names = ["gate_proj", "up_proj", "down_proj"]
    model = as_if_trained(add_lora(swapped("deepseek_v3"), 1, modules=names))
    assert any("shared_experts.down_proj.lora_A" in key for key in step(model, batch()))
    save_adapter(model, tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(build("deepseek_v3"), tmp_path), model, "deepseek_v3")


STOCK_ADAPTERS = {
    "both stacks": ("gpt_oss", {"target_modules": [], "target_parameters": STACKS}),
    "gate_up_proj alone": ("llama4_text", {"target_modules": [], "target_parameters": STACKS[:1]}),
    "down_proj alone": ("qwen3_moe", {"target_modules": [], "target_parameters": STACKS[1:], "use_rslora": True}),
    "usual names": ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "attention alone": ("qwen3_moe", {"target_modules": ["v_proj", "o_proj"], "alpha_pattern": {"o_proj": 3}}),
}


@pytest.mark.parametrize(("family", "settings"), STOCK_ADAPTERS.values(), ids=STOCK_ADAPTERS)
def test_an_adapter_from_stock_peft_loads_and_trains_on(family, settings, tmp_path):
    stock = under_peft(build(family), **settings)
    stock.save_pretrained(tmp_path)
    model = load_adapter(swapped(family), tmp_path)
    assert_same_logits(model, stock, family)
    assert all(grad.any() for key, grad in step(model.train(), batch()).items() if key.endswith("_b"))

    modules = ["self_attn"] if settings["target_modules"] else []
    wider = as_if_trained(add_lora(swapped(family), 7, alpha=3, modules=modules))
    assert_same_logits(load_adapter(wider, tmp_path), stock, family)


def test_beside_a_peft_model_gradients_are_those_of_target_parameters(tmp_path):
    model = as_if_trained(add_lora(under_peft(swapped(), target_modules=["q_proj"], lora_alpha=5), 3))
    model.save_pretrained(tmp_path)
    stock = peft.PeftModel.from_pretrained(build("qwen3_moe"), tmp_path, is_trainable=True)
    got, want = step(model, batch()), step(stock, batch())
    for key in [key for key in got if ".lora." in key]:
        owner, factor = key.split(".lora.")
        inner = ".base_layer" if factor.startswith("up") else ""
        grad = got.pop(key)
        grad = grad.flatten(0, 1) if factor.endswith("a") else grad.permute(1, 2, 0).flatten(1)
        got[f"{owner}{inner}.lora_{factor[-1].upper()}.default.weight"] = grad
    assert_match(got, want)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_disabling_a_peft_models_adapter_disables_the_experts_too(dropout):
    model = as_if_trained(add_lora(under_peft(swapped(), target_modules=["q_proj"]), 3, dropout=dropout))
    adapted, base = logits(model), logits(build("qwen3_moe"))
    with model.disable_adapter():
        with model.disable_adapter():
            pass
        assert relative_error(logits(model), base) < 1e-5
        assert relative_error(model.train()(batch()["input_ids"]).logits, base) < 1e-5
    assert logits(model).equal(adapted)
    assert relative_error(adapted, base) > 0.05


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_peft_model_merges_and_unloads_the_experts_adapters_too(family, tmp_path):
    model = as_if_trained(add_lora(under_peft(swapped(family), target_modules=["q_proj"]), 3, alpha=5))
    assert relative_error(logits(copy.deepcopy(model).unload()), logits(build(family))) < 1e-5
    merged = copy.deepcopy(model).merge_and_unload()
    assert merged.state_dict().keys() == build(family).state_dict().keys()
    merged.save_pretrained(tmp_path)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path), model, family)


def test_packed_experts_are_not_merged_in_place(tmp_path):
    build("qwen3_moe", hidden_size=64, moe_intermediate_size=64).save_pretrained(tmp_path)
    model = add_lora(under_peft(hf.from_pretrained(tmp_path, quantize="nf4"), target_modules=["q_proj"]), 3)
    keys = model.state_dict().keys()
    with pytest.raises(ValueError, match=r"hf\.save_pretrained"):
        model.merge_and_unload()
    assert model.state_dict().keys() == keys


def test_trainer_saves_and_restores_the_experts_adapters_of_a_peft_model(tmp_path):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    def train(folder, resume=None):
        model = add_lora(under_peft(swapped(), target_modules=["q_proj"], task_type="CAUSAL_LM"), 2)
        options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.02, "use_cpu": True, "report_to": []}
        rows = [{key: value[row] for key, value in batch().items()} for row in range(2)]
        Trainer(model, TrainingArguments(str(tmp_path / folder), **options), train_dataset=rows).train(resume)
        return model.state_dict()

    unbroken = train("first")
    assert all(value.any() for key, value in unbroken.items() if ".lora." in key)
    assert_match(train("second", str(tmp_path / "first/checkpoint-1")), unbroken)


def test_a_wrong_order_of_calls_names_the_remedy():
    with pytest.raises(ValueError, match="get_peft_model first"):
        step(under_peft(add_lora(swapped()), target_modules=["q_proj"]), batch())
    with pytest.raises(ValueError, match="leave them out of its target_parameters"):
        add_lora(under_peft(swapped(), target_modules=[], target_parameters=STACKS))
    with pytest.raises(ValueError, match=r"routers \(embed_tokens, gate, k_proj.*got 'query'"):
        add_lora(swapped(), modules=["query"])


def test_saving_refuses_to_lose_anything(tmp_path):
    model = add_lora(swapped())
    model.model.layers[0].mlp.gate.weight.requires_grad_()
    for refused, cause in (
        (swapped(), "no adapter"),
        (model, "gate.weight"),
        (add_lora(swapped(bias_update_rate=0.1)), "selection bias"),
        (add_lora(under_peft(swapped(), target_modules=["q_proj"], use_dora=True)), "q_proj"),
    ):
        with pytest.raises(ValueError, match=cause):
            save_adapter(refused, tmp_path)
    assert not any(tmp_path.iterdir())


def test_an_adapter_that_does_not_fit_changes_nothing(tmp_path):
    def refuse(cause, model):
        before = {key: value.clone() for key, value in model.state_dict().items()}
        with pytest.raises(ValueError, match=cause):
            load_adapter(model, tmp_path)
        assert_match(model.state_dict(), before, 0)

    refuse("found no adapter_config.json", swapped())
    save_adapter(as_if_trained(add_lora(swapped(), 4)), tmp_path)
    refuse("has rank 4 .* has rank 2", as_if_trained(add_lora(swapped(), 2)))
    refuse("not 4 experts", hf.swap(build("qwen3_moe", num_experts=4)))
    refuse("of shape", hf.swap(build("qwen3_moe", moe_intermediate_size=16)))
    refuse("holds model.layers.1", hf.swap(build("qwen3_moe", num_hidden_layers=1)))
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    refuse("only plain LoRA", swapped())
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut")
    refuse("damaged", swapped())


def load_adapt_and_save(folder):
    settings = {"rank": 3, "alpha": 5, "modules": ["q_proj"]}
    model = hf.from_pretrained(folder / "base", ep_size=2, lora=settings)
    fresh = logits(model)
    save_adapter(as_if_trained(model), folder / "adapter")
    hf.save_pretrained(model, folder / "merged")
    again = load_adapter(hf.from_pretrained(folder / "base", ep_size=2), folder / "adapter")
    assert relative_error(logits(again), logits(model)) < 1e-6
    with pytest.raises(ValueError, match="lm_head lies outside the decoder layers"):
        add_lora(hf.from_pretrained(folder / "base", ep_size=2), modules=["lm_head"])
    return fresh, logits(model)


def test_a_model_that_was_loaded_in_shards_exports_both_ways(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path / "base")
    (fresh, trained), _ = run_ranks(load_adapt_and_save, 2, tmp_path)
    assert relative_error(fresh, logits(build("qwen3_moe"))) < 1e-5 < 0.05 < relative_error(fresh, trained)
    assert relative_error(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")), trained) < 1e-5
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), trained) < 1e-5


def test_the_benchmark_checks_every_contender(tmp_path):
    options = ["--workloads=tiny", "--rank=8", "--dropout=0.1", "--rounds=1", "--steps=1"]
    assert main(["bench", "lora", *options, f"--json={tmp_path / 'out.json'}"]) == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert len(results) == 4
    assert all(row["ms"] > 0 and 0 < row["error"] < 0.02 for row in results)
