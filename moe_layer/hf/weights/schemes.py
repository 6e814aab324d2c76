"""How published checkpoints store a quantised matrix, from what their configs say."""

import os
from typing import Any, NamedTuple

from transformers.utils import CONFIG_NAME

from moe_layer.core.formats import CODES_AT_A_TIME
from moe_layer.hf.weights.tensor_files import find_file, read_json

_MODELOPT_CONFIG_NAME = "hf_quant_config.json"
_KNOWN = "MXFP4, FP8, symmetric int4 of compressed-tensors, and NVFP4"
# Beside a weight, and of no use to us: activations and the attention cache stay in 16 bits.
UNUSED_SUFFIXES = (".weight_shape", ".input_scale", ".input_global_scale", ".activation_scale", ".k_scale", ".v_scale")

Block = tuple[int | None, int | None]  # the outputs and inputs that share a scale. None: all


class Scheme(NamedTuple):
    """A matrix is two or three tensors, whose keys are its own with a suffix."""

    format: str  # of `core.formats`
    block: Block
    codes: str
    codes_dtype: str
    scales: str
    scales_dtypes: tuple[str, ...]
    outer_scale: str | None = None  # one number for the matrix
    transposed: bool = False  # the model holds it as [in, out]. The files never do


_WIDE = ("BF16", "F16", "F32")
_GPT_OSS = Scheme("mxfp4", (1, 32), "_blocks", "U8", "_scales", ("U8",), transposed=True)
_FP8 = Scheme("fp8", (None, None), "", "F8_E4M3", "_scale", (*_WIDE, "F8_E8M0"))
_MODELOPT = {"NVFP4": Scheme("nvfp4", (1, 16), "", "U8", "_scale", ("F8_E4M3",), "_scale_2"), "FP8": _FP8}
_COMPRESSED_TENSORS = {  # by the name of the format, and the bits of a weight
    ("pack-quantized", 4): Scheme("int4", (1, 32), "_packed", "I32", "_scale", _WIDE),
    ("nvfp4-pack-quantized", 4): Scheme(
        "nvfp4_global", (1, 16), "_packed", "U8", "_scale", ("F8_E4M3",), "_global_scale"
    ),
    ("mxfp4-pack-quantized", 4): Scheme("mxfp4", (1, 32), "_packed", "U8", "_scale", ("U8",)),
    ("float-quantized", 8): _FP8,
}


def stored_scheme(name: str | os.PathLike[str], revision: str | None = None) -> Scheme | None:
    """None for a checkpoint that is not quantised. Reads no weights."""
    config = read_json(path) if (path := find_file(name, revision, CONFIG_NAME)) else {}
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not settings and (path := find_file(name, revision, _MODELOPT_CONFIG_NAME)):
        settings = {"quant_method": "modelopt", **read_json(path)}
    try:
        return _scheme_of(settings) if settings else None
    except _Unknown as unknown:
        raise ValueError(
            f"{name} is quantised with {unknown}, and only {_KNOWN} load. Start from the 16-bit checkpoint, whose "
            'experts quantize="nf4" packs'
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the quantization_config of {name} is damaged: {error!r}") from error


class _Unknown(Exception):
    pass


def _scheme_of(settings: dict[str, Any]) -> Scheme:
    method = settings.get("quant_method")
    if method == "mxfp4":
        return _GPT_OSS
    if method == "fp8":
        if (block := settings.get("weight_block_size", (128, 128))) is None:
            return _FP8._replace(scales="_scale_inv")
        return _FP8._replace(block=_checked_block(*block), scales="_scale_inv")
    if method == "compressed-tensors":
        return _compressed_tensors_scheme(settings)
    algorithm = settings.get("quantization", settings).get("quant_algo")
    if algorithm in _MODELOPT and method in ("modelopt", None):
        return _MODELOPT[algorithm]
    raise _Unknown(f"quant_algo={algorithm!r}" if algorithm else f"quant_method={method!r}")


def _compressed_tensors_scheme(settings: dict[str, Any]) -> Scheme:
    if settings.get("transform_config"):
        raise _Unknown("rotations (transform_config)")
    schemes = set()
    for group in settings["config_groups"].values():
        weights, format = group["weights"], group.get("format") or settings["format"]
        if (scheme := _COMPRESSED_TENSORS.get((format, weights["num_bits"]))) is None:
            raise _Unknown(f"{weights['num_bits']} bits in the format {format!r}")
        if not weights.get("symmetric", True):
            raise _Unknown("zero points (symmetric=false)")
        if weights.get("actorder") in ("group", "dynamic", True):
            raise _Unknown("reordered groups (actorder=group)")
        if block := weights.get("block_structure"):
            schemes.add(scheme._replace(block=_checked_block(*block)))
        elif (size := weights.get("group_size")) not in (None, -1):
            schemes.add(scheme._replace(block=_checked_block(1, size)))
        else:
            schemes.add(scheme._replace(block=(1 if weights.get("strategy") == "channel" else None, None)))
    if len(schemes) != 1:
        raise _Unknown(f"{len(schemes)} different schemes")
    return schemes.pop()


def _checked_block(outputs: int, inputs: int) -> Block:
    if min(outputs, inputs) < 1 or inputs % CODES_AT_A_TIME:
        raise _Unknown(f"blocks of {outputs} × {inputs}, whose width is no multiple of {CODES_AT_A_TIME}")
    return outputs, inputs
