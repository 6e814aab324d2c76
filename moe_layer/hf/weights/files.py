"""A checkpoint seen as plain tensors, whether or not its files are quantised."""

import math
import os

import torch
from torch import Tensor

from moe_layer.core.boxes import Box
from moe_layer.core.formats import FORMATS, SCALE_DTYPES, Format, format_named, variant_name
from moe_layer.hf.weights.conversions import Conversion
from moe_layer.hf.weights.pieces import Piece
from moe_layer.hf.weights.schemes import UNUSED_SUFFIXES, Scheme, stored_scheme
from moe_layer.hf.weights.tensor_files import FLOAT_NAMES, TensorFiles, find_file
from moe_layer.ops.packed import as_bytes, dequantise


class WeightFiles:
    """A quantised matrix has the key that it would have in 16 bits, and its scales have none."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self.revision = name, revision
        self.scheme = scheme = stored_scheme(name, revision)
        self.tensors = TensorFiles(name, revision)
        self.file_of = dict(self.tensors.file_of)
        self.quantised: dict[str, QuantisedMatrix] = {}
        self._converted: tuple[Conversion | None, dict[str, Tensor]] = None, {}  # the latest
        if scheme is None:
            return
        # Where codes have the weight's own key, only their scales give them away.
        mark = scheme.codes or scheme.scales
        for key in [key.removesuffix(mark) for key in self.file_of if key.endswith(mark)]:
            if key + scheme.codes in self.file_of:
                self.quantised[key] = matrix = QuantisedMatrix(self.tensors, key, scheme)
                self.file_of[key], *_ = [self.file_of.pop(part) for part in matrix.keys]
        self.file_of = {key: file for key, file in self.file_of.items() if not key.endswith(UNUSED_SUFFIXES)}

    def find(self, file_name: str) -> str | None:
        return find_file(self.name, self.revision, file_name)

    def check(self, piece: Piece) -> None:
        """From the headers alone."""
        for key in piece.stored_keys:
            self._check(key, piece.stored_shape if piece.conversion is None else self.plain_shape(key))

    def plain_shape(self, key: str) -> tuple[int, ...]:
        return self.quantised[key].plain_shape if key in self.quantised else self.tensors.header(key).shape

    def _check(self, key: str, shape: tuple[int, ...]) -> None:
        if key in self.quantised:
            self.quantised[key].check(shape)
            return
        header = self.tensors.header(key)
        if header.dtype.startswith(("F8", "F6", "F4", "U8", "I8")):
            lack = (
                "its config names no quantisation" if self.scheme is None else f"{key}{self.scheme.scales} is missing"
            )
            raise ValueError(f"{key} is quantised ({header.dtype}) in {self.name}, and {lack}")
        _require_shape(self.tensors, key, shape)

    def read(self, piece: Piece, box: Box, *, into: Tensor) -> None:
        """`box` is in the model's tensor. Quantised values are widened."""
        key, values = piece.stored_key, self.values(piece, box)
        if into.is_floating_point() and not values.is_floating_point():
            raise ValueError(f"{key} is quantised ({values.dtype}) in {self.name}, and has no scales")
        into.copy_(values)

    def values(self, piece: Piece, box: Box) -> Tensor:
        self.check(piece)
        if piece.conversion is None:
            return self.stored_values(piece.stored_key, piece.stored_shape, piece.index_of(box))
        if self._converted[0] is not piece.conversion:
            self._converted = None, {}
            self._converted = piece.conversion, piece.conversion.to_model(self._whole)
        if (whole := self._converted[1][piece.key]).shape != piece.box.shape:
            raise ValueError(f"{self.name} makes {piece.key} of shape {list(whole.shape)}, not {list(piece.box.shape)}")
        return whole[piece.index_of(box)]

    def stored_values(self, key: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        return self.quantised[key].widened(shape, index) if key in self.quantised else self.tensors.values(key, index)

    def _whole(self, key: str) -> Tensor:
        shape = self.plain_shape(key)
        return self.stored_values(key, shape, tuple(slice(0, size) for size in shape))


class QuantisedMatrix:
    """A stored matrix, or a stack of them. Each `shape` is that of its plain twin."""

    def __init__(self, files: TensorFiles, key: str, scheme: Scheme) -> None:
        self.files, self.scheme = files, scheme
        self.keys = [key + part for part in (scheme.codes, scheme.scales, scheme.outer_scale) if part is not None]
        for part in self.keys:
            if part not in files.file_of:
                raise ValueError(f"{self.keys[0]} is quantised in {files.name}, and {part} is missing")

    @property
    def format(self) -> str:
        """Ours, in which every row has scales of its own."""
        usual = FORMATS[self.scheme.format]
        scale = FLOAT_NAMES.get(self.files.header(self.keys[1]).dtype) if usual.code == "int4" else None
        return variant_name(self.scheme.format, self.scheme.block[1] or usual.group, scale or usual.scale)

    @property
    def plain_shape(self) -> tuple[int, ...]:
        """As far as the codes tell."""
        header = self.files.header(self.keys[0])
        *rows, words = header.shape
        words *= rows.pop() if self.scheme.codes == "_blocks" else 1
        return self._oriented((*rows, words * (32 if header.dtype == "I32" else 8) // FORMATS[self.scheme.format].bits))

    def check(self, shape: tuple[int, ...]) -> None:
        scheme, (codes, scales, *outer) = self.scheme, self.keys
        dtypes = (scheme.codes_dtype,), scheme.scales_dtypes, ("F32",)
        for key, allowed in zip(self.keys, dtypes, strict=False):
            if (dtype := self.files.header(key).dtype) not in allowed:
                raise ValueError(f"{key} must be {' or '.join(allowed)}, and is {dtype} in {self.files.file_of[key]}")
        if len(shape) < 2:
            raise ValueError(f"{codes} is quantised, and only matrices can be")
        *stack, outputs, inputs = self._oriented(shape)
        (height, width), bits = scheme.block, FORMATS[scheme.format].bits
        grid = math.ceil(outputs / (height or outputs)), math.ceil(inputs / (width or inputs))
        if scheme.codes == "_blocks":
            _require_shape(self.files, codes, (*stack, outputs, grid[1], 16))
        else:
            word = 32 if scheme.codes_dtype == "I32" else 8
            _require_shape(self.files, codes, (*stack, outputs, math.ceil(inputs * bits / word)))
        for key, sizes in ((scales, (*stack, *grid)), *((key, ()) for key in outer)):
            if not math.prod(sizes) == math.prod(self.files.header(key).shape) == 1:  # one number, in any shape
                _require_shape(self.files, key, sizes)

    def rows(self, shape: tuple[int, ...], index: tuple[slice, ...]) -> list[Tensor]:
        """Whole rows, as the tensors of bytes of `format`. `index` has the stack's axis, if any, and the outputs'."""
        (*stack, rows), (*_, outputs, inputs) = index, self._oriented(shape)
        form, (height, width) = format_named(self.format), self.scheme.block
        codes = as_bytes(self.files.values(self.keys[0], index).flatten(len(index)))

        blocks = torch.arange(rows.start, rows.stop) // (height or outputs)
        if math.prod(self.files.header(self.keys[1]).shape) == 1:
            scales = self.files.values(self.keys[1]).view(1, 1)
        else:
            scales = self.files.values(self.keys[1], (*stack, slice(int(blocks[0]), int(blocks[-1]) + 1)))
        scales = _in_scale_dtype(scales, form)[..., blocks - blocks[0], :]
        scales = scales.expand(*codes.shape[:-1], form.groups(inputs) if width is None else -1)
        outer = [self.files.values(key).view(1).expand(*codes.shape[:-1], 1) for key in self.keys[2:]]
        return [codes, *map(as_bytes, (scales, *outer))]

    def widened(self, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        *rows, columns = (*index[:-2], index[-1], index[-2]) if self.scheme.transposed else index
        values = dequantise(format_named(self.format), *self.rows(shape, tuple(rows)))[..., columns]
        return values.mT if self.scheme.transposed else values

    def _oriented(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.scheme.transposed else shape


def _in_scale_dtype(scales: Tensor, form: Format) -> Tensor:
    """Scales of one byte are stored as we hold them, and torch cannot index their dtypes."""
    dtype = SCALE_DTYPES[form.scale]
    return scales.view(torch.uint8) if dtype.itemsize == 1 else scales.to(dtype)


def _require_shape(files: TensorFiles, key: str, shape: tuple[int, ...]) -> None:
    if (stored := files.header(key).shape) != shape:
        raise ValueError(
            f"{key} must have shape {list(shape)} by the config, and has {list(stored)} in {files.file_of[key]}"
        )
