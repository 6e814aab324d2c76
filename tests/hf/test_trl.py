"""`Trainer` and TRL's trainers on a sharded model, against the stock model under DDP on the same ranks."""

import re

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, TrainerCallback

from moe_layer import add_lora, hf, routing_stats
from moe_layer.hf.modeling import training
from moe_layer.hf.trainers import trainer
from moe_layer.nn import balance
from tests.hf.tiny import assert_match, build, tokenizer
from tests.oracle import relative_error
from tests.ranks import run_ranks
from tests.tiers import slow_but

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
TRAINERS = {name.lower(): getattr(trl, f"{name}Trainer") for name in ("SFT", "DPO", "GRPO", "KTO", "RLOO")}
CONFIGS = {name: getattr(trl, f"{name.upper()}Config") for name in TRAINERS}
TRAINERS["plain"], CONFIGS["plain"] = transformers.Trainer, transformers.TrainingArguments
GENERATING = ("grpo", "rloo")
WORDS = [f"{'ab' * (n % 5)} word {n * n}" for n in range(32)]
# Times, our own metrics, and totals that start again with a resumed process.
UNREPEATABLE = "time|per_s|flo[ps]|mfu|memory|^comm/|^routing/|^train_loss|num_tokens"
LORA = {"rank": 2, "modules": ["self_attn"]}


def reward(completions, **_):
    return [sum(map(ord, text)) % 8 / 8 for text in completions]


def answers(kind, is_good):
    if kind == "kto":
        return {"completion": " yes" if is_good else " no way", "label": is_good}
    return {"sft": {"completion": " yes"}, "dpo": {"chosen": " yes", "rejected": " no way"}}.get(kind, {})


def inputs_of(kind):
    tokens = tokenizer()
    if kind == "plain":
        rows = [{"input_ids": tokens(word).input_ids} for word in WORDS]
        more = {"data_collator": transformers.DataCollatorForLanguageModeling(tokens, mlm=False)}
    else:
        rows = [{"prompt": word, **answers(kind, is_good=n % 2 == 0)} for n, word in enumerate(WORDS)]
        more = {"reward_funcs": reward} if kind in GENERATING else {}
    table = datasets.Dataset.from_list(rows)
    return {"train_dataset": table, "eval_dataset": table.select(range(8)), "processing_class": tokens, **more}


def train(kind, folder, name, options, resume=None, callbacks=None, **settings):
    """`options` are those of `hf.from_pretrained`, or None for the stock model."""
    if options is None:
        model = AutoModelForCausalLM.from_pretrained(folder / "base", experts_implementation="eager")
        settings["ddp_find_unused_parameters"] = False
    else:
        model = hf.from_pretrained(folder / "base", **options)
    return train_model(model, kind, folder, name, resume, callbacks, **settings)


def train_model(model, kind, folder, name, resume=None, callbacks=None, **settings):
    if kind in GENERATING:
        settings |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
    if kind in GENERATING and settings.get("bf16"):  # sampled so evenly that rounding cannot change a completion
        settings["generation_kwargs"] = {"temperature": 1e5, "top_k": 0}
    settings = {"max_steps": 4, "save_steps": 2, "eval_steps": 4, "eval_strategy": "steps"} | settings
    settings |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
    settings = {"learning_rate": 0.1, "adam_epsilon": 1.0, "max_grad_norm": 0.5, "logging_steps": 1} | settings
    settings = {"use_cpu": True, "bf16": False} | settings
    args = CONFIGS[kind](str(folder / name), report_to=[], disable_tqdm=True, **settings)
    job = TRAINERS[kind](model=model, args=args, callbacks=callbacks, **inputs_of(kind))
    job.train(resume and str(folder / resume))
    job.save_model()
    history = job.state.log_history
    keys = {key for entry in history for key in entry if not re.search(UNREPEATABLE, key)}
    return {key: [entry[key] for entry in history if key in entry] for key in keys}


def assert_same_run(got, want, rel=2e-4, abs=2e-6):
    """In everything that the other run logged."""
    for key, values in want.items():
        assert got[key] == pytest.approx(values, rel=rel, abs=abs, nan_ok=True), (key, got[key], values)
    assert all(norm > 0 for norm in want["grad_norm"])


def weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.fixture
def folder(tmp_path):
    build("qwen3_moe", eos_token_id=1, router_aux_loss_coef=0.0).save_pretrained(tmp_path / "base")
    return tmp_path


def on_two_ranks(*args):
    return run_ranks(train, 2, *args)[0]


@pytest.mark.parametrize("kind", slow_but(TRAINERS, "plain", "sft", "dpo", "grpo"))
def test_it_trains_saves_and_resumes_as_the_stock_model_does(kind, folder):
    want = on_two_ranks(kind, folder, "stock", None)
    assert_same_run(on_two_ranks(kind, folder, "ours", {"ep_size": 2}), want)
    assert_match(weights(folder / "ours"), weights(folder / "stock"))
    assert_same_run(on_two_ranks(kind, folder, "resumed", {"ep_size": 1}, "ours/checkpoint-2"), want)


@pytest.mark.parametrize("kind", slow_but(TRAINERS, "dpo"))
def test_adapters_train_as_on_a_whole_model_and_resume(kind, folder):
    want = on_two_ranks(kind, folder, "whole", {"lora": LORA})
    options = {"lora": LORA, "ep_size": 2}
    assert_same_run(on_two_ranks(kind, folder, "ours", options), want)
    assert_same_run(on_two_ranks(kind, folder, "resumed", options, "ours/checkpoint-2"), want)
    base, saved = weights(folder / "base"), weights(folder / "whole")
    assert_match(weights(folder / "resumed"), saved)
    for key in base:
        is_adapted = ".experts." in key or key.endswith("_proj.weight")
        assert (0 < relative_error(saved[key], base[key]) < 0.1) if is_adapted else saved[key].equal(base[key]), key


def under_peft(kind, folder, is_ours):
    """Stock PEFT starts from the adapter that ours saved, in which it finds the experts under `target_parameters`."""
    import peft

    if is_ours:
        config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
        model = add_lora(peft.get_peft_model(hf.from_pretrained(folder / "base"), config), 2)
        model.save_pretrained(folder / "start")
    else:
        stock = AutoModelForCausalLM.from_pretrained(folder / "base", experts_implementation="eager")
        model = peft.PeftModel.from_pretrained(stock, folder / "start", is_trainable=True)
    return train_model(model, kind, folder, str(is_ours), save_strategy="no")


@pytest.mark.parametrize("kind", slow_but(["dpo", "grpo", "kto", "rloo"], "dpo"))
def test_the_reference_of_a_peft_model_lacks_what_the_experts_learn(kind, folder):
    got, want = (run_ranks(under_peft, 1, kind, folder, is_ours)[0] for is_ours in (True, False))
    assert_same_run(got, want)


class RouterGradient(TrainerCallback):
    def __init__(self, path):
        self.path = path

    def on_pre_optimizer_step(self, args, state, control, model=None, **_):
        gradient = model.model.layers[1].mlp.gate.weight.grad.full_tensor()
        assert routing_stats(model)
        if state.is_world_process_zero:
            torch.save(gradient, self.path)


def balanced_step(kind, folder, weight):
    """The weights with which the micro-batches' balance losses were added."""
    shares, original = [], balance.with_aux_loss

    def noting(loss, model, weight):
        shares.append(float(weight))
        return original(loss, model, weight=weight)

    trainer.with_aux_loss = training.with_aux_loss = noting
    callbacks, settings = [RouterGradient(folder / f"{weight}.pt")], {"max_steps": 1, "eval_strategy": "no"}
    train(kind, folder, "run", {"ep_size": 2, "aux_loss_weight": weight}, None, callbacks, **settings)
    return shares


@pytest.mark.parametrize("kind", slow_but(TRAINERS, "sft", "dpo"))
def test_the_balance_loss_reaches_the_router_once(kind, folder):
    _, (first, second) = (run_ranks(balanced_step, 2, kind, folder, weight) for weight in (0.0, 1.0))
    assert (len(first), sum(first + second) / 2) == (2, pytest.approx(1))
    assert relative_error(torch.load(folder / "1.0.pt"), torch.load(folder / "0.0.pt")) > 0.05
