"""What the fast path adds under `Trainer` and TRL, and that on a GPU it still gives the stock model's runs."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from moe_layer import MoEConfig, MoELayer, hf, routing_stats
from moe_layer.hf.fast.optimizing import fast_decoder_of
from moe_layer.hf.trainers import trl_head
from moe_layer.parallel.dispatch.fixed import FixedDispatcher
from tests.hf import tiny
from tests.hf.test_trl import CONFIGS, TRAINERS, assert_same_run, inputs_of, train, train_model
from tests.ranks import run_ranks
from tests.spies import before
from tests.tiers import slow_but


@pytest.fixture
def folder(tmp_path):
    """Its config asks for transformers' load-balancing loss, as published ones do."""
    tiny.build("qwen3_moe", eos_token_id=1, router_aux_loss_coef=0.02).save_pretrained(tmp_path / "base")
    return tmp_path


def trainer_of(model, folder, kind="plain", trainer_class=None, **settings):
    settings = {"max_steps": 2, "logging_steps": 2, "save_strategy": "no", "bf16": False, "report_to": []} | settings
    args = CONFIGS[kind](str(folder / "out"), use_cpu=True, disable_tqdm=True, **settings)
    return (trainer_class or TRAINERS[kind])(model=model, args=args, **inputs_of(kind))


def beside_the_stock_model(kind, folder):
    scored = []
    before(trl_head, "linear_log_probs", lambda *_, **__: scored.append(None))
    want, got = (
        train(kind, folder, name, options, save_strategy="no") for name, options in (("stock", None), ("ours", {}))
    )
    return got, want, len(scored)


@pytest.mark.parametrize("kind", slow_but(TRAINERS, "sft"))
def test_one_process_logs_what_the_stock_model_does(kind, folder):
    ((got, want, scored),) = run_ranks(beside_the_stock_model, 1, kind, folder, init_group=False)
    assert_same_run(got, want)
    assert (scored > 0) == (kind != "plain")


def test_the_log_gains_throughput_and_routing_and_wandb_gets_the_dashboards_names(folder, monkeypatch):
    rows = []
    monkeypatch.setitem(
        sys.modules, "wandb", SimpleNamespace(run=SimpleNamespace(log=lambda row, commit: rows.append(row)))
    )
    trainer = trainer_of(hf.from_pretrained(folder / "base"), folder, per_device_train_batch_size=16)
    trainer.args.report_to = ["wandb"]
    trainer.train()
    logged, tokens = trainer.state.log_history[0], sum(len(row) for row in trainer.train_dataset["input_ids"])
    assert logged["tokens_per_s"] * logged["time/step_ms"] / 1000 == pytest.approx(tokens / 2, rel=1e-3)
    assert logged["routing/imbalance"] > 1
    assert (rows[0]["loss"], rows[0]["lr"]) == (logged["loss"], logged["learning_rate"])
    assert "layer_imbalance/01" in rows[0].keys() - logged.keys()
    assert trainer.args.logging_nan_inf_filter


def test_the_padding_of_packed_sequences_is_not_counted_as_throughput(folder):
    settings = {"packing": True, "max_length": 40, "pad_to_multiple_of": 128, "per_device_train_batch_size": 64}
    trainer = trainer_of(hf.from_pretrained(folder / "base"), folder, "sft", **settings)
    trainer.train()
    logged, tokens = trainer.state.log_history[0], sum(len(row) for row in trainer.train_dataset["input_ids"])
    assert logged["tokens_per_s"] * logged["time/step_ms"] / 1000 == pytest.approx(tokens, rel=1e-3)


def test_the_switch_turns_it_off_and_on_again(folder):
    model, shapes = hf.from_pretrained(folder / "base"), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: shapes.append(len(args[0])))
    for is_on in (False, True, False):
        trainer = trainer_of(model, folder, "sft", max_steps=1, gradient_checkpointing=is_on)
        trainer.moe_fast_path = is_on
        trainer.train()
    assert shapes in ([8, 1, 8], [8, 1, 8, 8])  # transformers 5.17's own checkpointing repeats a layer's hooks


