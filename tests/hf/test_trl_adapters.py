"""TRL on models that PEFT, vLLM or plain transformers cannot take as they are."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from moe_layer import hf, parallelize
from moe_layer.lora.updates import find_updates
from tests.hf.test_saving import by_hand
from tests.hf.test_trl import CONFIGS, TRAINERS, inputs_of, train_model
from tests.hf.tiny import batch, build
from tests.oracle import relative_error
from tests.quantised.published import publish
from tests.ranks import run_ranks
from tests.tiers import slow_but

peft = pytest.importorskip("peft")

TARGETS = {"attention": ["q_proj", "o_proj"], "everything": "all-linear"}


def train(kind, folder, targets, is_ours):
    """Ours takes a `peft_config`. The same adapters are then given to a model before it is sharded."""
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=TARGETS[targets], task_type="CAUSAL_LM")
    modules = ["all-linear"] if targets == "everything" else TARGETS[targets]
    lora = {"rank": 2, "alpha": 4, "modules": modules, "experts": targets == "everything"}
    torch.manual_seed(42)
    model = hf.from_pretrained(folder / "base", ep_size=2, lora=None if is_ours else lora)
    settings = {"max_steps": 2, "save_strategy": "no", "learning_rate": 0.02, "logging_steps": 1, "bf16": False}
    args = CONFIGS[kind](str(folder / str(is_ours)), use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    trainer = TRAINERS[kind](model=model, args=args, peft_config=config if is_ours else None, **inputs_of(kind))
    trainer.train()
    trainer.save_model()
    with torch.no_grad():
        return model.eval()(batch()["input_ids"]).logits, len(find_updates(model))


@pytest.mark.parametrize(
    ("kind", "targets"), slow_but([("sft", "attention"), ("dpo", "everything")], ("sft", "attention"))
)
def test_a_peft_config_adapts_a_sharded_model_and_its_adapter_is_saved(kind, targets, tmp_path):
    build("qwen3_moe", eos_token_id=1, router_aux_loss_coef=0.0).save_pretrained(tmp_path / "base")
    (got, adapted), (want, _) = (run_ranks(train, 2, kind, tmp_path, targets, ours)[0] for ours in (True, False))
    assert adapted == 2 * (2 if targets == "attention" else 6)
    assert relative_error(got, want) < 1e-4
    stock, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), batch()["input_ids"]
    assert relative_error(stock(ids).logits, got) > 0.01
    assert relative_error(peft.PeftModel.from_pretrained(stock, tmp_path / "True")(ids).logits, got) < 1e-5


@pytest.mark.parametrize("options", [{"lora": {}}, {"dequantize": True}], ids=str)
def test_vllm_is_not_started_on_quantised_files(options, tmp_path):
    publish(tmp_path, "fp8")
    args = CONFIGS["grpo"](str(tmp_path), use_cpu=True, bf16=False, use_vllm=True, report_to=[])
    with pytest.raises(ValueError, match="would start vLLM on the quantised files"):
        TRAINERS["grpo"](model=hf.from_pretrained(tmp_path / "quantised", **options), args=args, **inputs_of("grpo"))


def by_hand_under(kind, folder, ep_size, name, resume):
    torch.manual_seed(0)
    model = by_hand(folder / "base")
    model = model if ep_size is None else parallelize(model, ep_size=ep_size)
    log = train_model(model, kind, folder, name, resume)
    with torch.no_grad():
        return log["loss"], model.eval()(batch()["input_ids"]).logits


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ep_size"), [("sft", None), ("dpo", None), ("sft", 2)])
def test_layers_placed_by_hand_checkpoint_and_resume(kind, ep_size, tmp_path):
    build("llama", eos_token_id=1).save_pretrained(tmp_path / "base")
    (want, trained), (got, _) = (
        run_ranks(by_hand_under, ep_size or 1, kind, tmp_path, ep_size, *run)[0]
        for run in (("whole", None), ("parts", "whole/checkpoint-2"))
    )
    assert got == pytest.approx(want, rel=1e-5)
    if kind == "dpo":  # the reference is the model at its start, so no answer is preferred yet
        assert want[0] == pytest.approx(math.log(2))
    assert relative_error(hf.from_pretrained(tmp_path / "parts")(batch()["input_ids"]).logits, trained) < 1e-5
