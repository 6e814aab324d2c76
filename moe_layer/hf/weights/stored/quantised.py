"""The codes and scales of a quantised matrix in a checkpoint's files."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moe_layer.core.formats import CODES_AT_A_TIME, FORMATS, SCALE_DTYPES, Format, format_named, variant_name
from moe_layer.hf.weights.stored.schemes import Scheme
from moe_layer.hf.weights.stored.tensor_files import FLOAT_NAMES, TensorFiles
from moe_layer.ops.packed import as_bytes, dequantise


def find_quantised(files: TensorFiles, schemes: Sequence[Scheme]) -> dict[str, "QuantisedMatrix"]:
    """The quantised matrices by the key that each would have in 16 bits. Their dtypes tell several schemes apart."""
    found: dict[str, Scheme] = {}
    for scheme in schemes:
        # Where codes have the weight's own key, only their scales give them away.
        mark, restored = (scheme.codes, "") if scheme.codes else (scheme.scales, scheme.scales_replace)
        for key in [key.removesuffix(mark) + restored for key in files.file_of if key.endswith(mark)]:
            codes, scales, *_ = scheme.keys(key)
            if codes not in files.file_of:
                continue
            fits = scales in files.file_of and files.header(scales).dtype in scheme.scales_dtypes
            fits = fits and files.header(codes).dtype == scheme.codes_dtype
            # What fits no scheme is left to the first, whose check then says what is wrong with it.
            if fits or (scheme is schemes[0] and not scheme.scales_replace):
                found[key] = scheme
    return {key: QuantisedMatrix(files, key, scheme) for key, scheme in found.items()}


class QuantisedMatrix:
    """A stored matrix, or a stack of them. Each `shape` is that of its plain twin."""

    def __init__(self, files: TensorFiles, key: str, scheme: Scheme) -> None:
        self.files, self.scheme = files, scheme
        self.keys, self._is_flipped = scheme.keys(key), False
        for part in self.keys:
            if part not in files.file_of:
                raise ValueError(f"{self.keys[0]} is quantised in {files.name}, and {part} is missing")

    def flipped(self) -> "QuantisedMatrix | None":
        """The same values with inputs for outputs. None unless the codes are bytes that share scales both ways."""
        height, width = self.scheme.block
        if FORMATS[self.scheme.format].bits != 8 or (height or 0) % CODES_AT_A_TIME:
            return None
        twin = copy.copy(self)
        twin.scheme = self.scheme._replace(block=(width, height), transposed=not self.scheme.transposed)
        twin._is_flipped = True
        return twin

    @property
    def format(self) -> str:
        """The name of our format for it, in which every row has scales of its own."""
        usual = FORMATS[self.scheme.format]
        scale = FLOAT_NAMES.get(self.files.header(self.keys[1]).dtype) if usual.code == "int4" else None
        return variant_name(self.scheme.format, self.scheme.block[1] or usual.group, scale or usual.scale)

    @property
    def plain_shape(self) -> tuple[int, ...]:
        """The shape of its plain twin, as far as the codes tell."""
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
            require_shape(self.files, codes, (*stack, outputs, grid[1], 16))
        else:
            word = 32 if scheme.codes_dtype == "I32" else 8
            require_shape(self.files, codes, (*stack, outputs, math.ceil(inputs * bits / word)))
        for key, sizes in ((scales, (*stack, *grid)), *((key, ()) for key in outer)):
            if not math.prod(sizes) == math.prod(self.files.header(key).shape) == 1:  # one number, in any shape
                require_shape(self.files, key, sizes)

    def rows(self, shape: tuple[int, ...], index: tuple[slice, ...]) -> list[Tensor]:
        """Whole rows, as the tensors of bytes of `format`. `index` has the stack's axis, if any, and the outputs'."""
        (*stack, rows), (*_, outputs, inputs) = index, self._oriented(shape)
        form, (height, width) = format_named(self.format), self.scheme.block
        codes = as_bytes(self._stored_rows(self.keys[0], index).flatten(len(index)))

        blocks = torch.arange(rows.start, rows.stop) // (height or outputs)
        if math.prod(self.files.header(self.keys[1]).shape) == 1:
            scales = self.files.values(self.keys[1]).view(1, 1)
        else:
            scales = self._stored_rows(self.keys[1], (*stack, slice(int(blocks[0]), int(blocks[-1]) + 1)))
        scales = _in_scale_dtype(scales, form)[..., blocks - blocks[0], :]
        scales = scales.expand(*codes.shape[:-1], form.groups(inputs) if width is None else -1)
        outer = [self.files.values(key).view(1).expand(*codes.shape[:-1], 1) for key in self.keys[2:]]
        return [codes, *map(as_bytes, (scales, *outer))]

    def widened(self, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        *rows, columns = (*index[:-2], index[-1], index[-2]) if self.scheme.transposed else index
        values = dequantise(format_named(self.format), *self.rows(shape, tuple(rows)))[..., columns]
        return values.mT if self.scheme.transposed else values

    def _stored_rows(self, key: str, index: tuple[slice, ...]) -> Tensor:
        if not self._is_flipped:
            return self.files.values(key, index)
        return self.files.values(key, (*index[:-1], slice(None), index[-1])).mT.contiguous()

    def _oriented(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.scheme.transposed else shape


def _in_scale_dtype(scales: Tensor, form: Format) -> Tensor:
    """Scales of one byte are stored as we hold them, and torch cannot index their dtypes."""
    dtype = SCALE_DTYPES[form.scale]
    if dtype.itemsize == 1:
        return scales.view(torch.uint8)
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).to(dtype)


def require_shape(files: TensorFiles, key: str, shape: tuple[int, ...]) -> None:
    if (stored := files.header(key).shape) != shape:
        raise ValueError(
            f"{key} must have shape {list(shape)} by the config, and has {list(stored)} in {files.file_of[key]}"
        )
