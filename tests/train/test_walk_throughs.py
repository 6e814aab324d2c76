"""Follows the manual's walk-throughs block by block, at tiny sizes."""

import json
import math
import re
import shlex
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from moe_layer.cli import main
from moe_layer.train.data import DataConfig, load_tokenizer
from tests.ranks import run_ranks
from tests.train.jobs import Job
from tests.train.launchers import ROOT, metric

PUBLISHED = "Qwen/Qwen3-30B-A3B"  # A folder of this name stands in for the hub's model.
THOUSANDTHS = {"10000": "10", "4000": "4", "00008000": "00000008", "500": "2"}  # of each number of steps
TINY = (
    "model.config.hidden_size=32 model.config.num_hidden_layers=2 model.config.intermediate_size=32 "
    "moe.intermediate_size=16 moe.num_experts=8 train.seq_len=32 train.global_batch_size=8 optimizer.warmup_steps=1"
)


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_commands(block):
    for line in block.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line)
        words += TINY.split() if "--config-name" in words else []
        if program == "moe-layer":
            assert main(words) == 0
            continue
        job = Job(Path("unused"))
        job.settings = words[words.index("train.py") + 1 :]
        job.run("train.device=cpu", ranks=2 if program == "torchrun" else 1, hydra=True)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tokenizer = load_tokenizer(DataConfig())
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 128}
    config = transformers.Qwen3MoeConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(PUBLISHED)
    tokenizer.save_pretrained(PUBLISHED)


@pytest.mark.slow
def test_fine_tune_and_serve(home):
    names = {}
    for language, block in blocks("fine-tuning.md"):
        if language == "json":
            Path("chats.jsonl").write_text("".join(block.replace("order", f"order {n}") for n in range(100)))
        elif language == "bash":
            run_commands(block)
        else:
            exec(block, names)
    run = Path("runs/support")
    assert metric(run, "epoch")[-2] < 2 <= metric(run, "epoch")[-1]
    held_out = [loss for loss in metric(run, "eval_loss") if loss is not None]
    assert held_out[-1] < held_out[0]
    assert names["reply"][0]["generated_text"][-1]["role"] == "assistant"
    assert (run / "report.png").exists()
    assert Path("support-adapter/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_pretrain_with_a_mix_and_a_cooldown(home):
    for folder, text in (("web", topics["assignment"]), ("code", Path(json.decoder.__file__).read_text())):
        Path(folder).mkdir()
        rows = (json.dumps({"text": text[at : at + 60]}) + "\n" for at in range(0, 9000, 60))
        Path(folder, "rows.jsonl").write_text("".join(rows))
    for language, block in blocks("pretraining.md"):
        block = re.sub(r"\d+", lambda number: THOUSANDTHS.get(number[0], number[0]), block)
        if language == "yaml":
            Path("jobs").mkdir()
            Path("jobs/trunk.yaml").write_text(block)
        else:
            run_commands(block)
    assert len(list(Path("runs/rates").glob("*/metrics.jsonl"))) == 2
    assert metric(Path("runs/trunk"), "lr") == pytest.approx([3e-3] * 10)
    assert metric(Path("runs/cooled"), "lr") == pytest.approx([1.65e-3, 3e-4])
    mix = Job(Path("runs/cooled")).config()["data"]["mix"]
    assert mix == {"web": {"path": "web/", "weight": 3}, "code": {"path": "code/", "weight": 3}}
    model = transformers.AutoModelForCausalLM.from_pretrained("my-model")
    assert model.model.layers[1].mlp.gate.e_score_correction_bias.any()


def follow_own_model():
    names = {}
    for _, block in blocks("own-model.md"):
        exec(block, names)
    return names["loss"].item(), names["final_loss"], torch.distributed.get_world_size()


@pytest.mark.slow
def test_the_layer_in_your_own_model():
    for plain_loss, sharded_loss, ranks in run_ranks(follow_own_model, 2, init_group=False):
        assert ranks == 2
        assert max(plain_loss, sharded_loss) < 0.7 * math.log(256)
