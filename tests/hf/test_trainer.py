"""Swapped models under transformers' `Trainer` and PEFT."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from moe_layer import hf, update_balance, with_aux_loss
from tests.hf.tiny import FAMILIES, assert_match, batch, build, step
from tests.ranks import run_ranks

pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
from transformers import Trainer, TrainingArguments  # noqa: E402

# A global-batch load-balancing loss and a z-loss are means over tokens, so they do not depend on how a batch is cut up.
BALANCING = {"aux_loss_weight": 0.5, "aux_loss_scope": "global_batch", "z_loss_weight": 0.1, "bias_update_rate": 0.05}
STEPS, ROWS = 4, 4


def rows():
    """Of unequal lengths. With its first token masked out, a row has as many real tokens as targets."""
    inputs = batch(STEPS * ROWS)
    inputs["attention_mask"][:, 0] = 0
    return inputs


def train(folder, micro_batch, *, family="qwen3_moe", resume=None, **arguments):
    model = hf.swap(build(family), **BALANCING)
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=ROWS // micro_batch // world_size,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **{"optim": "sgd", "learning_rate": 0.05, **arguments},
    )
    data = [dict(zip(rows(), row, strict=True)) for row in zip(*rows().values(), strict=True)]
    Trainer(model, settings, train_dataset=data).train(resume)
    return model.state_dict()


def updates(state, family="qwen3_moe"):
    start = hf.swap(build(family), **BALANCING).state_dict()
    return {key: state[key] - start[key] for key in start}


@pytest.fixture(scope="module")
def by_hand():
    model = hf.swap(build("qwen3_moe"), **BALANCING)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for start in range(0, STEPS * ROWS, ROWS):
        inputs = {key: value[start : start + ROWS] for key, value in rows().items()}
        logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten())
        with_aux_loss(loss, model).backward()
        optimizer.step()
        optimizer.zero_grad()
        update_balance(model)
    assert model.model.layers[0].mlp.gate.selection_bias.any()
    return updates(model.state_dict())


# Updates are small differences of fp32 weights, whose rounding alone is about 1e-5 of them.
TOLERANCE = 1e-4


@pytest.mark.parametrize(("micro_batch", "checkpointing"), [(4, False), (1, False), (1, True)])
def test_trainer_balances_as_a_hand_written_loop_does_at_any_accumulation(
    micro_batch, checkpointing, by_hand, tmp_path
):
    assert_match(updates(train(tmp_path, micro_batch, gradient_checkpointing=checkpointing)), by_hand, TOLERANCE)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3", "granitemoe"])
def test_trainer_resumes_exactly(family, tmp_path):
    options = {"family": family, "optim": "adamw_torch", "learning_rate": 0.01}
    whole_run = train(tmp_path, 2, **options)
    assert_match(train(tmp_path / "again", 2, resume=str(tmp_path / "checkpoint-2"), **options), whole_run, 0)


def test_a_loss_computed_outside_the_model_keeps_the_balance_loss(by_hand, tmp_path):
    assert_match(updates(train(tmp_path, 4, label_smoothing_factor=1e-9)), by_hand, TOLERANCE)


def test_data_parallel_threads_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    with pytest.raises(ValueError, match="torchrun"):
        train(tmp_path, 2)


def _train_and_resume(folder):
    whole_run = train(folder, 1, ddp_backend="gloo")
    return whole_run, train(folder / "again", 1, resume=str(folder / "checkpoint-2"), ddp_backend="gloo")


def test_trainer_matches_one_process_and_resumes_under_data_parallelism(by_hand, tmp_path):
    for whole_run, resumed in run_ranks(_train_and_resume, 2, tmp_path):
        assert_match(updates(whole_run), by_hand, TOLERANCE)
        assert_match(resumed, whole_run, 0)


USUAL = ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
STACKED = ["experts.gate_up_proj", "experts.down_proj"]


def with_lora(model, **targets):
    torch.manual_seed(3)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


def adapted_experts(result):
    return [name for name, grad in result.items() if ".experts." in name and "lora_" in name and grad.any()]


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_by_the_usual_names_trains_every_expert_tensor_or_names_the_remedy(family):
    try:
        result = step(with_lora(hf.swap(build(family)), target_modules=USUAL), batch())
    except ValueError as error:
        remedy = str(error)
    else:
        assert len(adapted_experts(result)) == 2 * 2 * 2  # layers, tensors, factors
        return
    assert f"target_parameters={STACKED}" in remedy
    targets = {"target_modules": USUAL, "target_parameters": STACKED}
    result = step(with_lora(hf.swap(build(family)), **targets), batch())
    assert len(adapted_experts(result)) == 2 * 2 * 2
    assert_match(result, step(with_lora(build(family), **targets), batch()))


def test_lora_on_attention_or_on_the_shared_expert_alone_is_left_alone():
    model = with_lora(hf.swap(build("llama4_text")), target_modules=["q_proj", "shared_expert.up_proj"])
    result = step(model, batch())
    assert not adapted_experts(result)
    assert any("shared_expert" in name for name in result)


def test_an_adapted_router_matches_stock_and_gets_the_balance_loss():
    targets = {"target_modules": [], "target_parameters": ["gate.weight"]}
    plain = step(with_lora(hf.swap(build("qwen3_moe")), **targets), batch())
    assert_match(plain, step(with_lora(build("qwen3_moe"), **targets), batch()))
    model = with_lora(hf.swap(build("qwen3_moe"), **BALANCING), **targets)
    balanced = step(model, batch())
    update_balance(model)
    assert not any(torch.allclose(balanced[name], plain[name]) for name in plain if "lora_" in name)


def test_adapters_must_come_after_the_swap_and_be_merged_before_the_export(tmp_path):
    targets = {"target_modules": [], "target_parameters": STACKED}
    with pytest.raises(ValueError, match="before get_peft_model"):
        hf.swap(with_lora(build("qwen3_moe"), **targets))
    model = with_lora(hf.swap(build("qwen3_moe")), **targets)
    want = model(**batch()).logits
    with pytest.raises(ValueError, match="Merge any adapters"):
        hf.save_pretrained(model, tmp_path)
    hf.save_pretrained(model.merge_and_unload(), tmp_path)
    assert_match({0: hf.from_pretrained(tmp_path)(**batch()).logits}, {0: want})


IN_EITHER_ORDER = """
import sys
from moe_layer import hf
from tests.hf.tiny import build
model = hf.swap(build("qwen3_moe"))
assert "transformers.trainer" not in sys.modules
from transformers import Trainer, TrainingArguments
trainer = Trainer(model, TrainingArguments(sys.argv[1], use_cpu=True))
print([type(callback).__name__ for callback in trainer.callback_handler.callbacks].count("BalanceCallback"))
"""


@pytest.mark.slow
def test_a_trainer_that_is_imported_after_the_swap_ends_the_balancing_step_too(tmp_path):
    command = [sys.executable, "-c", IN_EITHER_ORDER, tmp_path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1] == "1"
