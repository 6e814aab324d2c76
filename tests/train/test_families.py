"""Tiny models of the families that differ most from Qwen3, with their published heads, follow their eager losses."""

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from moe_layer.train.data import DataConfig, load_tokenizer
from tests.train.jobs import Job
from tests.train.test_fast_path import EAGER, assert_follows, counting_replays, without_inductor

SIZES = {"vocab_size": 264, "hidden_size": 128, "moe_intermediate_size": 128, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
FAMILIES = {
    "qwen3_5_moe_text": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
        "mamba_num_heads": 4,
        "n_groups": 2,
        "n_routed_experts": 8,
        "moe_shared_expert_intermediate_size": 128,
    },
    "gemma4_text": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 32,
        "intermediate_size": 128,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "final_logit_softcapping": 30.0,
    },
    "glm4_moe_lite": {
        "num_hidden_layers": 2,
        "intermediate_size": 128,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "n_routed_experts": 8,
    },
}
RUN = ("parallel.ep=2", "moe=load_loss", "train.steps=7", "train.eval_every=4", "train.micro_batch_size=1")
SLOWLY = (*EAGER, "parallel.dispatch=counted")


def jobs(folder, family, *settings):
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **HEADS, **FAMILIES[family]))
    for layer in base.model.layers if family == "gemma4_text" else ():  # or its gradients would be rounding noise
        layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
    base.save_pretrained(folder / "base")
    load_tokenizer(DataConfig()).save_pretrained(folder / "base")
    model = ("model=pretrained", f"model.name={folder / 'base'}")
    return (Job(folder / name, *RUN, "train.global_batch_size=4", *settings, model=model) for name in ("eager", "fast"))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_two_nccl_ranks_through_an_evaluation_and_a_resume(tmp_path, family):
    eager, fast = jobs(tmp_path, family, "train.device=cuda", "train.seq_len=256", "train.recompute=all")
    fast.run("train.steps=4", ranks=2, device="cuda")
    outcome, *_ = fast.run(ranks=2, device="cuda", patch=counting_replays)
    assert "eagerly" not in outcome.output, outcome.output
    assert outcome.found, outcome.output
    eager.run(*SLOWLY, ranks=2, device="cuda")
    assert_follows(fast, eager, 3e-2)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_traced_whole_on_a_cpu(tmp_path, family):
    eager, fast = jobs(tmp_path, family, "train.steps=3", "train.eval_every=3", "train.recompute=all")
    output = fast.run("train.compile=true", "parallel.dispatch=fixed", ranks=2, patch=without_inductor)[0].output
    assert "eagerly" not in output, output
    eager.run(*SLOWLY, ranks=2)
    assert_follows(fast, eager, 1e-4)