def test_a_loss_of_the_users_own_reads_the_logits(folder):
    class Smoothed(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return outputs.loss + outputs.logits[inputs["attention_mask"].bool()].square().mean()

    models = hf.from_pretrained(folder / "base"), AutoModelForCausalLM.from_pretrained(folder / "base")
    for model in models:
        trainer_of(model, folder, trainer_class=Smoothed, optim="sgd", learning_rate=0.5).train()
    assert fast_decoder_of(models[0]).is_enabled
    tiny.assert_match(*(model.state_dict() for model in models))


def placed_by_hand(kind, folder, ep_size):
    """A script that never imports `moe_layer.hf` does just this."""
    import moe_layer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny.config_of("llama", eos_token_id=1))
    config = MoEConfig(tiny.H, tiny.I, tiny.E, tiny.K, aux_loss_weight=0.1, bias_update_rate=0.01)
    for layer in model.model.layers:
        layer.mlp = MoELayer(config)
    if ep_size:
        moe_layer.parallelize(model, ep_size=ep_size)
    settings = {} if ep_size else {"ddp_find_unused_parameters": False}
    log = train_model(model, kind, folder, str(ep_size), save_strategy="no", **settings)
    stats = next(iter(routing_stats(model).values()))
    return log, model.model.layers[0].mlp.router.selection_bias, int(stats.tokens)


@pytest.mark.parametrize("kind", slow_but(["plain", "sft"], "plain"))
def test_layers_placed_by_hand_train_and_balance_whole_or_sharded(kind, folder):
    (want, bias, tokens), (got, sharded_bias, _) = (
        run_ranks(placed_by_hand, 2, kind, folder, ep)[0] for ep in (None, 2)
    )
    assert_same_run(got, want)
    assert bias.any()
    assert bias.equal(sharded_bias)
    assert 0 < tokens < 8 * 22, "padding is not counted"


def in_bf16(kind, folder, name, options, resume=None):
    settings = {"use_cpu": False, "bf16": True, "learning_rate": 0.02}
    if options is None:
        # These two log differences between two models' sums, in which the stock run's own rounding would count twice.
        settings["bf16"] = kind not in ("dpo", "kto")
        return train(kind, folder, name, None, **settings), None
    model = hf.from_pretrained(folder / "base", **options)
    log = train_model(model, kind, folder, name, resume, **settings)
    dispatcher = model.model.layers[0].mlp.experts.dispatcher
    return log, (fast_decoder_of(model).layers.compiles_whole, isinstance(dispatcher, FixedDispatcher))


def three_runs_of_each(kinds, folder, options):
    """In one process, since all of them share the compiled layers."""
    for kind in kinds:
        (want, _), (got, how) = in_bf16(kind, folder, f"stock-{kind}", None), in_bf16(kind, folder, kind, options)
        assert how == (True, bool(options))
        resumed, _ = in_bf16(kind, folder, f"resumed-{kind}", options, f"{kind}/checkpoint-2")
        # In bf16 a near tie may fall either way, and these count so few tokens or pairs that one of them shows.
        want = {key: values for key, values in want.items() if "accurac" not in key and "frac_" not in key}
        for run in (got, resumed):
            errors = {
                key: np.nanmax(np.abs(np.subtract(run[key], want[key]))) for key in ("loss", "grad_norm", "eval_loss")
            }
            print(f"{kind}: the largest differences are {errors}", flush=True)
            assert_same_run(run, want, rel=5e-2, abs=5e-2)
            assert run["loss"] + run["eval_loss"] == pytest.approx(want["loss"] + want["eval_loss"], abs=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kinds", ["plain sft", "dpo kto", "grpo rloo"])
def test_on_a_gpu_in_bf16_through_an_evaluation_and_a_resume(kinds, ranks, folder):
    options = {"ep_size": 2} if ranks > 1 else {}
    run_ranks(three_runs_of_each, ranks, kinds.split(), folder, options, device="cuda", init_group=ranks > 1)
