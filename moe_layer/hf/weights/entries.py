"""The tensors of an export: the model's in their published form, and those of its base that it never loaded."""

import functools
from collections.abc import Collection, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_layer.core.boxes import Box, Fetch
from moe_layer.hf.weights.container import Entry
from moe_layer.hf.weights.conversions import Conversion, destinations, stored_form
from moe_layer.hf.weights.files import WeightFiles
from moe_layer.hf.weights.pieces import Piece, locate
from moe_layer.hf.weights.tensor_files import DTYPES
from moe_layer.parallel.ranks import rank


def published_entries(stock: PreTrainedModel, tensors: dict[str, Tensor]) -> list[Entry]:
    """`tensors` are on the meta device, in the dtypes to be stored, by the keys of `stock` and in their order."""
    stored, order = stored_form(stock, tensors), {key: place for place, key in enumerate(tensors)}
    pieces = sorted(locate(stock, stored), key=lambda piece: (order[piece.key], [r.start for r in piece.box.ranges]))
    if sum(piece.box.volume for piece in pieces) != sum(tensor.numel() for tensor in tensors.values()):
        raise ValueError(f"transformers would not read back all of {type(stock).__name__} from its published layout")

    @functools.lru_cache(1)
    def converted(conversion: Conversion, fetch: Fetch) -> dict[str, Tensor]:
        state = {key: fetch(key, Box.whole(tensors[key].shape)) for key in conversion.keys if key in tensors}
        return conversion.to_stored(state) if all(value.numel() for value in state.values()) else {}

    def chunks(piece: Piece, stored_key: str, fetch: Fetch) -> Iterator[Tensor]:
        if piece.conversion is None:
            yield from (fetch(piece.key, chunk) for chunk in piece.box.chunks())
        else:  # a rank that only sends has nothing
            yield converted(piece.conversion, fetch).get(stored_key, torch.empty(0))

    by_stored_key = {key: piece for piece in pieces for key in piece.stored_keys}
    return [Entry(key, stored[key], functools.partial(chunks, piece, key)) for key, piece in by_stored_key.items()]


def carried_entries(
    stock: PreTrainedModel, base: WeightFiles, held: Collection[str], dtype: torch.dtype
) -> list[Entry]:
    """What has no place among the keys `held`, such as a tower or a prediction layer. `dtype` is for quantised ones."""

    def chunks(key: str, fetch: Fetch) -> Iterator[Tensor]:
        shape = base.plain_shape(key)
        for box in Box.whole(shape).chunks() if rank() == 0 else ():
            yield base.stored_values(key, shape, box.within(Box.whole(shape)))

    def like(key: str) -> Tensor:
        own = dtype if key in base.quantised else DTYPES[base.tensors.header(key).dtype]
        return torch.empty(base.plain_shape(key), dtype=own, device="meta")

    left = [key for key, destination in destinations(stock, base.file_of).items() if destination.key not in held]
    return [Entry(key, like(key), functools.partial(chunks, key)) for key in left]
