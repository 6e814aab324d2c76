"""The trainer on every architecture that has a language model's head: each document's loss is what it is alone."""

import pytest
import torch

from moe_layer.cli import main
from moe_layer.train.data import DataConfig, load_tokenizer
from tests.hf.architectures import tiny
from tests.hf.test_architectures import SUPPORTED
from tests.train.jobs import Job
from tests.train.stock import data_of, plain_loss

NO_NEXT_TOKEN = ("diffusion_gemma", "openai_privacy_filter")
# They do more to their logits than a linear layer does.
OWN_HEAD = ("beam", "cohere2_moe", "inkling", "inkling2", "inkling2_loop", "mistral_large4")
ROUTES_AT_RANDOM = ("phimoe",)  # in training


@pytest.mark.parametrize("architecture", [each for each in SUPPORTED if each.values[0] not in NO_NEXT_TOKEN])
def test_it_trains_and_exports(architecture, tmp_path):
    stock = tiny(architecture, vocab_size=264).eval()
    stock.save_pretrained(tmp_path / "base")
    load_tokenizer(DataConfig()).save_pretrained(tmp_path / "base")
    settings = ["parallel.ep=2", "train.steps=1", "train.eval_every=1", "optimizer.lr=0.01"]
    settings += ["train.loss=logits"] * (architecture in OWN_HEAD)
    job = Job(tmp_path / "run", *settings, model=("model=pretrained", f"model.name={tmp_path / 'base'}"))
    packs = "sequences of its own" not in job.run(ranks=2)[0].output
    assert main(["export", str(job.folder), str(tmp_path / "export")]) == 0
    exported = type(stock).from_pretrained(tmp_path / "export", attn_implementation="eager")
    data = data_of(job, pack=packs)
    with torch.no_grad():
        first = pytest.approx(plain_loss(stock, data.batch(1)).item(), rel=2e-5)
        assert job.metric("loss")[0] == first or architecture in ROUTES_AT_RANDOM
        assert job.metric("eval_loss")[0] == pytest.approx(plain_loss(exported, data.held_out()).item(), rel=2e-5)
    assert exported.state_dict().keys() == stock.state_dict().keys()
