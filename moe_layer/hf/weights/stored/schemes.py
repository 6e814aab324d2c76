"""How published checkpoints store a quantised matrix, from what their configs say."""

from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import CONFIG_NAME

from moe_layer.core.formats import CODES_AT_A_TIME
from moe_layer.hf.weights.stored.tensor_files import read_json

_MODELOPT_CONFIG_NAME = "hf_quant_config.json"
_KNOWN = "MXFP4, FP8, MXFP8, symmetric int4 of compressed-tensors, and NVFP4"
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
    scales_replace: str = ""  # the end of the matrix's key that its scales' key lacks

    def keys(self, key: str) -> list[str]:
        """Those of the codes, the scales and any outer scale of the matrix `key`."""
        outer = [] if self.outer_scale is None else [key + self.outer_scale]
        return [key + self.codes, key.removesuffix(self.scales_replace) + self.scales, *outer]


_WIDE = ("BF16", "F16", "F32")
_GPT_OSS = Scheme("mxfp4", (1, 32), "_blocks", "U8", "_scales", ("U8",), transposed=True)
_FP8 = Scheme("fp8", (None, None), "", "F8_E4M3", "_scale", (*_WIDE, "F8_E8M0"))
_DEEPSEEK_FP4 = Scheme("mxfp4", (1, 32), "", "I8", "_scale_inv", ("F8_E8M0", "U8"))
_NVFP4 = Scheme("nvfp4", (1, 16), "", "U8", "_scale", ("F8_E4M3",), "_scale_2")
_MODELOPT = {  # activations stay in 16 bits here, so what an algorithm does to them makes no difference
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), _NVFP4),
    **dict.fromkeys(("FP8", "W8A16_FP8"), _FP8._replace(scales_dtypes=_WIDE)),
    "MXFP8": _FP8._replace(block=(1, 32), scales_dtypes=("U8", "F8_E8M0")),
}
_COMPRESSED_TENSORS = {  # by the name of the format, and the bits of a weight
    ("pack-quantized", 4): Scheme("int4", (1, 32), "_packed", "I32", "_scale", _WIDE),
    ("nvfp4-pack-quantized", 4): Scheme(
        "nvfp4_global", (1, 16), "_packed", "U8", "_scale", ("F8_E4M3",), "_global_scale"
    ),
    ("mxfp4-pack-quantized", 4): Scheme("mxfp4", (1, 32), "_packed", "U8", "_scale", ("U8",)),
    ("float-quantized", 8): _FP8,
}


def stored_schemes(folder: Path, name: str) -> list[Scheme]:
    """The schemes that a checkpoint may use, that of its experts first. It reads no weights."""
    config = read_json(path) if (path := folder / CONFIG_NAME).is_file() else {}
    text = config.get("text_config") or {}
    settings = config.get("quantization_config") or text.get("quantization_config")
    if not settings and (path := folder / _MODELOPT_CONFIG_NAME).is_file():
        settings = {"quant_method": "modelopt", **read_json(path)}
    try:
        experts = {"expert_dtype": config.get("expert_dtype") or text.get("expert_dtype")}
        return _schemes_of(experts | settings) if settings else []
    except _Unknown as unknown:
        raise ValueError(
            f"{name} is quantised with {unknown}, and only {_KNOWN} load. Start from the 16-bit checkpoint, whose "
            'experts quantize="nf4" packs'
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the quantization_config of {name} is damaged: {error!r}") from error


class _Unknown(Exception):
    pass


def _schemes_of(settings: dict[str, Any]) -> list[Scheme]:
    method = settings.get("quant_method")
    if method == "mxfp4":
        return [_GPT_OSS]
    if method == "fp8":
        return _fp8_schemes(settings)
    if method == "compressed-tensors":
        return [_compressed_tensors_scheme(settings)]
    settings = settings.get("quantization", settings)
    if settings.get("quant_algo") and (method is None or method.startswith("modelopt")):
        return _modelopt_schemes(settings)
    raise _Unknown(f"quant_method={method!r}")


def _fp8_schemes(settings: dict[str, Any]) -> list[Scheme]:
    """DeepSeek-V4 has experts in four bits beside dense layers in eight, and calls a weight's scales NAME.scale."""
    block = settings.get("weight_block_size", (128, 128))
    schemes = [_FP8._replace(block=(None, None) if block is None else _checked_block(*block), scales="_scale_inv")]
    if settings["expert_dtype"] == "fp4":
        schemes.insert(0, _DEEPSEEK_FP4)
    elif settings["expert_dtype"] not in (None, "fp8"):
        raise _Unknown(f"expert_dtype={settings['expert_dtype']!r}")
    return schemes + [scheme._replace(scales=".scale", scales_replace=".weight") for scheme in schemes]


def _modelopt_schemes(settings: dict[str, Any]) -> list[Scheme]:
    if encoding := settings.get("weight_scale_encoding"):
        raise _Unknown(f"weight_scale_encoding={encoding!r}")
    layers = settings["quantized_layers"] if settings["quant_algo"] == "MIXED_PRECISION" else {"": settings}
    algorithms = [layers[name]["quant_algo"].upper() for name in sorted(layers, key=lambda n: ".experts" not in n)]
    if unknown := [algorithm for algorithm in algorithms if algorithm not in _MODELOPT]:
        raise _Unknown(f"quant_algo={unknown[0]!r}")
    return list(dict.fromkeys(_MODELOPT[algorithm] for algorithm in algorithms))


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
