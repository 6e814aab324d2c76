"""`moe-layer export`: a training checkpoint of either engine into a folder that plain transformers, or PEFT, loads."""

import argparse
import functools
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from moe_layer.core.boxes import Box, Fetch
from moe_layer.core.files import PARTIAL
from moe_layer.hf.modeling.families import CONFIG_FIELDS
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.export.merging import merged
from moe_layer.hf.weights.export.tokenizer_files import stored_tokenizer, write_tokenizer
from moe_layer.hf.weights.origin import name_adapters_as_in, remember_origin
from moe_layer.hf.weights.skeleton import skeleton
from moe_layer.hf.weights.stored.configs import read_config
from moe_layer.hf.weights.stored.hub import Origin, snapshot_of
from moe_layer.hf.weights.writer import Export
from moe_layer.lora import add_lora
from moe_layer.lora.base import base_of
from moe_layer.lora.files import DROPPABLE, collect, write_adapter
from moe_layer.lora.peft_format import StoredAdapter
from moe_layer.lora.updates import find_updates
from moe_layer.parallel.checkpoint.manifest import WEIGHTS
from moe_layer.parallel.checkpoint.reader import CheckpointReader
from moe_layer.parallel.unrounded import unrounded_keys
from moe_layer.train.checkpoint.files import find_checkpoint
from moe_layer.train.models.lora_base import StoredBase, adapted_in, recorded_base
from moe_layer.train.models.source import recorded_origin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder, whose newest one is taken")
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run: an adapter for PEFT, not merged weights")
    parser.add_argument("--by-expert", action="store_true", help="with --adapter: laid out as vLLM and SGLang read it")
    parser.add_argument(
        "--own-layout",
        action="store_true",
        help="write a model that plain transformers cannot run as it is, for moe_layer.hf.from_pretrained",
    )
    parser.add_argument("--base", help="where the weights that the run began from are, if they have moved")
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="default: as in the base, and float32 where that would round training away, as for merged adapters",
    )
    parser.add_argument("--max-shard-size", default="5GB", help="of each safetensors file (default: %(default)s)")
    parser.add_argument(
        "--drop",
        action="append",
        default=[],
        choices=DROPPABLE,
        help="leave this out if the architecture or an adapter cannot hold it, although the outputs change. base: "
        "go without the other files and tensors of a base that has gone",
    )


def run(args: argparse.Namespace) -> None:
    folder = find_checkpoint(args.checkpoint)
    if args.output.exists() and (not args.output.is_dir() or any(_files_in(args.output))):
        raise ValueError(f"{args.output} already exists and is not an empty folder")
    reader = CheckpointReader(folder)
    if args.adapter and "lora" not in reader.manifest:
        raise ValueError(f"--adapter is for LoRA runs, and {folder} trained all of its weights")
    if not args.adapter and (args.by_expert or "config" in args.drop):
        raise ValueError(f"{'--by-expert' if args.by_expert else '--drop config'} needs --adapter")

    model, dtype = _model_of(folder, reader.manifest), getattr(torch, args.dtype) if args.dtype else None
    tensors = {key.removeprefix(WEIGHTS): reader.like(key) for key in reader.tensors if key.startswith(WEIGHTS)}
    fetch: Fetch = functools.partial(_stored_weights, reader)
    in_bf16 = reader.manifest.get("config", {}).get("train", {}).get("precision") == "bf16"
    unrounded, unchanged = unrounded_keys(model), set[str]()
    if "lora" in reader.manifest:
        base = _checked_base(folder, reader.manifest, model, args.base)
        name_adapters_as_in(read_config(base.files.folder), model)
        add_lora(model, **reader.manifest["lora"]["settings"] | {"modules": adapted_in(reader.tensors)})
        if args.adapter:
            return _export_adapter(args, folder, model, base, tensors, fetch)
        unchanged = {key for key in base.tensors if base.is_plain(key)} - find_updates(model).keys()
        frozen = {
            key: like.bfloat16() if in_bf16 and key not in unrounded else like for key, like in base.tensors.items()
        }
        tensors, fetch = merged(model, frozen | tensors, _either(tensors, fetch, base))
    elif _find_base(model, reader.manifest, args.base) and in_bf16:
        # The run computed with its master weights rounded to bf16, so the base's dtype loses nothing of it.
        weights = dict(model.named_parameters()).keys() - unrounded
        tensors |= {key: tensors[key].bfloat16() for key in weights & tensors.keys()}

    def fits(key: str, narrow: torch.dtype) -> bool:
        if key in unchanged or key not in unrounded:
            return key in unchanged
        values = fetch(key, Box.whole(tensors[key].shape))
        return torch.equal(values.to(narrow).to(values.dtype), values)

    options = {"max_shard_size": args.max_shard_size, "drop": args.drop, "or_native": args.own_layout}
    export = Export(model, tensors, dtype=dtype, fits=fits, **options)
    if export.missing_base and "base" not in args.drop:
        raise ValueError(
            f"an export of {folder} would lack the other files and tensors of the model, because "
            f"{export.missing_base}. Name its place with --base, or go without them with --drop base"
        )
    if args.base and export.base is None and not (export.missing_base or export.obstacle):
        raise ValueError(f"--base {args.base} holds another kind of model than the {type(model).__name__} of {folder}")
    export.write(args.output, export.values(fetch), stored_tokenizer(folder))
    print(f"Exported {folder} to {args.output} as {export.config.get('architectures', [type(model).__name__])[0]}")


