"""The tensors of an export: the model's in their published form, and those of its base that it never loaded."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_layer.core.boxes import Box, Fetch
from moe_layer.hf.weights.export.container import Entry
from moe_layer.hf.weights.export.dtypes import StoredDtypes
from moe_layer.hf.weights.export.layout import Layout
from moe_layer.hf.weights.stored.conversions import Conversion, destinations
from moe_layer.hf.weights.stored.files import WeightFiles
from moe_layer.hf.weights.stored.pieces import Piece


def trained_entries(layout: Layout, dtypes: StoredDtypes) -> list[Entry]:
    """Their chunks come from a `Fetch` by the model's own keys. On a rank that only sends, they are empty."""
    (pieces, names), own_key, state = layout.pieces(), layout.own_key, layout.whole.state_dict()
    base = None if layout.base is None else layout.base.files

    @functools.lru_cache(1)
    def converted(conversion: Conversion, fetch: Fetch) -> dict[str, Tensor]:
        whole = {key: fetch(own_key[key], Box.whole(state[key].shape)) for key in conversion.keys if key in own_key}
        return conversion.to_stored(whole) if all(value.numel() for value in whole.values()) else {}

    def converted_chunks(conversion: Conversion, stored_key: str, fetch: Fetch) -> Iterator[Tensor]:
        yield converted(conversion, fetch).get(stored_key, torch.empty(0))

    def chunks(piece: Piece, dtype: torch.dtype, fetch: Fetch) -> Iterator[Tensor]:
        for box in piece.chunks():
            values = fetch(own_key[piece.key], box)
            if values.numel() > 0 and base is not None and values.itemsize < dtype.itemsize:
                values = _with_lost_bits(values, base, piece, box)
            yield values.mT if piece.transposed and values.numel() > 0 else values

    entries = {}
    for piece in pieces:
        for key in piece.stored_keys:
            name = names.get(key, key)
            dtype = dtypes.of(own_key[piece.key], name)
            if piece.conversion is None:
                shape, read = piece.stored_shape, functools.partial(chunks, piece, dtype)
            else:
                shape, read = layout.usual_form[key].shape, functools.partial(converted_chunks, piece.conversion, key)
            entries[name] = Entry(name, torch.empty(shape, dtype=dtype, device="meta"), read)
    return list(entries.values())


def carried_entries(layout: Layout, base: WeightFiles, dtype: torch.dtype) -> list[Entry]:
    """What the model has no place for, such as a tower or a prediction layer. `dtype` is for quantised ones."""

    def chunks(key: str, fetch: Fetch) -> Iterator[Tensor]:
        for box in Box.whole(base.shapes[key]).chunks():
            yield base.stored_values(key, base.shapes[key], box.slices)

    def like(key: str) -> Tensor:
        return torch.empty(base.shapes[key], dtype=base.plain_dtype(key) or dtype, device="meta")

    left = [key for key, place in destinations(layout.whole, base.shapes).items() if place.key not in layout.own_key]
    return [Entry(key, like(key), functools.partial(chunks, key), is_carried=True) for key in left]


def _with_lost_bits(values: Tensor, base: WeightFiles, piece: Piece, box: Box) -> Tensor:
    """Where a value is still its base's, rounded as it was loaded, this gives the base's own."""
    if base.plain_dtype(piece.stored_key) is None or base.shapes[piece.stored_key] != piece.stored_shape:
        return values
    original = base.values(piece, box).to(values.device)
    return torch.where(original.to(values.dtype) == values, original, values)
