"""`moe-layer export`, on checkpoints that the trainer wrote."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_layer.cli import main
from moe_layer.core import boxes
from moe_layer.parallel.checkpoint.manifest import WEIGHTS
from moe_layer.train.checkpoint.files import find_checkpoint
from tests.hf.tiny import assert_match

pytest.importorskip("hydra")
from tests.train.jobs import ENGINES, Job


def trained(job):
    return {key.removeprefix(WEIGHTS): tensor for key, tensor in job.weights().items()}


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        main(["export", *map(str, arguments)])
    return capsys.readouterr().err


@pytest.mark.parametrize("engine", ENGINES)
def test_a_checkpoint_of_either_engine_exports_to_plain_transformers(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(boxes, "CHUNK_ELEMENTS", 300)
    job = Job(tmp_path / "run", f"engine={engine}", "parallel.ep=2", "moe.top_k=3", "train.steps=1")
    job.run(ranks=2)
    assert main(["export", str(job.folder), str(tmp_path / "out"), "--max-shard-size=50KB"]) == 0

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.config.num_experts_per_tok == 3
    assert_match(model.state_dict(), trained(job), 0)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.decode(tokenizer("a = 1").input_ids, skip_special_tokens=True) == "a = 1"


def test_export_refuses_to_lose_anything_unasked(tmp_path, capsys):
    job, out = Job(tmp_path / "run", "moe.bias_update_rate=0.01", "train.steps=1"), tmp_path / "out"
    job.run()
    assert "cannot hold selection_bias" in refusal(capsys, job.folder, out)
    assert "neither a checkpoint" in refusal(capsys, tmp_path / "nowhere", out)
    assert "max_shard_size" in refusal(capsys, job.folder, out, "--drop=selection_bias", "--max-shard-size=big")
    assert not out.exists()

    assert main(["export", str(job.folder), str(out), "--drop=selection_bias", "--dtype=bfloat16"]) == 0
    want = {key: tensor.to(torch.bfloat16) for key, tensor in trained(job).items() if "selection_bias" not in key}
    assert_match(AutoModelForCausalLM.from_pretrained(out).state_dict(), want, 0)
    assert "not an empty folder" in refusal(capsys, job.folder, out, "--drop=selection_bias")

    next(find_checkpoint(job.folder).glob("*.distcp")).unlink()
    assert "damaged" in refusal(capsys, job.folder, tmp_path / "other", "--drop=selection_bias")
