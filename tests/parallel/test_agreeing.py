"""How ranks agree on the host."""

import time
from datetime import timedelta

import torch.distributed as dist

from moe_layer.parallel.ranks import from_every_rank, host_group
from tests.ranks import run_ranks


def short_long_and_absent():
    rank = dist.get_rank()
    assert from_every_rank((rank, None)) == [(0, None), (1, None)]
    assert from_every_rank("é" * 1000 * rank) == ["", "é" * 1000]
    dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
    time.sleep(0.6 * rank)
    assert from_every_rank(rank, host_group()) == [0, 1]
    if rank == 1:
        return time.sleep(0.6)
    return from_every_rank(0)


def test_values_of_any_size_arrive_and_an_absent_rank_is_not_waited_for():
    failure, _ = run_ranks(short_long_and_absent, 2, check=False)
    assert "Timed out waiting 300ms" in failure.message, failure
