"""A recurrence's forward and backward as sequences of launches. Backward starts again from the inputs."""

import math
from typing import Any

import torch
from torch import Tensor

from moe_layer.kernels.recurrent import chunks, gradients, per_channel, prepare, scan
from moe_layer.kernels.recurrent.tiles import TILES, WITHOUT_DELTA
from moe_layer.kernels.runtime.launch import cdiv, gpu_of, launch, next_power_of_2

_CHUNK, _FACTORS = chunks.CHUNK.value, chunks.FACTORS.value
_MOST_SHARED = 8  # heads that one program serves in turn
_NARROWEST = 16  # side of a product


def evenly_strided(x: Tensor) -> Tensor:
    """[B, S, ...] in which only the distance between tokens is free, as in a slice of a projection."""
    fits = x[0, 0].is_contiguous() and (len(x) == 1 or x.stride(0) == x.shape[1] * x.stride(1))
    return x if fits else x.contiguous()


class Recurrence:
    """The inputs, and what each chunk can compute of them without its state."""

    scanned: tuple[Tensor, ...]  # the scans' queries, and their keys for reading and for writing
    channel_decays: Tensor | None

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, position_ids: Tensor, delta: bool
    ) -> None:
        self.q, self.k, self.v = map(evenly_strided, (q, k, v))
        self.position_ids, self.is_per_channel = position_ids.contiguous(), log_decay.ndim == 4
        self.B, self.S, self.heads, self.V = v.shape
        self.K, self.group, self.chunks = k.shape[3], self.heads // k.shape[2], cdiv(self.S, _CHUNK)
        self.tiles = TILES if delta else TILES | WITHOUT_DELTA
        self.strides = self.q.stride(1), self.k.stride(1)
        self.factors = self._for_cells(_FACTORS, _CHUNK, dtype=torch.float32)
        self.scores = self._for_cells(_CHUNK, _CHUNK)
        self.inverses = self._for_cells(_CHUNK, _CHUNK) if delta else None
        if self.is_per_channel:
            self._prepare_per_channel(log_decay.contiguous(), strength.contiguous())
        else:
            self._prepare("prepare", prepare.moe_recurrent_prepare, log_decay.contiguous(), strength.contiguous())
            self.scanned, self.channel_decays = (self.q, self.k, self.k), None

    def forward(self) -> Tensor:
        return self._scan("scan", None)

    def backward(self, dout: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The gradients of q, k, v, log_decay and strength."""
        B, S, heads, K, V = self.B, self.S, self.heads, self.K, self.V
        dout, states = dout.contiguous(), self._for_cells(V, K)
        written = self._scan("scan_states", states)
        dwrites, dstates = self._scan_back(dout)

        name = "channel_gradients" if self.is_per_channel else "key_gradients"
        shared = 1 if self.is_per_channel else math.gcd(self.group, _MOST_SHARED)
        teams, block_k = heads // shared, self._block(name, K)
        blocks = cdiv(K, block_k)
        dq, dk, dv = dout.new_empty(B, S, teams, K), dout.new_empty(B, S, teams, K), torch.empty_like(dout)
        dscores = dout.new_empty(B, self.chunks, teams, _CHUNK, _CHUNK)
        doverlaps = None if self.inverses is None else torch.empty_like(dscores)
        dlog_decay = self.factors.new_empty((B, S, heads, K) if self.is_per_channel else (1 + blocks, B, S, heads))
        dstrength = self.factors.new_empty(1 if self.inverses is None else 1 + blocks, B, S, heads)
        self._launch(
            "pair_gradients",
            gradients.moe_recurrent_pair_gradients,
            (teams, self.chunks),
            (self.q, self.k, self.v, self.position_ids, self.factors, written, dout, dwrites),
            (dv, dscores, doverlaps, None if self.is_per_channel else dlog_decay, dstrength),
            (S, *self.strides, self.v.stride(1), heads, self.group, shared),
            (K, V, _whole(K), self._block("pair_gradients", V)),
        )
        self._launch(
            name,
            per_channel.moe_recurrent_channel_gradients
            if self.is_per_channel
            else gradients.moe_recurrent_key_gradients,
            (teams * blocks, self.chunks),
            (self.q, self.k, self.position_ids, self.factors, written, states, dout, dwrites, dstates),
            (dscores, doverlaps, dq, dk, dlog_decay, dstrength),
            (self.log2_decays,) if self.is_per_channel else (),
            (S, *self.strides, heads, self.group),
            () if self.is_per_channel else (shared,),
            (K, V, block_k, _whole(V)),
        )
        if shared != self.group:
            dq, dk = (each.unflatten(2, (self.k.shape[2], -1)).sum(3) for each in (dq, dk))
        return dq, dk, dv, dlog_decay if self.is_per_channel else dlog_decay.sum(0), dstrength.sum(0)

    def _prepare(self, name: str, kernel: Any, decays: Tensor, strength: Tensor) -> None:
        self._launch(
            name,
            kernel,
            (self.heads, self.chunks),
            (self.q, self.k, decays, strength, self.position_ids, self.factors, self.scores, self.inverses),
            (self.S, *self.strides, self.heads, self.group, self.K, self._block(name, self.K)),
        )

    def _prepare_per_channel(self, log_decay: Tensor, strength: Tensor) -> None:
        self.log2_decays = self._for_cells(_CHUNK, self.K, dtype=torch.float32)
        self.channel_decays = self._for_cells(self.K, dtype=torch.float32)
        self.scanned = tuple(self.k.new_empty(log_decay.shape) for _ in range(3))
        block = self._block("channel_decays", self.K)
        self._launch(
            "channel_decays",
            per_channel.moe_recurrent_channel_decays,
            (self.heads * cdiv(self.K, block), self.chunks),
            (self.q, self.k, log_decay, self.position_ids, self.log2_decays, self.channel_decays, *self.scanned),
            (self.S, *self.strides, self.heads, self.group, self.K, block),
        )
        self._prepare("channel_prepare", per_channel.moe_recurrent_channel_prepare, self.log2_decays, strength)

    def _scan(self, name: str, states: Tensor | None) -> Tensor:
        out = self.v.new_empty(self.v.shape)
        self._launch_scan(name, scan.moe_recurrent_scan, (self.v, out, states), self.v.stride(1))
        return out

    def _scan_back(self, dout: Tensor) -> tuple[Tensor, Tensor]:
        dwrites, dstates = torch.empty_like(dout), self._for_cells(self.V, self.K)
        self._launch_scan("scan_back", scan.moe_recurrent_scan_back, (dout, dwrites, dstates))
        return dwrites, dstates

    def _launch_scan(self, name: str, kernel: Any, tensors: tuple[Tensor | None, ...], *strides: int) -> None:
        (q, k, _), block = self.scanned, self._block(name, self.V)
        self._launch(
            name,
            kernel,
            (cdiv(self.V, block), self.heads),
            (*self.scanned, self.factors, self.channel_decays, self.scores, self.inverses, *tensors),
            (self.S, q.stride(1), k.stride(1), *strides),
            (self.heads, self.heads // k.shape[2], self.K, self.V, _whole(self.K), block),
        )

    def _launch(self, name: str, kernel: Any, grid: tuple[int, int], *groups: tuple[Any, ...]) -> None:
        device, arguments = self.v.device, (argument for group in groups for argument in group)
        launch(kernel, (*grid, self.B), device, *arguments, **self.tiles[name].options(gpu_of(device)))

    def _block(self, name: str, width: int) -> int:
        return min(self.tiles[name].block, _whole(width))

    def _for_cells(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.v.new_empty(self.B, self.chunks, self.heads, *shape, dtype=dtype)


def _whole(width: int) -> int:
    return max(next_power_of_2(width), _NARROWEST)
