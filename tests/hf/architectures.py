"""A tiny model of each architecture of the installed transformers that has experts, shrunk from its default config."""

import functools
import re
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

from tests.hf.tiny import VOCAB, E, H, I, K

LAYERS = 4
_AUTO_CLASSES = (
    (AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    (AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    (AutoModel, modeling_auto.MODEL_MAPPING_NAMES),
)
# By the pattern of a field's name. The first that matches counts.
_SMALL = {
    r"(out_|text_|moe_|projector_)?hidden_size|d_model|embed_dim|decoder_dmodel|projection_dim": H,
    r".*_(in|out)(put)?_dim|adapter_(in|out)put_size": H,
    r".*intermediate_size.*|.*ffn_hidden_size|d_ff|.*ffn_dim|mlp_dim": I,
    r".*vocab_size.*": VOCAB,
    r"num_hidden_layers|num_layers|depth": LAYERS,
    r"(moe_|num_local_|n_routed_|num_|moe_num_|zero_)experts?(_num)?": E,
    r"num_experts_per_(tok|token)|top_k_experts|moe_top_?k|moe_k": K,
    r"n_group|num_expert_group|o_groups|n_groups|mamba_n_groups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r".*(num|n)_(attention_|key_value_|key_|value_|kv_|global_key_value_)?heads": 4,
    r"qk_rope_head_dim|qk_nope_head_dim": 8,
    r".*head_dim|.*lora_rank|.*state_size|mamba_d_state|hidden_size_per_layer_input": 16,
    r"(mamba_)?chunk_size": 4,
    r"max_position_embeddings": 128,
    r"initializer_range": 0.1,
}
_GEMMA = {"num_experts": E, "top_k_experts": K, "moe_intermediate_size": I}
_DEEPSEEK = {"n_routed_experts": E, "num_experts_per_tok": K, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
_OWN_KEYS = {"kv_source_layers": list(range(LAYERS))}


def _rope(**fields):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **fields}}


# What a default config leaves open, or ties to its full size.
_PARTICULAR = {
    "deepseek_ocr2": {**_DEEPSEEK, "mlp_layer_types": ["dense", *["sparse"] * 3]},
    "deepseek_v2": _DEEPSEEK,
    "diffusion_gemma": _GEMMA,
    "dots1": _DEEPSEEK,
    "ernie4_5_vl_moe": {"moe_intermediate_size": [I, I], **_rope(mrope_section=[3, 3, 2])},
    "gemma4": {**_GEMMA, "enable_moe_block": True},
    "glm4v_moe": _rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
    "granitemoehybrid": {"mamba_d_head": 32, "layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": E, "moe_topk": K},
    "hy_v4_vl": _rope(mrope_section=[2, 1, 1]),
    "inkling": {"vision_config": {"patch_size": 4, "n_layers": 2}},
    "kolibri1_1": {**_OWN_KEYS, "index_layers": [2, 3], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mistral4": {"head_dim": 16},
    "mistral_large4": _OWN_KEYS,
    "qwen4_exp": {f"indexer_{name}": 4 for name in ("n_heads", "budget")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 2},
    "step3p7": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
}


@functools.cache
def installed():
    """By the names of their folders."""
    found = []
    for folder in sorted(Path(transformers.__file__).with_name("models").iterdir()):
        source = "".join(file.read_text(encoding="utf-8") for file in folder.glob("modeling_*.py"))
        if "@use_experts_implementation" in source or "self.experts = " in source:
            found.append(folder.name)
    return found


def tiny(architecture, **changes):
    """A stock model, towers and all, the same on every call, in which no weight is zero."""
    model_types = [name for name in CONFIG_MAPPING_NAMES if model_type_to_module_name(name) == architecture]
    auto, model_type = next((auto, name) for auto, known in _AUTO_CLASSES for name in model_types if name in known)
    config = _shrunk(CONFIG_MAPPING[model_type](), _PARTICULAR.get(architecture, {}) | changes)
    torch.manual_seed(0)
    model = auto.from_config(config, experts_implementation="eager", attn_implementation="eager")
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and not tensor.any():
            tensor.normal_(std=0.1)
    return model


def _shrunk(config, particular):
    fields, is_text = config.to_dict(), config.get_text_config() is config
    layers = getattr(config, "num_hidden_layers", None) if is_text else None
    fields.pop("per_layer_config", None)
    for name, value in fields.items():
        small = next((size for pattern, size in _SMALL.items() if re.fullmatch(pattern, name)), None)
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            fields[name] = _shrunk(inner, particular if inner is config.get_text_config() else particular.get(name, {}))
        elif isinstance(value, list) and len(value) == layers:
            kinds = list({repr(kind): kind for kind in value}.values())
            fields[name] = [small or kinds[index * len(kinds) // LAYERS] for index in range(LAYERS)]
        elif small is not None and type(value) in (int, float) and value > 0:
            fields[name] = small
        elif re.search(r"_token_(id|index)$", name) and value is not None:
            fields[name] = 0 if name == "pad_token_id" else 1
    if "qk_rope_head_dim" in fields:
        fields |= {name: size for name, size in (("head_dim", 8), ("qk_head_dim", 16)) if fields.get(name)}
    if is_text:
        fields |= {
            name: particular["vocab_size"]
            for name in fields
            if "vocab_size" in name and fields[name] and "vocab_size" in particular
        }
        fields |= {name: value for name, value in particular.items() if not name.endswith("_config")}
    if config.model_type == "qwen3_omni_moe_thinker":
        fields["vision_start_token_id"] = 1
    return type(config)(**fields)
