"""What the training loop receives. B is the micro-batch size and S the sequence length."""

from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from moe_layer.train.data.sequences import Sequences

IGNORED = -100
NO_SEQUENCE = -1  # the index of a sequence that is all padding


@dataclass(frozen=True, eq=False)
class MicroBatch:
    input_ids: Tensor  # [B, S]
    labels: Tensor  # [B, S]: the token after each position, or -100
    position_ids: Tensor  # [B, S]: from 0 in each document; padding is a document of its own
    mask: Tensor | None  # [B, S]: True for real tokens; None when all are
    cu_seqlens: Tensor  # int32: the documents' borders in the B·S tokens
    max_seqlen: int
    tokens: int  # real ones
    targets: int  # labels that count

    @property
    def packed(self) -> bool:
        """False when each sequence is one document, so that plain causal attention is right."""
        return len(self.cu_seqlens) - 1 > len(self.input_ids)

    def to(self, device: torch.device | str) -> "MicroBatch":
        """Does not wait for the device."""
        pin = torch.device(device).type == "cuda" and self.input_ids.is_cpu
        moved = {
            field.name: (value.pin_memory() if pin else value).to(device, non_blocking=pin)
            for field in fields(self)
            if isinstance(value := getattr(self, field.name), Tensor)
        }
        return replace(self, **moved)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Batch:
    micro_batches: list[MicroBatch]  # this rank's; every rank has as many
    tokens: int  # real ones, on all ranks
    targets: int  # labels that count, on all ranks


def collate(sequences: Sequences, indices: np.ndarray, seq_len: int, pad_id: int) -> MicroBatch:
    shape = (len(indices), seq_len)
    input_ids, labels = np.full(shape, pad_id, np.int64), np.full(shape, IGNORED, np.int64)
    mask = np.zeros(shape, bool)
    lengths = []
    for row, index in enumerate(indices.tolist()):
        at = 0
        for tokens, following in () if index == NO_SEQUENCE else sequences.pieces(index):
            input_ids[row, at : at + len(tokens)] = np.maximum(tokens, ~tokens)
            labels[row, at : at + len(following)] = np.where(following >= 0, following, IGNORED)
            lengths.append(len(tokens))
            at += len(tokens)
        mask[row, :at] = True
        if at < seq_len:
            lengths.append(seq_len - at)
    borders = np.cumsum([0, *lengths])
    position_ids = np.arange(borders[-1]) - np.repeat(borders[:-1], lengths)
    return MicroBatch(
        input_ids=torch.from_numpy(input_ids),
        labels=torch.from_numpy(labels),
        position_ids=torch.from_numpy(position_ids.reshape(shape)),
        mask=None if mask.all() else torch.from_numpy(mask),
        cu_seqlens=torch.from_numpy(borders.astype(np.int32)),
        max_seqlen=max(lengths),
        tokens=int(mask.sum()),
        targets=int((labels != IGNORED).sum()),
    )
