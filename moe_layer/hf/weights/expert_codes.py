"""From a checkpoint's pieces to the bytes of quantised experts: as they are stored, or quantised on the way."""

import warnings
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_layer.core.boxes import Box
from moe_layer.core.checks import require
from moe_layer.core.formats import FORMATS, format_named, variant_name
from moe_layer.hf.weights.stored.files import WeightFiles
from moe_layer.hf.weights.stored.pieces import Piece
from moe_layer.hf.weights.stored.quantised import QuantisedMatrix
from moe_layer.hf.weights.stored.schemes import Scheme
from moe_layer.hf.weights.stored.tensor_files import FLOAT_NAMES
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.nn.packed import pack_experts
from moe_layer.ops.packed import dequantise, quantise_nf4


def check_quantize(quantize: str | None, scheme: Scheme | None, name: str = "quantize") -> None:
    if scheme is None or quantize not in FORMATS:
        require(quantize in (None, "nf4"), name, "'nf4' or None for a checkpoint with plain weights", quantize)


class _Matrix(NamedTuple):
    format: str
    transposed: bool  # the plain one is [E, in, out]


class ExpertCodes:
    """Which of a skeleton's experts will be quantised, and their bytes. A checkpoint may leave some layers plain."""

    def __init__(
        self,
        model: nn.Module,
        files: WeightFiles,
        pieces: list[Piece],
        quantize: str | None,
        *,
        dequantize: bool = False,
    ) -> None:
        check_quantize(quantize, files.scheme)
        if files.scheme is not None and quantize not in (None, files.scheme.format):
            warnings.warn(f"{files.name} stays in {files.scheme.format}, and is not made {quantize}", stacklevel=3)
        self.files, self.quantize = files, quantize if files.scheme is None else None
        self.formats: dict[Experts, str] = {}
        self.matrices: dict[str, _Matrix] = {}
        by_key = defaultdict(list)
        for piece in pieces:
            by_key[piece.key].append(piece)
        for name, experts in () if dequantize else routed_experts(model):
            keys = [f"{name}.{matrix}" for matrix in experts.matrix_names]
            if format := self._format_of(experts, [piece for key in keys for piece in by_key[key]]):
                self.formats[experts] = format
                self.matrices |= dict.fromkeys(keys, _Matrix(format, experts.config.transposed))

    def make_room(self) -> None:
        for experts, format in self.formats.items():
            pack_experts(experts, format)

    def rows_of(self, key: str, box: Box) -> Box:
        """A box of a plain matrix, by expert, output and input."""
        return box.mT if self.matrices[key].transposed else box

    def boxes(self, piece: Piece, rows: Box) -> dict[str, Box]:
        """Where some of a piece's rows lie in each of the packed tensors."""
        inputs = self.rows_of(piece.key, piece.box).shape[2]
        widths = format_named(self.matrices[piece.key].format).row_bytes(inputs)
        return {piece.key + part: Box((*rows.ranges[:2], range(width))) for part, width in widths.items()}

    def read(self, piece: Piece, rows: Box, device: torch.device) -> list[Tensor]:
        """The bytes of `boxes`."""
        format, transposed = self.matrices[piece.key]
        whole = self.rows_of(piece.key, piece.box)
        rows = Box((*rows.ranges[:2], whole.ranges[2]))
        self.files.check(piece)
        if self.quantize is None:
            matrix = self._stored_matrix(piece, transposed)
            require(matrix.format == format, matrix.keys[1], "of the dtype of its layer's other scales", matrix.format)
            parts = matrix.rows(piece.stored_shape, rows.within(whole)[piece.one_expert : 2])
        else:
            values = self.files.values(piece, self.rows_of(piece.key, rows)).to(device)
            parts = list(quantise_nf4(format_named(format), values.mT if transposed else values))
        return [part.reshape(*rows.shape[:2], -1) for part in parts]

    def values(self, piece: Piece, box: Box) -> Tensor:
        """What the quantised experts compute with, as a box of the plain matrix."""
        (format, transposed), rows = self.matrices[piece.key], self.rows_of(piece.key, box)
        values = dequantise(format_named(format), *self.read(piece, rows, torch.device("cpu")))
        values = values[..., rows.ranges[2].start : rows.ranges[2].stop]
        return values.mT if transposed else values

    def _format_of(self, experts: Experts, pieces: list[Piece]) -> str | None:
        files, scheme = self.files, self.files.scheme
        stored_keys = [key for piece in pieces for key in piece.stored_keys]
        if self.quantize is not None:
            dtype = files.tensors.header(stored_keys[0]).dtype
            scale = FLOAT_NAMES[dtype] if dtype in ("BF16", "F16") else "float32"
            return variant_name("nf4", FORMATS["nf4"].group, scale)
        quantised = [key for key in stored_keys if key in files.quantised]
        if scheme is None or not quantised:
            return None
        if plain := [key for key in stored_keys if key not in files.quantised]:
            raise ValueError(f"{quantised[0]} is quantised in {files.name}, and {scheme.keys(plain[0])[1]} is missing")
        first, *_ = [self._stored_matrix(piece, experts.config.transposed) for piece in pieces]
        return first.format

    def _stored_matrix(self, piece: Piece, transposed: bool) -> QuantisedMatrix:
        """The piece's codes and scales with a row for each output. `transposed` experts hold [in, out]."""
        matrix = self.files.quantised[piece.stored_key]
        is_by_output = matrix.scheme.transposed ^ piece.transposed == transposed
        if piece.conversion is not None or (oriented := matrix if is_by_output else matrix.flipped()) is None:
            raise ValueError(
                f"{piece.stored_key} is quantised in a layout that has to be widened: pass dequantize=True, or train "
                "without adapters"
            )
        return oriented
