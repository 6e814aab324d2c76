"""Copies a checkpoint's tensors into the parts of them that this rank holds."""

import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, pairwise, starmap
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from moe_layer.core.boxes import Box
from moe_layer.hf.internals import may_go_unused
from moe_layer.hf.weights.expert_codes import ExpertCodes
from moe_layer.hf.weights.native import native_description
from moe_layer.hf.weights.skeleton import shares
from moe_layer.hf.weights.stored.files import WeightFiles
from moe_layer.hf.weights.stored.hub import Origin, snapshot_of
from moe_layer.hf.weights.stored.pieces import Piece, distinct_keys, locate
from moe_layer.lora.peft_layers import plain_key
from moe_layer.parallel.ranks import rank

_MOST_THREADS = 16
_QUIET_SECONDS = 2.0  # a load that is over by then shows no progress
_SECONDS_BETWEEN_LINES = 10.0  # of progress, in a log


@torch.no_grad()
def fill(model: nn.Module, pieces: list[Piece], files: WeightFiles, codes: ExpertCodes) -> None:
    """Checks the header of every piece that this rank needs, and then reads them."""
    held = {plain_key(key): share for key, share in shares(model).items()}
    chunks = [(piece, chunk) for piece in pieces for chunk in _own_chunks(piece, held[piece.key].box, codes)]
    for piece in dict.fromkeys(piece for piece, _ in chunks):
        files.check(piece)

    def read(piece: Piece, chunk: Box) -> None:
        share = held[piece.key]
        if piece.key in codes.matrices:
            parts = codes.read(piece, chunk, share.local.device)
            for (key, box), part in zip(codes.boxes(piece, chunk).items(), parts, strict=True):
                held[key].local[box.within(held[key].box)].copy_(part)
        else:
            share.local[chunk.within(share.box)].copy_(files.values(piece, chunk, like=share.local))

    # The pieces of a conversion are read in turn, since they share its result, of which only one is kept.
    converted = [(piece, chunk) for piece, chunk in chunks if piece.conversion is not None]
    direct = [(piece, chunk) for piece, chunk in chunks if piece.conversion is None]
    interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES
    with _readers() as threads:
        done = chain(threads.map(lambda each: read(*each), direct), starmap(read, converted))
        for _ in tqdm(
            done, "Loading weights", len(chunks), delay=_QUIET_SECONDS, mininterval=interval, disable=rank() != 0
        ):
            pass


@contextmanager
def _readers() -> Iterator[ThreadPoolExecutor]:
    """A thread for each of this rank's cores. Reading and first touching memory wait, and release the GIL."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count, usual = max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1), torch.get_num_threads()
    threads = ThreadPoolExecutor(min(count, _MOST_THREADS), "weights", torch.set_num_threads, (1,))
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)
        torch.set_num_threads(usual)


def load_saved_weights(model: PreTrainedModel, folder: Path) -> None:
    """Fills a model without adapters or quantised experts from a folder in any layout that `from_pretrained` reads."""
    files = WeightFiles(snapshot_of(Origin.at(folder)))
    pieces = checked_pieces(model, files)
    fill(model, pieces, files, ExpertCodes(model, files, pieces, None, dequantize=True))


def _own_chunks(piece: Piece, own: Box, codes: ExpertCodes) -> list[Box]:
    if piece.key in codes.matrices:  # which are split by expert alone
        rows = codes.rows_of(piece.key, piece.box)
        return list((rows & Box((own.ranges[0], *rows.ranges[1:]))).chunks())
    return list((piece.box & own).chunks())


def pieces_by_key(model: PreTrainedModel, files: WeightFiles, *, strict: bool = True) -> dict[str, list[Piece]]:
    """Where the stored tensors lie in `model`, which has neither adapters nor quantised experts."""
    found = defaultdict(list)
    for piece in locate(model, files.shapes, converts=native_description(files.folder) is None, strict=strict):
        found[piece.key].append(piece)
    return found


def checked_pieces(model: PreTrainedModel, files: WeightFiles, heads: Collection[str] = ()) -> list[Piece]:
    """Pieces that fill every tensor exactly once, but for those of the new `heads`."""
    by_key, state, pieces = pieces_by_key(model, files), model.state_dict(), []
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

    placed = {key for located in by_key.values() for piece in located for key in piece.stored_keys}
    if unused := [key for key in files.file_of if key not in placed and not may_go_unused(model, key)]:
        warnings.warn(f"{type(model).__name__} has no use for {len(unused)} tensors, such as {unused[0]}", stacklevel=3)
    return pieces


def stores_tied_weights_apart(model: PreTrainedModel, files: WeightFiles) -> bool:
    """Whether the files hold different values for an embedding and a head that the config ties."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if ends[1] is None or getattr(ends[0], "weight", None) is not ends[1].weight:
        return False
    by_key = pieces_by_key(model, files)
    keys = [key for key, tensor in model.state_dict(keep_vars=True).items() if tensor is ends[1].weight]
    stored = [by_key[key][0] for key in keys if key in by_key]
    return any(
        not torch.equal(files.values(first, box).double(), files.values(second, box).double())
        for first, second in pairwise(stored)
        for box in first.box.chunks()
    )
