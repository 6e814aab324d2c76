"""Deals a batch's sequences to the ranks that read data."""

from dataclasses import dataclass

import numpy as np

from moe_layer.train.data.batch import NO_SEQUENCE, Batch, collate
from moe_layer.train.data.sequences import Sequences


@dataclass(frozen=True)
class Dealer:
    seq_len: int
    micro_batch_size: int
    pad_id: int
    data_rank: int = 0  # ranks that share their sequences, as under context parallelism, have the same one
    readers: int = 1  # the number of data ranks

    def deal(self, sequences: Sequences, indices: np.ndarray) -> Batch:
        """Deals micro-batches in turn, so that each holds the same sequences whatever the number of readers.

        Sequences of padding give all readers as many micro-batches.
        """
        missing = -len(indices) % (self.readers * self.micro_batch_size)
        dealt = np.pad(indices, (0, missing), constant_values=NO_SEQUENCE)
        mine = dealt.reshape(-1, self.readers, self.micro_batch_size)[:, self.data_rank]
        micro_batches = [collate(sequences, each, self.seq_len, self.pad_id) for each in mine]
        return Batch(micro_batches, *sequences.totals(indices))
