"""Published models, downloaded from the hub, on the CPU."""

import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_layer import hf
from tests.hf.test_examples import run_example
from tests.oracle import relative_error
from tests.ranks import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

GRANITE, SMOL = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M"
GENERATE = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = (auto.from_pretrained(sys.argv[1]) for auto in (AutoTokenizer, AutoModelForCausalLM))
ids = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=8, do_sample=False)
assert "moe_layer" not in sys.modules
print(type(model).__name__, tokenizer.decode(ids[0]))
"""


def passage(name, topic="with"):
    return AutoTokenizer.from_pretrained(name)(topics[topic], return_tensors="pt").input_ids[:, :128]


@torch.no_grad()
def test_granite_gives_the_same_logits_and_text_swapped():
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")

    def results(model):
        ids = model.generate(**prompt, max_new_tokens=12, do_sample=False)
        return model(passage(GRANITE)).logits, tokenizer.decode(ids[0, prompt.input_ids.shape[1] :])

    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    stock_logits, stock_text = results(model)
    logits, text = results(hf.swap(model))
    print(f"{relative_error(logits, stock_logits):.1e}", repr(text))
    assert relative_error(logits, stock_logits) < 1e-5
    assert text == stock_text
    assert "Paris" in text

    del model
    assert relative_error(hf.from_pretrained(GRANITE, dtype=torch.float32)(passage(GRANITE)).logits, logits) < 1e-6


def test_smollm_keeps_its_loss_upcycled_trains_at_ep_2_and_generates_without_us(tmp_path):
    dense, ids = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), passage(SMOL, "assert")
    with torch.no_grad():
        before, upcycled = dense(ids, labels=ids), hf.upcycle(dense, num_experts=4, top_k=2)(ids, labels=ids)
    assert relative_error(upcycled.logits, before.logits) < 1e-5
    assert upcycled.loss.item() == pytest.approx(before.loss.item(), rel=1e-5)

    arguments = ("upcycle.py", SMOL, tmp_path, "--steps=4")
    losses, _ = run_ranks(run_example, 2, *arguments, init_group=False, timeout=1500)
    assert losses[1] == pytest.approx(losses[0], abs=1.5e-3)  # the dense model's and the first step's, as printed
    assert torch.equal(passage(tmp_path, "assert"), ids)
    trained = AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        after = trained(ids, labels=ids).loss.item()
    assert after < before.loss.item()  # the passage opens the training text
    experts = trained.model.layers[0].mlp.experts.down_proj
    assert not torch.equal(experts[0], experts[4])  # copies of one slice, trained on different ranks

    command = [sys.executable, "-c", GENERATE, tmp_path, "The capital of France is"]
    text = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stdout
    print(before.loss.item(), upcycled.loss.item(), losses, after, text)
    assert text.startswith("MixtralForCausalLM The capital of France is ")
    assert len(text.split()) > 8
