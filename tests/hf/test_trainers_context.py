"""`Trainer` and TRL with `cp_size` give the stock model's run on the same ranks."""

import pytest

from moe_layer import hf
from tests.hf.test_trainers_fast_path import trainer_of
from tests.hf.test_trl import assert_same_run, on_two_ranks, train, weights
from tests.hf.tiny import assert_match, build
from tests.ranks import run_ranks
from tests.tiers import slow_but

SPLIT = {"ep_size": 2, "cp_size": 2}
MEANS_OF_RATIOS = ("entropy", "mean_token_accuracy", "logits/")  # TRL averages them by micro-batch, and so by turn


@pytest.fixture
def folder(tmp_path):
    build("qwen3_moe", eos_token_id=1, router_aux_loss_coef=0.02).save_pretrained(tmp_path / "base")
    return tmp_path


@pytest.mark.parametrize("kind", slow_but(["sft", "plain", "dpo"], "sft"))
def test_it_trains_and_evaluates_as_the_stock_model_does(kind, folder):
    settings = {"max_steps": 2, "eval_steps": 2, "save_strategy": "no"}
    want, got = (run_ranks(run, 2, kind, folder, *each, settings)[0] for each in (("stock", None), ("ours", SPLIT)))
    assert_same_run(got, {key: want[key] for key in want if not any(word in key for word in MEANS_OF_RATIOS)})
    assert_match(weights(folder / "ours"), weights(folder / "stock"))


def run(kind, folder, name, options, settings):
    return train(kind, folder, name, options, **settings)


@pytest.mark.slow
def test_our_balancing_loss_and_a_resume_at_another_cp(folder):
    balanced = {"ep_size": 2, "aux_loss_weight": 0.5}
    want = on_two_ranks("sft", folder, "whole", balanced)
    got = on_two_ranks("sft", folder, "resumed", balanced | SPLIT, "whole/checkpoint-2")
    assert_same_run(got, {key: want[key] for key in ("loss", "grad_norm", "eval_loss")})
    assert_match(weights(folder / "resumed"), weights(folder / "whole"))


def counted_tokens(folder):
    trainer = trainer_of(hf.from_pretrained(folder / "base", **SPLIT), folder, "sft", per_device_train_batch_size=8)
    trainer.train()
    logged, tokens = trainer.state.log_history[0], sum(map(len, trainer.train_dataset["input_ids"]))
    assert logged["num_tokens"] == tokens
    if trainer.is_world_process_zero():
        assert logged["tokens_per_s"] * logged["time/step_ms"] / 1000 == pytest.approx(tokens / 2, rel=1e-3)
    with pytest.raises(ValueError, match="GRPOTrainer makes its batches within a step"):
        trainer_of(hf.from_pretrained(folder / "base", **SPLIT), folder, "grpo").train()


def test_each_token_counts_once_and_generating_trainers_are_refused(folder):
    run_ranks(counted_tokens, 2, folder)
