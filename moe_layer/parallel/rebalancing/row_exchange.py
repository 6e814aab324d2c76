"""Reorders the rows of a tensor that is sharded by row, in place and in pieces of bounded size."""

import math
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

_PIECE_BYTES = 64 * 2**20  # a rank holds up to three such pieces at a time
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # torch cannot index every dtype

Ranks = tuple[int, ...]  # a place along each mesh axis that shards the rows


class _Hop(NamedTuple):
    """One all-to-all along a mesh axis."""

    group: dist.ProcessGroup
    order: list[int]  # of the rows in hand, by destination
    send: list[int]
    receive: list[int]


def move_rows(local: Tensor, layout: DTensor, moves: dict[int, int]) -> None:
    """Row `source` goes to row `moves[source]`. Call it on every rank of the mesh.

    `local` is this rank's part of a tensor whose rows are sharded as those of `layout` are.
    """
    mesh = layout.device_mesh
    # The last axis cuts the rows into runs, and an axis before it cuts each run again.
    axes = [axis for axis in reversed(range(mesh.ndim)) if getattr(layout.placements[axis], "dim", None) == 0]
    me = tuple(mesh.get_local_rank(axis) for axis in axes)
    sizes = [mesh.size(axis) for axis in axes]
    sources, targets = ([_locate(row, len(layout), sizes) for row in rows] for rows in (moves, moves.values()))

    at = [ranks for ranks, _ in sources]
    in_hand = [move for move, ranks in enumerate(at) if ranks == me]
    leaving, hops = [sources[move][1] for move in in_hand], []
    for index, axis in enumerate(axes):
        to = [(*ranks[: index + 1], *now[index + 1 :]) for now, (ranks, _) in zip(at, targets, strict=True)]
        outgoing = sorted((to[move][index], move, place) for place, move in enumerate(in_hand))
        incoming = sorted((at[move][index], move) for move, ranks in enumerate(to) if ranks == me)
        send, receive = (Counter(row[0] for row in rows) for rows in (outgoing, incoming))
        splits = ([counts[peer] for peer in range(sizes[index])] for counts in (send, receive))
        hops.append(_Hop(mesh.get_group(axis), [place for *_, place in outgoing], *splits))
        at, in_hand = to, [move for _, move in incoming]
    arriving = [targets[move][1] for move in in_hand]

    words = local.detach().view(_WORDS[local.itemsize])
    words = words if words.ndim > 1 else words[:, None]
    most_rows = min(len(moves), len(layout) // math.prod(sizes[:1]))
    column_bytes = most_rows * math.prod(words.shape[2:]) * words.itemsize
    for piece in words.split(max(1, _PIECE_BYTES // max(1, column_bytes)), dim=1):
        rows = piece[leaving].to(mesh.device_type)
        for hop in hops:
            rows = _exchange(rows, hop)
        piece[arriving] = rows.to(piece.device)


def _locate(row: int, rows: int, sizes: list[int]) -> tuple[Ranks, int]:
    """Who holds a row, and where in its part. Each axis cuts as `torch.chunk` does."""
    ranks = []
    for size in sizes:
        rows = math.ceil(rows / size)
        rank, row = divmod(row, rows)
        ranks.append(rank)
    return tuple(ranks), row


def _exchange(rows: Tensor, hop: _Hop) -> Tensor:
    sent, received = rows[hop.order].contiguous(), rows.new_empty(sum(hop.receive), *rows.shape[1:])
    width = math.prod(rows.shape[1:]) * rows.itemsize
    target, source = (tensor.view(-1).view(torch.uint8) for tensor in (received, sent))  # gloo refuses int16
    receive, send = ([count * width for count in counts] for counts in (hop.receive, hop.send))
    dist.all_to_all_single(target, source, receive, send, group=hop.group)
    return received
