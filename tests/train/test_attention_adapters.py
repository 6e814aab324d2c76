"""`lora=attention` trains adapters on attention alone, beside experts that stay frozen and sharded."""

import pytest
from transformers import AutoModelForCausalLM

from tests.quantised.test_jobs import export, job_on, peft
from tests.train.test_lora import held_out_loss

pytestmark = pytest.mark.slow


def test_it_trains_beside_quantised_experts_and_exports(tmp_path):
    job, stock = job_on(tmp_path, "fp8", "lora=attention", "optimizer.lr=0.01", "parallel.ep=2", "train.eval_every=1")
    assert "and not on the experts" in job.run(ranks=2)[0].output
    trained = [key for key in job.tensors() if key.endswith(".exp_avg")]
    assert trained
    assert all(".self_attn." in key and ".lora_" in key for key in trained)
    assert job.metric("eval_loss")[-1] < job.metric("eval_loss")[0]
    merged = AutoModelForCausalLM.from_pretrained(export(job, "merged", "--dtype", "float32"))
    for model in (merged, peft.PeftModel.from_pretrained(stock, export(job, "adapter", "--adapter"))):
        assert job.metric("eval_loss")[-1] == held_out_loss(model, job)
