"""Adapters as vLLM and SGLang read them: each expert's projections are linear layers under their published names."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.lora.updates import Factors
from moe_layer.nn.config import MoEConfig


def split(factors: Factors, names: tuple[str, ...], config: MoEConfig) -> Iterator[tuple[str, Factors]]:
    """A stack's factors as those of single layers. The gate and the up projection get the same A."""
    for expert, (a, b) in enumerate(zip(factors.a, factors.b, strict=True)):
        for name, rows in zip(names, _rows_of_parts(len(b), len(names), config), strict=True):
            yield name.format(expert), Factors(a, b[rows], factors.scale)


def join(take: Callable[[str], Factors], names: tuple[str, ...], config: MoEConfig) -> Factors:
    """The inverse of `split`. Where the gate and the up projection have an A each, the rank is the sum of theirs."""
    parts = [_stacked([take(name.format(expert)) for expert in range(config.num_experts)]) for name in names]
    first, outputs = parts[0], sum(part.b.shape[1] for part in parts)
    shares_a = all(torch.equal(part.a, first.a) for part in parts)
    a = first.a if shares_a else torch.cat([part.a for part in parts], 1)
    b, start = torch.zeros(config.num_experts, outputs, a.shape[1], dtype=torch.float64), 0
    for part, rows in zip(parts, _rows_of_parts(outputs, len(names), config), strict=True):
        b[:, rows, start : start + part.rank] = part.b.double() * (part.scale / first.scale)
        start += 0 if shares_a else part.rank
    return Factors(a, b, first.scale)


def with_one_setting(factors: dict[str, Factors]) -> dict[str, Factors]:
    """The same updates at one rank and one scale, as SGLang knows no other."""
    widest = max(factors.values(), key=lambda each: each.rank)
    return {name: _widened(each, widest.rank, widest.scale) for name, each in factors.items()}


def _stacked(layers: list[Factors]) -> Factors:
    widest = max(layers, key=lambda each: each.rank)
    a, b, _ = zip(*(_widened(each, widest.rank, widest.scale) for each in layers), strict=True)
    if len({(each_a.shape, each_b.shape) for each_a, each_b in zip(a, b, strict=True)}) > 1:
        raise ValueError("the adapter is damaged: the factors of one layer's experts differ in shape")
    return Factors(torch.stack(a), torch.stack(b), widest.scale)


def _widened(factors: Factors, rank: int, scale: float) -> Factors:
    b: Tensor = factors.b if factors.scale == scale else factors.b * (factors.scale / scale)
    return Factors(F.pad(factors.a, (0, 0, 0, rank - factors.rank)), F.pad(b, (0, rank - factors.rank)), scale)


def _rows_of_parts(outputs: int, parts: int, config: MoEConfig) -> list[slice]:
    if config.interleaved:
        return [slice(part, None, parts) for part in range(parts)]
    return [slice(part * outputs // parts, (part + 1) * outputs // parts) for part in range(parts)]