def _model_of(folder: Path, manifest: dict[str, Any]) -> PreTrainedModel:
    """The run's swapped model, on the meta device."""
    if not (folder / CONFIG_NAME).is_file():
        raise ValueError(f"the checkpoint {folder} is damaged: its {CONFIG_NAME} is missing")
    options = manifest.get("config", {}).get("moe", {})
    model = skeleton(None, read_config(folder))
    swap(model, **{key: value for key, value in options.items() if key in CONFIG_FIELDS and value is not None})
    if (folder / GENERATION_CONFIG_NAME).is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _find_base(model: PreTrainedModel, manifest: dict[str, Any], given: str | None) -> bool:
    """Tells the model of a run that trained all weights where it began. False if it began at random."""
    if (name := given or recorded_origin(manifest)) is None:
        return False
    remember_origin(model, Origin.at(name))
    return True


def _export_adapter(
    args: argparse.Namespace,
    folder: Path,
    model: PreTrainedModel,
    base: StoredBase,
    tensors: dict[str, Tensor],
    fetch: Fetch,
) -> None:
    published, dtype = base_of(model), getattr(torch, args.dtype or "float32")
    published.quantize = base.codes.quantize
    published.check_settings(args.drop)
    for key, buffer in model.named_buffers():  # PEFT takes the selection bias from the base
        box = Box.whole(buffer.shape)
        is_compared = key in tensors and not key.endswith("global_load") and "selection_bias" not in args.drop
        if is_compared and not torch.equal(fetch(key, box).float(), base(key, box)):
            raise ValueError(
                f"an adapter would lose {key}, which training changed: export merged weights, or pass "
                "--drop selection_bias"
            )
    factors = collect(model, lambda key: fetch(key, Box.whole(tensors[key].shape)).to(dtype))
    write_adapter(args.output, published, StoredAdapter(factors, {}), by_expert=args.by_expert)
    model.generation_config.to_json_file(args.output / GENERATION_CONFIG_NAME)
    write_tokenizer(args.output, stored_tokenizer(folder), base.files.folder)
    print(f"Exported {folder} to {args.output} as an adapter for {published.name}")


def _files_in(folder: Path) -> list[Path]:
    """What a folder holds, apart from what an export that was killed has left."""
    return [path for path in folder.iterdir() if not path.name.startswith(PARTIAL)]


def _checked_base(folder: Path, manifest: dict[str, Any], model: PreTrainedModel, given: str | None) -> StoredBase:
    """Finds the frozen weights of a LoRA run, and tells the model where they are."""
    name = given or recorded_base(folder, manifest)
    remedy = "Name the place of the right ones with --base"
    try:
        base = StoredBase(name, model, manifest["lora"].get("quantize"))
        digest = base.digest()
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(f"{folder} holds adapters without their frozen weights: {error}. {remedy}") from error
    if digest != manifest["lora"]["digest"]:
        raise ValueError(f"the weights of {name} are not those that {folder} was trained on. {remedy}")
    remember_origin(model, snapshot_of(Origin.at(name)).origin)
    return base


def _either(keys: Container[str], first: Fetch, second: Fetch) -> Fetch:
    return lambda key, box: (first if key in keys else second)(key, box)


def _stored_weights(reader: CheckpointReader, key: str, box: Box) -> Tensor:
    return reader.fill(torch.empty(box.shape, dtype=reader.like(WEIGHTS + key).dtype), WEIGHTS + key, box)
