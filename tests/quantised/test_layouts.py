"""Quantised releases whose names, orientation or mix of formats are particular to them."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_layer import hf
from moe_layer.nn.packed import packed_experts
from tests.hf.architectures import tiny
from tests.hf.test_architectures import logits
from tests.hf.tiny import build
from tests.oracle import relative_error
from tests.quantised.published import SETTINGS, draw, edit_config
from tests.tiers import slow_but

BY_EXPERT, STACKED = r"experts\.\d+\.\w+\.weight$", r"experts\.\w+_proj$"
WIDE = {"moe_intermediate_size": 160}  # so that FP8's blocks have edges both ways


def as_drawn(format, pattern, rename=lambda key, suffix, tensor: (key + suffix, tensor)):
    def quantise(key, weight):
        if re.search(pattern, key):
            stored, values = draw(format, tuple(weight.shape))
            return dict(rename(key, suffix, tensor) for suffix, tensor in stored.items()), values

    return quantise


def deepseek_names(key, suffix, tensor):
    if suffix == "_blocks":
        return key, tensor.flatten(-2).view(torch.int8)
    scales = tensor.view(torch.float8_e8m0fnu) if suffix == "_scales" else tensor
    return (key.removesuffix(".weight") + ".scale", scales) if suffix else (key, tensor)


def e4m3(weight):
    return (50 * torch.randn(weight.shape)).to(torch.float8_e4m3fn)


def maverick(key, weight):
    if found := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", key):
        codes, stored = e4m3(weight.mT), {}
        scales = 1e-3 * (0.5 + torch.rand(*codes.shape[:2], 1))
        names = ("gate", "up") if found[2] == "gate_up" else ("down",)
        for expert in range(len(weight)):
            for name, part, scale in zip(
                names, codes[expert].chunk(len(names)), scales[expert].chunk(len(names)), strict=True
            ):
                stem = f"{found[1]}.{expert}.{name}_proj.weight"
                stored |= {stem: part.clone(), f"{stem}_scale": scale.clone()}
        return stored, (codes.double() * scales).mT


def per_tensor(key, weight):
    if key.endswith("q_proj.weight"):
        return {key: (codes := e4m3(weight)), f"{key}_scale": torch.tensor(2e-3)}, codes.double() * 2e-3


def mxfp8(key, weight):
    if key.endswith("o_proj.weight"):
        codes, exponents = e4m3(weight), torch.randint(116, 119, (len(weight), weight.shape[1] // 32))
        values = codes.double() * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
        return {key: codes, f"{key}_scale": exponents.to(torch.uint8)}, values


CHANNELS = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
MIXED = {"a.q_proj": "FP8", "a.o_proj": "MXFP8", "a.mlp.experts": "NVFP4"}
# The stock model, how its tensors are quantised, and what its config says.
RELEASES = {
    "Kimi-K2": (
        lambda: build("deepseek_v3"),
        [as_drawn("fp8", BY_EXPERT)],
        {"quantization_config": SETTINGS["fp8"], "model_type": "kimi_k2"},
    ),
    "DeepSeek-V4": (
        lambda: tiny("deepseek_v4"),
        [as_drawn("mxfp4", BY_EXPERT, deepseek_names), as_drawn("fp8", r"wq_a\.weight$", deepseek_names)],
        {"quantization_config": SETTINGS["fp8"], "expert_dtype": "fp4"},
    ),
    "Qwen3-VL FP8": (
        lambda: tiny("qwen3_vl_moe", **WIDE),
        [as_drawn("fp8", STACKED)],
        {"quantization_config": SETTINGS["fp8"]},
    ),
    "Llama 4 Maverick FP8": (
        lambda: build("llama4_text"),
        [maverick],
        {
            "quantization_config": {
                "quant_method": "compressed-tensors",
                "format": "float-quantized",
                "config_groups": {"0": CHANNELS},
            }
        },
    ),
    "ModelOpt mixed": (
        lambda: build("qwen3_moe"),
        [as_drawn("nvfp4", BY_EXPERT), per_tensor, mxfp8],
        {
            "quantization_config": {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {name: {"quant_algo": algorithm} for name, algorithm in MIXED.items()},
            }
        },
    ),
}


@pytest.mark.parametrize("release", slow_but(RELEASES, "Qwen3-VL FP8", "ModelOpt mixed"))
def test_it_loads_packed_or_widened_and_exports_what_plain_transformers_loads(release, tmp_path):
    make, quantisers, config = RELEASES[release]
    model, options = make(), {"attn_implementation": "eager"}
    for name in ("plain", "quantised"):
        model.save_pretrained(tmp_path / name)
    plain, packed = load_file(tmp_path / "plain/model.safetensors"), {}
    for key, weight in plain.items():
        weight = weight.mT if "VL" in release and re.search(STACKED, key) else weight
        stored, values = next(filter(None, (quantise(key, weight) for quantise in quantisers)), ({key: weight}, weight))
        plain[key] = values.to(weight.dtype).contiguous()
        packed |= stored
    save_file(plain, tmp_path / "plain/model.safetensors", {"format": "pt"})
    save_file(packed, tmp_path / "quantised/model.safetensors", {"format": "pt"})
    edit_config(tmp_path / "quantised", **config)

    want = logits(type(model).from_pretrained(tmp_path / "plain", experts_implementation="eager", **options))
    for dequantize in (False, True):
        ours = hf.from_pretrained(tmp_path / "quantised", dequantize=dequantize, **options)
        assert bool(packed_experts(ours)) != dequantize
        assert relative_error(logits(ours), want) < 2e-5
        hf.save_pretrained(ours, tmp_path / "out")
        assert relative_error(logits(type(model).from_pretrained(tmp_path / "out", **options)), want) < 2e-5


def test_what_cannot_be_read_is_named_before_any_weight_is(tmp_path):
    build("qwen3_moe").config.save_pretrained(tmp_path)
    mixed = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}},
    }
    for fields, name in (
        ({"quantization_config": mixed}, "quant_algo='W4A8_AWQ'"),
        ({"quantization_config": SETTINGS["fp8"], "expert_dtype": "int2"}, "expert_dtype='int2'"),
        ({"model_type": "remote_moe"}, "no model_type 'remote_moe'"),
    ):
        edit_config(tmp_path, **fields)
        with pytest.raises(ValueError, match=name):
            hf.from_pretrained(tmp_path)
