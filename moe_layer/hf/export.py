"""`moe-layer export`: a training checkpoint of either engine into a folder that plain transformers loads."""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from moe_layer.checkpoint_files import WEIGHTS, CheckpointReader, find_checkpoint
from moe_layer.hf.families import CONFIG_FIELDS
from moe_layer.hf.pieces import Box
from moe_layer.hf.saving import stored_tokenizer
from moe_layer.hf.skeleton import skeleton
from moe_layer.hf.swapping import swap
from moe_layer.hf.writer import DROPPABLE, Export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder, whose newest one is taken")
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="default: as in the checkpoint")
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
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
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
    export = Export(model, tensors, dtype=dtype, max_shard_size=args.max_shard_size, drop=args.drop)
    export.write(args.output, export.values(_ChunkReader(reader)), stored_tokenizer(folder))
    print(f"Exported {folder} to {args.output} as {export.config.architectures[0]}")


class _ChunkReader:
    """A `Fetch`. A checkpoint can only be read in the chunks that its ranks wrote, so it keeps those in use."""

    def __init__(self, reader: CheckpointReader) -> None:
        self.reader = reader
        self.kept: dict[tuple[str, Box], Tensor] = {}

    def __call__(self, key: str, box: Box) -> Tensor:
        entry = self.reader.tensors[WEIGHTS + key]
        chunks = {Box.at(chunk.offsets, chunk.sizes): chunk for chunk in entry.chunks}
        needed = [held for held in chunks if (held & box).volume > 0]
        if sum((held & box).volume for held in needed) != box.volume:
            raise ValueError(f"the checkpoint is damaged: it lacks a part of {key}")
        self.kept = {(key, held): self.kept[key, held] for held in needed if (key, held) in self.kept}
        values = torch.empty(box.shape, dtype=entry.properties.dtype)
        for held in needed:
            if (key, held) not in self.kept:
                self.kept[key, held] = self.reader.read_chunk(WEIGHTS + key, chunks[held])
            values[(held & box).within(box)] = self.kept[key, held][(held & box).within(held)]
        return values
