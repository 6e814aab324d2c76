"""Tiny models of every family. All have the same widths, so that few kernels compile on a GPU."""

import copy

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.oracle import relative_error

H, I, E, K, VOCAB = 64, 32, 8, 2, 97  # H = 2I, so gate_up_proj is square and no shape check catches a wrong layout

_COMMON = {
    "hidden_size": H,
    "intermediate_size": I,
    "vocab_size": VOCAB,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_LOCAL = {"num_local_experts": E, "num_experts_per_tok": K}
_QWEN = {"num_experts": E, "num_experts_per_tok": K, "moe_intermediate_size": I}
_SHARED = {**_QWEN, "shared_expert_intermediate_size": 48}
_HYBRID = {
    **_SHARED,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_GROUPED = {
    "n_routed_experts": E,
    "num_experts_per_tok": K,
    "moe_intermediate_size": I,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
FAMILIES = {
    "qwen3_moe": _QWEN,
    "qwen2_moe": _SHARED,
    "qwen3_next": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "llama4_text": {**_LOCAL, "intermediate_size_mlp": 48},
    "mixtral": _LOCAL,
    "olmoe": {"num_experts": E, "num_experts_per_tok": K},
    "deepseek_v3": {**_GROUPED, **_LATENT, "num_key_value_heads": 4, "head_dim": 8},
    "glm4_moe": _GROUPED,
    "gpt_oss": {**_LOCAL, "sliding_window": 8, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "granitemoe": _LOCAL,
}

_FLAGS = {
    "renormalised": ({"norm_topk_prob": True}, ["qwen3_moe", "qwen2_moe", "olmoe"]),
    "unnormalised": ({"norm_topk_prob": False}, ["qwen3_next", "deepseek_v3", "glm4_moe"]),
    "ungrouped": ({"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}, ["deepseek_v3", "glm4_moe"]),
    "jitter": ({"router_jitter_noise": 0.2}, ["mixtral"]),
    "top1": ({"num_experts_per_tok": 1}, ["llama4_text"]),
    "gelu": ({"hidden_act": "gelu"}, ["qwen2_moe"]),
    "gelu_tanh": ({"hidden_act": "gelu_pytorch_tanh"}, ["llama4_text"]),
    "low_limit": ({"swiglu_limit": 0.5}, ["gpt_oss"]),
    "tied": ({"tie_word_embeddings": True}, ["granitemoe"]),
}
# Each family as it comes, and with each of its router's flags the other way.
VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    f"{family}-{flag}": (family, changes) for flag, (changes, families) in _FLAGS.items() for family in families
}


def config_of(family, **changes):
    return AutoConfig.for_model(family, **copy.deepcopy({**_COMMON, **FAMILIES.get(family, {}), **changes}))


def build(family, *, experts_implementation="eager", **changes):
    """A stock model, the same on every call, in which no bias is zero."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config_of(family, **changes), experts_implementation=experts_implementation
    )
    for key, tensor in model.state_dict().items():
        if key.endswith("bias") and "dt_bias" not in key:
            tensor.normal_(std=0.1)
    return model


def batch(rows=2, length=12, *, seed=1, device="cpu"):
    """Every other row ends in padding."""
    ids = torch.randint(2, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[1::2, -length // 3 :] = 0
    inputs = {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {key: value.to(device) for key, value in inputs.items()}


def step(model, inputs, **kwargs):
    """The logits, the loss and every gradient, by name."""
    model.zero_grad()
    torch.manual_seed(2)
    output = model(**inputs, use_cache=False, **kwargs)
    output.loss.backward()
    return {"logits": output.logits.detach(), "loss": output.loss.detach(), **gradients(model)}


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_match(got, want, tolerance=1e-5):
    assert got.keys() == want.keys()
    errors = {key: relative_error(got[key], want[key]) for key in want}
    assert not {key: error for key, error in errors.items() if not error <= tolerance}


def greedy(model, device="cpu"):
    """Continues two prompts, one of them padded on the left."""
    inputs = batch(length=6, device=device)
    prompt = {key: inputs[key].flip(1) for key in ("input_ids", "attention_mask")}
    return model.eval().generate(**prompt, max_new_tokens=4, do_sample=False)


def whole(tensors):
    """Gathers those that are sharded."""
    return {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in tensors.items()}


def tokenizer():
    """A token for each printable ASCII character."""
    characters = ["<pad>", "<eos>", *map(chr, range(32, 127))]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(characters)}, merges=[]))
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
