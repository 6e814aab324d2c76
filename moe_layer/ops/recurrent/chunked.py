"""A recurrence in torch, chunk by chunk: the kernels' twin, and the plainest statement of their formulas."""

from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK, _CHUNK_PER_CHANNEL = 64, 16  # the second has a decay for each pair of tokens and each channel


class _Chunk:
    """Tensors are [B, heads, tokens, channels]. A decay that serves all channels has one channel."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, positions: Tensor, delta: bool
    ) -> None:
        self.q, self.k, self.v, self.strength, self.delta = q, k, v, strength, delta
        index = torch.arange(q.shape[2], device=q.device)[:, None]
        self.has_past, sees = positions > 0, (index >= index.T) & (index - index.T <= positions)
        self.sees = sees.to(q.dtype)
        summed = self.sees @ log_decay.where(self.has_past, 0)
        self.decays = (summed[:, :, :, None] - summed[:, :, None]).where(sees[..., None], -torch.inf).exp()
        self.from_start, self.to_end = summed.exp().where(positions > index, 0), self.decays[:, :, -1]
        self.across = self.from_start[:, :, -1:].mT
        self.scores = self._products(q)
        self.overlaps = (self._products(k) * strength).tril(-1) if delta else None

    def written(self, state: Tensor) -> Tensor:
        """What each token adds to the state under its key."""
        if self.overlaps is None:
            return self.v * self.strength
        errors = (self.v - (self.k * self.from_start) @ state) * self.strength
        return torch.linalg.solve_triangular(self.overlaps, errors, upper=False, unitriangular=True)

    def output(self, state: Tensor, written: Tensor) -> Tensor:
        return (self.q * self.from_start) @ state + self.scores @ written

    def next_state(self, state: Tensor, written: Tensor) -> Tensor:
        return state * self.across + (self.k * self.to_end).mT @ written

    def gradients(self, state: Tensor, dnext: Tensor, dout: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Of the incoming state; and of q, k, v, log_decay and strength."""
        q, k, strength, written = self.q, self.k, self.strength, self.written(state)
        dwrites = self.scores.mT @ dout + (k * self.to_end) @ dnext
        dstate = dnext * self.across + (q * self.from_start).mT @ dout
        dscores = dout @ written.mT
        dq = dout @ state.mT * self.from_start + _decayed_product(dscores, self.decays, k)
        dk_to_end = written @ dnext.mT * self.to_end
        dk_write = dk_to_end + _decayed_product(dscores.mT, self.decays.transpose(2, 3), q)
        dk_read = torch.zeros_like(k)
        if self.overlaps is not None:
            dwrites = torch.linalg.solve_triangular(self.overlaps.mT, dwrites, upper=True, unitriangular=True)
            dstate = dstate - (k * self.from_start * strength).mT @ dwrites
            doverlaps = -(dwrites @ written.mT).tril(-1)
            dk_read = _decayed_product(doverlaps, self.decays, k) - dwrites @ state.mT * self.from_start
            dk_write = dk_write + _decayed_product(doverlaps.mT, self.decays.transpose(2, 3), k * strength)
        dstrength = (dwrites * self.v).sum(3, keepdim=True) + (dk_read * k).sum(3, keepdim=True)
        dsummed = q * dq + k * (dk_read * strength - dk_write)
        dsummed[:, :, -1] += (k * dk_to_end).sum(2) + (state * dnext * self.across).sum(3)
        dlog_decay = (self.sees.mT @ dsummed.sum_to_size(self.from_start.shape)).where(self.has_past, 0)
        return dstate, (dq, dk_read * strength + dk_write, dwrites * strength, dlog_decay, dstrength)

    def _products(self, left: Tensor) -> Tensor:
        """[i, j]: left[i] · k[j], decayed from j to i."""
        if self.decays.shape[4] == 1:
            return left @ self.k.mT * self.decays[..., 0]
        return (left[:, :, :, None] * self.decays * self.k[:, :, None]).sum(4)


def _decayed_product(pairs: Tensor, decays: Tensor, right: Tensor) -> Tensor:
    if decays.shape[4] == 1:
        return pairs * decays[..., 0] @ right
    return (pairs[..., None] * decays * right[:, :, None]).sum(3)


class Recurrence:
    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, position_ids: Tensor, delta: bool
    ) -> None:
        self._given, self._dtype, self._delta = (q, k, v, log_decay, strength), log_decay.dtype, delta
        self._size = _CHUNK_PER_CHANNEL if log_decay.ndim == 4 else _CHUNK
        q, k = (each.repeat_interleave(v.shape[2] // k.shape[2], 2) for each in (q, k))
        pieces = map(self._pieces, (q, k, v, log_decay, strength))
        self._inputs = list(zip(*pieces, position_ids[:, None, :, None].split(self._size, 2), strict=True))
        self._zero_state = log_decay.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])

    def forward(self) -> Tensor:
        outputs = [chunk.output(state, written) for chunk, state, written in self._scan()]
        return torch.cat(outputs, 2).transpose(1, 2).to(self._given[2].dtype).contiguous()

    def backward(self, dout: Tensor) -> tuple[Tensor, ...]:
        """The gradients of q, k, v, log_decay and strength."""
        states, dstate, found = [state for _, state, _ in self._scan()], self._zero_state, []
        for inputs, state, dpiece in reversed(list(zip(self._inputs, states, self._pieces(dout), strict=True))):
            dstate, gradients = _Chunk(*inputs, self._delta).gradients(state, dstate, dpiece)  # type: ignore[call-arg]
            found.append(gradients)
        joined = (torch.cat(pieces[::-1], 2).transpose(1, 2) for pieces in zip(*found, strict=True))
        return tuple(
            gradient.unflatten(2, (given.shape[2], -1)).sum(3).reshape(given.shape).to(given.dtype).contiguous()
            for gradient, given in zip(joined, self._given, strict=True)
        )

    def _scan(self) -> Iterator[tuple[_Chunk, Tensor, Tensor]]:
        state = self._zero_state
        for inputs in self._inputs:
            chunk = _Chunk(*inputs, self._delta)  # type: ignore[call-arg]
            written = chunk.written(state)
            yield chunk, state, written
            state = chunk.next_state(state, written)

    def _pieces(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.to(self._dtype).reshape(*x.shape[:3], -1).transpose(1, 2).split(self._size, 2)
