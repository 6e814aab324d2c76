"""Tiny checkpoints in the published quantised layouts, with random codes, and the values that those stand for."""

import json
import math
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.hf.tiny import build

H, I = 160, 96  # no multiples of FP8's 128, so its edge blocks are partial
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
FORMATS = ("mxfp4", "fp8", "int4", "nvfp4", "nvfp4_global")


def _compressed_tensors(format, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": True, **weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


SETTINGS = {
    "mxfp4": {"quant_method": "mxfp4"},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "int4": _compressed_tensors("pack-quantized", type="int", strategy="group", group_size=32),
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "nvfp4_global": _compressed_tensors("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16),
}


def _bytes_of(nibbles):
    return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)


def draw(format, shape):
    """A matrix's tensors by the suffix of their keys, and its values in float64."""
    *stack, outputs, inputs = shape
    nibbles = torch.randint(16, shape)

    def scales(height, width, size):
        return size * (0.5 + torch.rand(*stack, math.ceil(outputs / height), math.ceil(inputs / width)))

    def spread(scale, height, width):
        return scale.double().repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :outputs, :inputs]

    if format == "mxfp4":
        exponents = torch.randint(120, 123, (*shape[:-1], inputs // 32))
        stored = {"_blocks": _bytes_of(nibbles).unflatten(-1, (-1, 16)), "_scales": exponents.to(torch.uint8)}
        return stored, E2M1[nibbles] * spread(2.0 ** (exponents - 127), 1, 32)
    if format == "fp8":
        codes, scale = (50 * torch.randn(shape)).to(torch.float8_e4m3fn), scales(128, 128, 1e-3)
        return {"": codes, "_scale_inv": scale}, codes.double() * spread(scale, 128, 128)
    if format == "int4":
        scale = scales(1, 32, 1e-2).bfloat16()
        stored = {"_packed": _bytes_of(nibbles).view(torch.int32), "_scale": scale, "_shape": torch.tensor(shape)}
        return stored, (nibbles - 8) * spread(scale, 1, 32)
    scale, outer = scales(1, 16, 20).to(torch.float8_e4m3fn), 1e-3 * (0.5 + torch.rand(()))
    values = E2M1[nibbles] * spread(scale, 1, 16)
    if format == "nvfp4":
        return {"": _bytes_of(nibbles), "_scale": scale, "_scale_2": outer}, values * outer.double()
    inverse = (1 / outer).view(1)
    return {"_packed": _bytes_of(nibbles), "_scale": scale, "_global_scale": inverse}, values / inverse.double()


def publish(folder, format, **changes):
    """Writes `folder / "quantised"`, and returns the stock model, in float64, that holds its values."""
    family, width = ("gpt_oss", "intermediate_size") if format == "mxfp4" else ("qwen3_moe", "moe_intermediate_size")
    plain, quantised = folder / "plain", folder / "quantised"
    model = build(family, hidden_size=H, **{width: I}, **changes)
    model.save_pretrained(plain)
    model.save_pretrained(quantised)
    tensors = load_file(plain / "model.safetensors")
    wide, packed = {key: tensor.double() for key, tensor in tensors.items()}, dict(tensors)
    pattern = r"experts\.(gate_up|down)_proj$" if format == "mxfp4" else r"(experts\.\d+\.\w+|q_proj)\.weight$"
    for key in filter(re.compile(pattern).search, tensors):
        stored, values = draw(format, tuple((packed[key].mT if format == "mxfp4" else packed[key]).shape))
        wide[key] = values.mT.contiguous() if format == "mxfp4" else values
        del packed[key]
        packed |= {key + suffix: tensor for suffix, tensor in stored.items()}
    save_file(wide, plain / "model.safetensors", {"format": "pt"})
    save_file(packed, quantised / "model.safetensors", {"format": "pt"})
    edit_config(quantised, quantization_config=SETTINGS[format])
    return AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float64, experts_implementation="eager")


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
