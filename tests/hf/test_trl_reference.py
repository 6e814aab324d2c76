"""The reference of DPO and its kin is the model as it started, and not what its folder would load as."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from moe_layer import MoEConfig, MoELayer, hf, reuse_fp8_weights
from moe_layer.hf.trainers.reference import Reference
from tests.hf import tiny
from tests.hf.test_trainers_engines import settings_of
from tests.hf.test_trl import CONFIGS, LORA, TRAINERS, assert_same_run, datasets, inputs_of, train_model
from tests.parallel.harness import needs_deepspeed
from tests.ranks import run_ranks
from tests.tiers import slow_but


@pytest.fixture
def folder(tmp_path):
    """Both bases have the same weights, and the one under `stock` routes as ours is told to."""
    for path, top_k in ((tmp_path, 2), (tmp_path / "stock", 3)):
        model = tiny.build("qwen3_moe", eos_token_id=1, router_aux_loss_coef=0.0, num_experts_per_tok=top_k)
        model.save_pretrained(path / "base")
    return tmp_path


def with_other_routing(kind, folder, settings):
    stock = AutoModelForCausalLM.from_pretrained(folder / "stock/base", experts_implementation="eager")
    models = hf.from_pretrained(folder / "base", top_k=3), stock
    for model in models:
        model.model.embed_tokens.requires_grad_(False)  # A reference that is synchronised must hold it all the same.
    return [train_model(model, kind, folder, "run", save_strategy="no", **settings) for model in models]


SETTINGS = {
    "synchronised": {"sync_ref_model": True, "ref_model_sync_steps": 2},
    "fp32 head": {"cast_lm_head_to_fp32": True},
}
RUNS = ["dpo", "grpo", "kto", "rloo", "dpo, synchronised", "grpo, fp32 head"]


@pytest.mark.parametrize("run", slow_but(RUNS, "dpo"))
def test_it_routes_as_the_model_does(run, folder):
    kind, _, name = run.partition(", ")
    ((got, want),) = run_ranks(with_other_routing, 1, kind, folder, SETTINGS.get(name, {}), init_group=False)
    if kind == "dpo":  # The first step's rewards are all zero, and in the stock run rounding breaks those ties.
        want["rewards/accuracies"][0] = 0
    assert_same_run(got, want)


def test_an_adapted_models_head_cannot_be_cast(folder):
    with pytest.raises(ValueError, match="cast_lm_head_to_fp32 cannot cast the reference"):
        train_model(model_of("adapted", folder), "grpo", folder, "run", cast_lm_head_to_fp32=True)


def precomputed(folder, **options):
    """The pairs are in a file, beside which TRL caches what the reference gives them."""
    args = CONFIGS["dpo"](folder / "run", use_cpu=True, bf16=False, report_to=[], precompute_ref_log_probs=True)
    given = {"train_dataset": datasets.load_from_disk(folder / "pairs"), "processing_class": tiny.tokenizer()}
    trainer = TRAINERS["dpo"](hf.from_pretrained(folder / "base", **options), args=args, **given)
    return list(trainer.train_dataset["ref_chosen_logps"])


@pytest.mark.slow
def test_cached_log_probs_are_those_of_this_routing_whole_or_sharded(folder):
    inputs_of("dpo")["eval_dataset"].save_to_disk(folder / "pairs")
    stored, whole = (precomputed(folder, top_k=top_k) for top_k in (2, 3))
    assert whole != pytest.approx(stored, abs=1e-3)
    assert run_ranks(partial(precomputed, top_k=3, ep_size=2), 2, folder)[0] == pytest.approx(whole, abs=1e-4)


def drift_of_the_reference(folder, is_wrapped):
    """The policy's rewards with nothing learnt but the selection biases."""
    config = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = hf.from_pretrained(folder / "base", bias_update_rate=0.1)
    model, given = (get_peft_model(model, config), {}) if is_wrapped else (model, {"peft_config": config})
    settings = {"max_steps": 3, "logging_steps": 1, "learning_rate": 0.0, "save_strategy": "no", "bf16": False}
    args = CONFIGS["dpo"](str(folder / "run"), use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    (trainer := TRAINERS["dpo"](model=model, args=args, **given, **inputs_of("dpo"))).train()
    return [abs(entry["rewards/chosen"]) for entry in trainer.state.log_history[:3]]


@pytest.mark.slow
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_beside_pefts_adapters_it_keeps_its_first_selection_biases(is_wrapped, folder):
    first, *later = run_ranks(drift_of_the_reference, 1, folder, is_wrapped, init_group=False)[0]
    assert first < 1e-5 < 1e-4 < min(later)


@pytest.mark.parametrize("cache", [reuse_fp8_weights, lambda _: torch.autocast("cpu")], ids=["fp8", "autocast"])
def test_it_shares_no_rounded_weights_with_the_model(cache):
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), MoELayer(MoEConfig(128, 128, 4, 2, fp8=True, init_std=0.1)))
    model.config, x = None, torch.randn(9, 128)
    reference = Reference(model)
    with cache(model):
        at_first = model(x)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    with cache(model):
        trained = model(x)
        for _ in range(2):
            assert reference(x).equal(at_first)
            assert model(x).equal(trained)


def model_of(variant, folder):
    if variant != "by hand":
        return hf.from_pretrained(folder / "base", top_k=3, lora=LORA if variant == "adapted" else None)
    model = AutoModelForCausalLM.from_config(tiny.config_of("llama", eos_token_id=1))
    for layer in model.model.layers:
        layer.mlp = MoELayer(MoEConfig(tiny.H, tiny.I, tiny.E, tiny.K))
    return model


def dpo_under(engine, variant, folder):
    settings = {"save_strategy": "no", "optim": "adamw_torch"}
    if engine is None:
        settings["ddp_find_unused_parameters"] = False
    elif engine == "compile":
        settings |= {"ddp_find_unused_parameters": False, "torch_compile": True, "torch_compile_backend": "aot_eager"}
    else:
        settings |= settings_of(engine)
    torch.manual_seed(0)
    return train_model(model_of(variant, folder), "dpo", folder, "run", **settings)


CASES = [(engine, variant) for engine in ("zero 2", "zero 3", "fsdp", "compile") for variant in ("swapped", "by hand")]


@needs_deepspeed
@pytest.mark.slow
@pytest.mark.parametrize(("engine", "variant"), [*CASES, ("zero 2", "adapted"), ("compile", "adapted")])
def test_it_stays_as_it_started_under_trainers_own_engines(engine, variant, folder):
    got, want = (run_ranks(dpo_under, 2, each, variant, folder)[0] for each in (engine, None))
    assert abs(got["rewards/margins"][0]) < 1e-5 < 1e-3 < got["rewards/margins"][-1]
    assert_same_run(got, {key: want[key] for key in ("loss", "grad_norm", "rewards/margins", "eval_loss")})


def built_under_zero_3(variant, folder):
    args = CONFIGS["dpo"](str(folder / "run"), bf16=False, report_to=[], **settings_of("zero 3"))
    if variant == "partitioned":
        model = model_of("by hand", folder)  # transformers partitions it as it builds it, since the arguments exist.
    else:
        model = hf.from_pretrained(folder / "base", bias_update_rate=0.1)
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="first state cannot be kept as the reference"):
        TRAINERS["dpo"](model=model, args=args, **inputs_of("dpo"))


@needs_deepspeed
@pytest.mark.slow
@pytest.mark.parametrize("variant", ["partitioned", "adapted and balanced"])
def test_where_zero_3_rules_it_out_the_trainer_is_refused(variant, folder):
    run_ranks(built_under_zero_3, 2, variant, folder)
