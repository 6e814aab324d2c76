"""`moe-layer export`: a training checkpoint of either engine into a folder that plain transformers, or PEFT, loads."""

import argparse
import functools
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from moe_layer.core.boxes import Box, Fetch
from moe_layer.core.files import PARTIAL
from moe_layer.hf.modeling.families import CONFIG_FIELDS
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.files import WeightFiles
from moe_layer.hf.weights.merging import merged
from moe_layer.hf.weights.origin import Origin, name_adapters_as_in, remember_origin
from moe_layer.hf.weights.saving import stored_tokenizer
from moe_layer.hf.weights.skeleton import language_model_class, skeleton
from moe_layer.hf.weights.writer import DROPPABLE, Export, check_options
from moe_layer.lora import add_lora, peft_format
from moe_layer.lora.files import collect
from moe_layer.train.checkpoint.files import WEIGHTS, CheckpointReader, find_checkpoint
from moe_layer.train.models.lora_base import StoredBase, absolute, recorded_base
from moe_layer.train.models.source import recorded_origin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder, whose newest one is taken")
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run: an adapter for PEFT, not merged weights")
    parser.add_argument("--base", help="where the weights that the run began from are, if they have moved")
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="default: as in the checkpoint; float32 for a LoRA run, or bfloat16 if merged into quantised weights",
    )
    parser.add_argument("--max-shard-size", default="5GB", help="of each safetensors file (default: %(default)s)")
    parser.add_argument(
        "--drop",
        action="append",
        default=[],
        choices=DROPPABLE,
        help="leave this out if the architecture cannot hold it, although the outputs change",
    )


def run(args: argparse.Namespace) -> None:
    folder = find_checkpoint(args.checkpoint)
    if args.output.exists() and (not args.output.is_dir() or any(_files_in(args.output))):
        raise ValueError(f"{args.output} already exists and is not an empty folder")
    reader = CheckpointReader(folder)
    if not (folder / CONFIG_NAME).is_file():
        raise ValueError(f"the checkpoint {folder} is damaged: its {CONFIG_NAME} is missing")

    options = reader.manifest.get("config", {}).get("moe", {})
    model = skeleton(None, AutoConfig.from_pretrained(folder, trust_remote_code=False))
    swap(model, **{key: value for key, value in options.items() if key in CONFIG_FIELDS and value is not None})
    if (folder / GENERATION_CONFIG_NAME).is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    tensors = {
        key.removeprefix(WEIGHTS): torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        for key, entry in reader.tensors.items()
        if key.startswith(WEIGHTS)
    }
    dtype = getattr(torch, args.dtype) if args.dtype else None
    fetch: Fetch = functools.partial(_stored_weights, reader)
    if "lora" in reader.manifest:
        name, base = _checked_base(folder, reader.manifest, model, args.base)
        remember_origin(model, Origin.at(name))
        name_adapters_as_in(AutoConfig.from_pretrained(name, trust_remote_code=False), model)
        add_lora(model, **reader.manifest["lora"]["settings"])
        if args.adapter:
            _check_adapter_is_all(model, name, base, tensors, fetch, args.drop)
            factors = collect(model, lambda key: fetch(key, Box.whole(tensors[key].shape)).to(dtype or torch.float32))
            peft_format.write(args.output, model, factors, name)
            model.generation_config.to_json_file(args.output / GENERATION_CONFIG_NAME)
            if (tokenizer := stored_tokenizer(folder)) is not None:
                tokenizer.save_pretrained(args.output)
            print(f"Exported {folder} to {args.output} as an adapter for {name}")
            return
        tensors, fetch = merged(model, base.tensors | tensors, _either(tensors, fetch, base))
        dtype = dtype or (torch.bfloat16 if base.packing.formats else None)
    elif args.adapter:
        raise ValueError(f"--adapter is for LoRA runs, and {folder} trained all of its weights")
    elif (origin := args.base or recorded_origin(reader.manifest)) is not None:
        remember_origin(model, Origin.at(origin))
        if args.base:
            WeightFiles(args.base, None)  # raises, where a base that has gone only warns
    export = Export(model, tensors, dtype=dtype, max_shard_size=args.max_shard_size, drop=args.drop)
    export.write(args.output, export.values(fetch), stored_tokenizer(folder))
    print(f"Exported {folder} to {args.output} as {export.config.architectures[0]}")


def _files_in(folder: Path) -> list[Path]:
    """Without what an export that was killed has left."""
    return [path for path in folder.iterdir() if not path.name.startswith(PARTIAL)]


def _checked_base(
    folder: Path, manifest: dict[str, Any], model: PreTrainedModel, given: str | None
) -> tuple[str, StoredBase]:
    name = recorded_base(folder, manifest) if given is None else absolute(given)
    remedy = "Name the place of the right ones with --base"
    try:
        base = StoredBase(name, model, manifest["lora"].get("quantize"))
        digest = base.digest()
    except ValueError as error:
        raise ValueError(f"{folder} holds adapters without their frozen weights: {error}. {remedy}") from error
    if digest != manifest["lora"]["digest"]:
        raise ValueError(f"the weights of {name} are not those that {folder} was trained on. {remedy}")
    return name, base


def _check_adapter_is_all(
    model: PreTrainedModel, name: str, base: StoredBase, tensors: dict[str, Tensor], fetch: Fetch, drop: list[str]
) -> None:
    """PEFT takes the routing, and the selection bias, from the base."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    stock = swap(skeleton(language_model_class(config), config))
    try:
        check_options(model, stock, drop)
    except ValueError as error:
        raise ValueError(f"an adapter runs with the config of {name}, where {error}") from error
    for key, buffer in stock.named_buffers():
        box = Box.whole(buffer.shape)
        if key in tensors and "selection_bias" not in drop and not torch.equal(fetch(key, box).float(), base(key, box)):
            raise ValueError(
                f"an adapter would lose {key}, which training changed: export merged weights, or pass "
                "--drop selection_bias"
            )


def _either(keys: Container[str], first: Fetch, second: Fetch) -> Fetch:
    return lambda key, box: (first if key in keys else second)(key, box)


def _stored_weights(reader: CheckpointReader, key: str, box: Box) -> Tensor:
    return reader.fill(torch.empty(box.shape, dtype=reader.like(WEIGHTS + key).dtype), WEIGHTS + key, box)
