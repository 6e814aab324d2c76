"""`from_pretrained`: published weights straight into a sharded model."""

import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils.logging import tqdm

from moe_layer.core.boxes import Box
from moe_layer.core.checks import FLOATS, require_one_of
from moe_layer.hf.internals import initialise_module, may_go_unused
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.files import WeightFiles
from moe_layer.hf.weights.origin import Origin, name_adapters_as_in, remember_origin
from moe_layer.hf.weights.packing import Packing
from moe_layer.hf.weights.pieces import Piece, distinct_keys, locate
from moe_layer.hf.weights.skeleton import Share, allocate, shares, skeleton, split_options
from moe_layer.lora import add_lora
from moe_layer.lora.peft_layers import plain_key
from moe_layer.nn.packed import refuse_training_everything
from moe_layer.parallel.ranks import failing_together, from_every_rank, rank

_QUIET_SECONDS = 2.0  # a load that is over by then shows no progress
_SECONDS_BETWEEN_LINES = 10.0  # of progress, in a log


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    ep_size: int | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    config: PreTrainedConfig | None = None,
    model_class: type | None = None,
    attn_implementation: str | None = None,
    lora: Mapping[str, Any] | None = None,
    quantize: str | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Loads an MoE from safetensors, swapped and in evaluation mode. Each rank reads only what it will hold.

    A quantised checkpoint's experts stay packed and frozen, and its other weights are widened. A head for another task
    than the checkpoint's starts at random, from rank 0's last `torch.manual_seed`, and trains beside any adapters.

    Args:
        ep_size: shards the model with `parallelize`; then call it on every rank. None: whole, on the CPU.
        dtype: by default the checkpoint's.
        config: by default the checkpoint's.
        model_class: such as `AutoModelForCausalLM`; by default the class that the config names.
        lora: keywords of `add_lora`, which then runs before the model is sharded.
        quantize: "nf4" packs the experts of a checkpoint with plain weights as they are read.
        options: `MoEConfig` fields, as for `swap`, and keywords of `parallelize`.
    """
    require_one_of("dtype", dtype, (None, *FLOATS))
    overrides, sharding = split_options(options, ep_size)
    seed = torch.initial_seed() if ep_size is None else from_every_rank(torch.initial_seed())[0]
    with failing_together(ep_size is not None):
        if config is None:
            config = AutoConfig.from_pretrained(name_or_folder, revision=revision, trust_remote_code=False)
        files = WeightFiles(name_or_folder, revision)
        model = skeleton(model_class, config, dtype=dtype or config.dtype, attn_implementation=attn_implementation)
        model.name_or_path = model.config.name_or_path = str(name_or_folder)
        remember_origin(model, Origin.at(name_or_folder, revision))
        name_adapters_as_in(config, model)
        heads = _new_heads(swap(model, **overrides), files)
        pieces = checked_pieces(model, files, heads)
        packing = Packing(model, files, pieces, quantize)
        packing.make_room()
        _initialise_heads(model, heads, seed)
        if model.can_generate() and files.find(GENERATION_CONFIG_NAME):
            model.generation_config = GenerationConfig.from_pretrained(name_or_folder, revision=revision)
        if lora is not None:
            add_lora(model, **lora)
            for head in heads.values():
                head.requires_grad_()
        elif packing.formats:
            model.register_forward_pre_hook(refuse_training_everything)

    allocate(model, ep_size, sharding, torch.device("cpu"))
    with failing_together(ep_size is not None):
        _fill({plain_key(key): share for key, share in shares(model).items()}, pieces, files, packing)
    return model.eval()


def _fill(held: dict[str, Share], pieces: list[Piece], files: WeightFiles, packing: Packing) -> None:
    chunks = [(piece, chunk) for piece in pieces for chunk in _own_chunks(piece, held[piece.key].box, packing)]
    for piece in dict.fromkeys(piece for piece, _ in chunks):
        files.check(piece)
    interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES
    shown = tqdm(chunks, desc="Loading weights", delay=_QUIET_SECONDS, mininterval=interval, disable=rank() != 0)
    for piece, chunk in shown:
        share = held[piece.key]
        if piece.key in packing.matrices:
            parts = packing.read(piece, chunk, share.local.device)
            for (key, box), part in zip(packing.boxes(piece, chunk).items(), parts, strict=True):
                held[key].local[box.within(held[key].box)].copy_(part)
        else:
            files.read(piece, chunk, into=share.local[chunk.within(share.box)])


def _own_chunks(piece: Piece, own: Box, packing: Packing) -> list[Box]:
    if piece.key in packing.matrices:  # which are split by expert alone
        rows = packing.rows_of(piece.key, piece.box)
        return list((rows & Box((own.ranges[0], *rows.ranges[1:]))).chunks())
    return list((piece.box & own).chunks())


def _new_heads(model: PreTrainedModel, files: WeightFiles) -> dict[str, nn.Module]:
    """What a class for another task puts on the base model. A language model's head is never made up."""
    if type(model).__name__ in (model.config.architectures or [type(model).__name__]) or model.base_model is model:
        return {}
    return {
        name: child
        for name, child in model.named_children()
        if child not in (model.base_model, model.get_output_embeddings())
        and all(isinstance(module, nn.Linear) for module in child.modules() if list(module.parameters(recurse=False)))
        and list(child.parameters())
        and not any(f".{name}." in f".{key}" for key in files.file_of)
    }


def _initialise_heads(model: PreTrainedModel, heads: dict[str, nn.Module], seed: int) -> None:
    for name, head in heads.items():
        warnings.warn(f"{model.name_or_path} has no weights for {name}, which starts at random", stacklevel=3)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            for module in head.to_empty(device="cpu").modules():
                initialise_module(model, module)


def checked_pieces(model: PreTrainedModel, files: WeightFiles, heads: Collection[str] = ()) -> list[Piece]:
    """Pieces that fill every tensor exactly once, but for those of the new `heads`."""
    located = locate(model, files.file_of)
    by_key = defaultdict(list)
    for piece in located:
        by_key[piece.key].append(piece)
    state, pieces = model.state_dict(), []
    for keys in distinct_keys(model):
        found = next((by_key[key] for key in keys if key in by_key), [])
        if not found and keys[0].endswith((".selection_bias", ".global_load")):
            continue  # added by an override, and zero unless an earlier run saved it
        if keys[0].partition(".")[0] in heads:
            continue
        size = state[keys[0]].numel()
        if (filled := sum(piece.box.volume for piece in found)) != size:
            raise ValueError(f"{files.name} holds {filled} values for {keys[0]}, and {type(model).__name__} has {size}")
        pieces += found

    placed = {key for piece in located for key in piece.stored_keys}
    if unused := [key for key in files.file_of if key not in placed and not may_go_unused(model, key)]:
        warnings.warn(f"{type(model).__name__} has no use for {len(unused)} tensors, such as {unused[0]}", stacklevel=3)
    return pieces
