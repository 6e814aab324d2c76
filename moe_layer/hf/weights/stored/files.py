"""A checkpoint seen as plain tensors, whether or not its files are quantised."""

import functools
from collections import Counter

import torch
from torch import Tensor

from moe_layer.core.boxes import Box
from moe_layer.hf.weights.stored.conversions import Conversion
from moe_layer.hf.weights.stored.hub import Snapshot
from moe_layer.hf.weights.stored.pieces import Piece
from moe_layer.hf.weights.stored.quantised import find_quantised, require_shape
from moe_layer.hf.weights.stored.schemes import UNUSED_SUFFIXES, stored_schemes
from moe_layer.hf.weights.stored.tensor_files import DTYPES, FLOAT_NAMES, TensorFiles


class WeightFiles:
    """A quantised matrix has the key that it would have in 16 bits, and its scales have none."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.name, self.folder = snapshot.origin.name, snapshot.with_weights()
        schemes = stored_schemes(self.folder, self.name)
        self.scheme = schemes[0] if schemes else None  # that of the experts
        self.tensors = TensorFiles(self.folder, self.name)
        self.quantised = find_quantised(self.tensors, schemes)
        self.file_of = dict(self.tensors.file_of)
        for key, matrix in self.quantised.items():
            self.file_of[key], *_ = [self.file_of.pop(part) for part in matrix.keys]
        if schemes:
            self.file_of = {key: file for key, file in self.file_of.items() if not key.endswith(UNUSED_SUFFIXES)}
        self._checked: set[Piece] = set()
        self._converted: tuple[Conversion | None, dict[str, Tensor]] = None, {}  # the latest

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        quantised, header = self.quantised, self.tensors.header
        return {key: quantised[key].plain_shape if key in quantised else header(key).shape for key in self.file_of}

    @functools.cached_property
    def usual_dtype(self) -> torch.dtype | None:
        """The floating-point dtype that most of the values have that are not quantised."""
        sizes: Counter[torch.dtype] = Counter()
        for key, shape in self.shapes.items():
            if key not in self.quantised and (name := self.tensors.header(key).dtype) in FLOAT_NAMES:
                sizes[DTYPES[name]] += Box.whole(shape).volume
        return max(sizes, key=sizes.__getitem__, default=None)

    def plain_dtype(self, key: str) -> torch.dtype | None:
        """None for a tensor that is quantised, or is not there."""
        return DTYPES.get(self.tensors.header(key).dtype) if key in self.file_of and key not in self.quantised else None

    def check(self, piece: Piece) -> None:
        """Raises unless the headers give the piece the shape and the scales that it needs."""
        if piece not in self._checked:
            for key in piece.stored_keys:
                self._check(key, piece.stored_shape if piece.conversion is None else self.shapes[key])
            self._checked.add(piece)

    def _check(self, key: str, shape: tuple[int, ...]) -> None:
        if key in self.quantised:
            self.quantised[key].check(shape)
            return
        header = self.tensors.header(key)
        if header.dtype.startswith(("F8", "F6", "F4", "U8", "I8")):
            lack = (
                "its config names no quantisation" if self.scheme is None else f"{self.scheme.keys(key)[1]} is missing"
            )
            raise ValueError(f"{key} is quantised ({header.dtype}) in {self.name}, and {lack}")
        require_shape(self.tensors, key, shape)

    def values(self, piece: Piece, box: Box, *, like: Tensor | None = None) -> Tensor:
        """A box of the model's tensor, with quantised values widened. `like` is the tensor that they are meant for."""
        self.check(piece)
        if piece.conversion is None:
            values = self.stored_values(piece.stored_key, piece.stored_shape, piece.index_of(box))
            values = (values.mT if piece.transposed else values).view(box.shape)
        else:
            values = self._converted_whole(piece, piece.conversion)[box.slices]
        if like is not None and like.is_floating_point() and not values.is_floating_point():
            raise ValueError(f"{piece.stored_key} is quantised ({values.dtype}) in {self.name}, and has no scales")
        return values

    def stored_values(self, key: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        return self.quantised[key].widened(shape, index) if key in self.quantised else self.tensors.values(key, index)

    def _converted_whole(self, piece: Piece, conversion: Conversion) -> Tensor:
        if self._converted[0] is not conversion:
            self._converted = None, {}  # freed before the next is made
            self._converted = conversion, conversion.to_model(self._whole)
        if (whole := self._converted[1][piece.key]).shape != piece.box.shape:
            raise ValueError(f"{self.name} makes {piece.key} of shape {list(whole.shape)}, not {list(piece.box.shape)}")
        return whole

    def _whole(self, key: str) -> Tensor:
        return self.stored_values(key, self.shapes[key], Box.whole(self.shapes[key]).slices)
