"""Granite 3.1 1B-A400M on the CPU: a real router's loads, and a real fine-tune on packed experts."""

import importlib
import inspect
import json
from pydoc_data.topics import topics
from statistics import fmean

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_layer import hf, record_routing
from moe_layer.cli import main
from moe_layer.parallel.rebalancing.assignment import even_out, rank_imbalance
from tests.hf.test_real_weights import GRANITE
from tests.train.launchers import PYTHON, TRAIN, Process, metric

pytestmark = [pytest.mark.slow, pytest.mark.timeout(5400)]

EP, ROWS, LENGTH = 8, 32, 512
MODULES = ("os", "math", "statistics", "inspect", "itertools", "operator", "shutil", "calendar", "time", "cmath")


@torch.no_grad()
def test_a_table_from_some_text_evens_the_ranks_out_on_other_text():
    tokenizer, model = AutoTokenizer.from_pretrained(GRANITE), hf.from_pretrained(GRANITE, dtype=torch.float32)
    texts = (tokenizer(text).input_ids for text in dict.fromkeys(topics[topic] for topic in sorted(topics)))
    rows = [ids[:LENGTH] for ids in texts if len(ids) >= LENGTH][:ROWS]
    with record_routing(model) as passes:
        for ids in rows:
            model.model(torch.tensor([ids]), use_cache=False)
    before, after, in_order = [], [], np.arange(model.config.num_local_experts)
    for seen, unseen in zip(torch.cat(passes[0::2]).unbind(1), torch.cat(passes[1::2]).unbind(1), strict=True):
        seen, unseen = (np.bincount(ids.flatten(), minlength=len(in_order)) for ids in (seen, unseen))
        before.append(rank_imbalance(unseen, in_order, EP))
        after.append(rank_imbalance(unseen, even_out(seen, in_order, EP), EP))
    print(f"{len(rows)} rows. Busiest rank {fmean(before):.3f} to {fmean(after):.3f}, at worst {max(after):.3f}")
    assert fmean(after) < 1.15 < 1.4 < fmean(before)


def question(name):
    return {"role": "user", "content": f"What does {name} do?"}


def chats():
    """The first line of each function's docstring."""
    for module in map(importlib.import_module, MODULES):
        for name, function in inspect.getmembers(module, inspect.isroutine):
            if not name.startswith("_") and (text := inspect.getdoc(function)):
                answer = {"role": "assistant", "content": f"Docs: {text.splitlines()[0]}"}
                yield {"messages": [question(f"{module.__name__}.{name}"), answer]}


def test_nf4_experts_fine_tune_almost_as_16_bit_ones_do_and_the_export_answers(tmp_path):
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats()))
    settings = [f"model={GRANITE}", f"data.path={tmp_path / 'chats.jsonl'}", f"data.cache_dir={tmp_path / 'cache'}"]
    settings += ["lora=experts_and_attention", "train.steps=12", "train.eval_every=12", "train.seq_len=512"]
    settings += ["train.global_batch_size=2", "train.micro_batch_size=2", "train.precision=bf16", "train.device=cpu"]
    settings += ["optimizer.lr=5e-4", "optimizer.warmup_steps=2", "optimizer.schedule_steps=12"]
    settings += ["data.eval_fraction=0.2", "data.eval_sequences=6"]
    losses = {}
    for name, packing in (("nf4", ["model.quantize=nf4"]), ("plain", [])):
        command = [*PYTHON, TRAIN, *settings, *packing, f"run.dir={tmp_path / name}"]
        with Process(command, tmp_path / f"{name}.log") as job:
            job.finish()
        losses[name] = metric(tmp_path / name, "loss")[0], metric(tmp_path / name, "eval_loss")[-1]

    assert main(["export", str(tmp_path / "nf4"), str(tmp_path / "out")]) == 0
    tokenizer, model = (auto.from_pretrained(tmp_path / "out") for auto in (AutoTokenizer, AutoModelForCausalLM))
    prompt = tokenizer.apply_chat_template([question("json.dumps")], add_generation_prompt=True, return_tensors="pt")
    reply = tokenizer.decode(
        model.generate(**prompt, max_new_tokens=60, do_sample=False)[0, prompt.input_ids.shape[1] :]
    )
    print(f"First and held-out loss: {losses}. Reply: {reply!r}")
    assert losses["nf4"][1] < min(0.7 * losses["nf4"][0], 1.1 * losses["plain"][1])
    assert reply.startswith("Docs: ")
    assert reply.endswith(tokenizer.eos_token)
