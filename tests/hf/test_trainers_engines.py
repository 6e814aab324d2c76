"""Under Trainer's own FSDP and DeepSpeed, what is saved is what trained, and a resume is checked."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from moe_layer import hf
from tests.hf.test_fp32_parameters import publish, watching
from tests.hf.test_saving import IDS, flip_a_bit, logits
from tests.hf.tiny import batch, build
from tests.oracle import relative_error
from tests.parallel.harness import needs_deepspeed
from tests.ranks import run_ranks
from tests.tiers import slow_but

pytestmark = needs_deepspeed
AUTOMATIC = dict.fromkeys(
    ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)
ENGINES = {
    "zero 2": {"stage": 2},
    "zero 3": {"stage": 3},
    "zero 3, gathering": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
    "fsdp": {"state_dict_type": "FULL_STATE_DICT"},
    "fsdp, sharded": {"state_dict_type": "SHARDED_STATE_DICT"},
}


@functools.cache
def fsdp_on_cpus():
    """accelerate offers FSDP only to ranks that have accelerators."""
    stock = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        stock(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


def settings_of(engine):
    if "zero" not in engine:
        fsdp_on_cpus()
        return {"use_cpu": True, "fsdp": True, "fsdp_config": dict(ENGINES[engine])}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes minutes to compile
    # use_cpu would switch DeepSpeed off, and without it accelerate expects accelerators.
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    zero = ENGINES.get(engine, {"stage": int(engine[5])})
    return {"use_cpu": False, "deepspeed": AUTOMATIC | {"zero_optimization": dict(zero), "bf16": {"enabled": "auto"}}}


def arguments(engine, folder, **settings):
    settings = {"learning_rate": 0.01, "max_steps": 2, "save_steps": 1, "logging_steps": 1} | settings
    options = {"per_device_train_batch_size": 2, "lr_scheduler_type": "constant", "optim": "adamw_torch"}
    return TrainingArguments(str(folder), report_to=[], disable_tqdm=True, **options, **settings, **settings_of(engine))


def trainer_for(model, args):
    return Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in batch(16)["input_ids"]])


def train_save_and_resume(engine, folder, adapts):
    def trainer(name, base="base", **settings):
        args = arguments(engine, folder / name, **settings)  # first, as is usual with ZeRO 3
        model, lora = hf.from_pretrained(folder / base), LoraConfig(r=2, target_modules=["q_proj"])
        return trainer_for(get_peft_model(model, lora) if adapts else model, args)

    def resumed(allowed=(), **settings):
        again = trainer("again", **settings)
        again.moe_allow_changes = allowed
        again.train(str(folder / "run/checkpoint-1"))
        return again

    (first := trainer("run")).train()
    with torch.no_grad():
        after = first.model_wrapped(IDS).logits
    first.save_model(str(folder / "out"))
    if "zero 3" in engine and not adapts:
        with pytest.raises(ValueError, match=r"trainer\.save_model"):
            first.model.save_pretrained(folder / "empty")
        with pytest.raises(ValueError, match=r"hf\.from_pretrained"):
            hf.swap(AutoModelForCausalLM.from_pretrained(folder / "base"))
    assert resumed().state.log_history[1]["loss"] == first.state.log_history[1]["loss"]
    with pytest.raises(ValueError, match=r"learning_rate was 0\.01 and is 0\.5"):
        resumed(learning_rate=0.5)
    assert resumed(["learning_rate"], learning_rate=0.5).state.log_history[1]["learning_rate"] == 0.5
    if adapts:
        with pytest.raises(ValueError, match="frozen weights are not those"):
            resumed(base="other")
    dist.barrier()
    if dist.get_rank() == 0:
        files = (path for path in (folder / "run/checkpoint-1").rglob("*") if path.is_file())
        flip_a_bit(max(files, key=lambda path: ("optim" in str(path.relative_to(folder)), path.stat().st_size)))
    dist.barrier()
    with pytest.raises((ValueError, RuntimeError), match="differs from its checksum"):
        resumed()
    return after


CASES = [(engine, False) for engine in ENGINES] + [(engine, True) for engine in ("zero 2", "zero 3", "fsdp, sharded")]


@pytest.mark.parametrize(("engine", "adapts"), slow_but(CASES, ("zero 3", False)))
def test_what_is_saved_is_what_trained_and_a_resume_is_checked(engine, adapts, tmp_path):
    (stock := build("qwen3_moe", num_hidden_layers=1)).save_pretrained(tmp_path / "base")
    (other := build("qwen3_moe", num_hidden_layers=1)).model.norm.weight.data[0] = 2
    other.save_pretrained(tmp_path / "other")
    (tmp_path / "base/LICENSE").write_text("free")
    after = run_ranks(train_save_and_resume, 2, engine, tmp_path, adapts, timeout=100, group_timeout=30)[0]
    assert relative_error(logits(stock), after) > 1e-3
    out = tmp_path / "out"
    saved = PeftModel.from_pretrained(stock, out) if adapts else AutoModelForCausalLM.from_pretrained(out)
    assert relative_error(logits(saved), after) < 2e-5
    assert adapts or (out / "LICENSE").read_text() == "free"


def train_in_bf16(engine, folder, exact):
    def trained(name, resume=None):
        model = hf.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
        trainer = trainer_for(model, arguments(engine, folder / name, bf16=True, learning_rate=1e-5))
        seen = watching(model, exact)
        trainer.train(resume)
        trainer.save_model()
        dist.barrier()
        return hf.from_pretrained(folder / name).state_dict(), seen

    if engine in ("fsdp", "zero 0"):
        with pytest.raises(ValueError, match=r"would round .*gate\.weight.*ep_size=N"):
            trained("run")
        return
    (whole, seen), (resumed, _) = trained("run"), trained("again", str(folder / "run/checkpoint-1"))
    for key, values in exact.items():  # Adam moves each value by about the learning rate, far below bf16's rounding
        assert (whole[key] - values).abs().max() < 3e-5, key
        assert "bias" in key or (whole[key] - values).abs().max() > 5e-6, key
        assert "zero 3" in engine or (seen[key] - values).abs().max() < 2e-5, key
        assert whole[key].equal(resumed[key]), key


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero 0", "zero 2", "zero 3", "fsdp"])
def test_what_the_model_keeps_in_fp32_is_not_rounded(engine, tmp_path):
    exact = publish("ernie4_5_moe", tmp_path, num_hidden_layers=2)
    run_ranks(train_in_bf16, 2, engine, tmp_path, exact)
