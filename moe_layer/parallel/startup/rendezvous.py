"""How the ranks of one attempt find each other, in a store that earlier attempts have written to.

torchrun keeps its store across restarts, with the dead ranks' addresses in it, so each attempt needs keys of its own.
TORCHELASTIC_RESTART_COUNT cannot name them: it rises only on the nodes where a worker failed. Instead, each rank draws
a ticket that was never drawn before, and rank 0 answers every ticket with a new random prefix.
"""

import json
import time
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_SECONDS_BETWEEN_LOOKS = 0.02


def fresh_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """An empty view of the launcher's store, the same on every rank."""
    store = dist.PrefixStore("moe_layer", next(dist.rendezvous("env://", timeout=timeout))[0])
    prefix = _hand_out_prefix(store, size, timeout) if rank == 0 else _ask_for_prefix(store, rank)
    return dist.PrefixStore(prefix, store)


def gather_through_store(store: dist.Store, topic: str, rank: int, size: int, value: Any) -> list[Any]:
    """Every rank's `value`, as JSON gives it back. It needs no process group, and works once for each `topic`."""
    store.set(f"{topic}/{rank}", json.dumps(value))
    texts = store.multi_get([f"{topic}/{peer}" for peer in range(size)])
    store.set(f"{topic}/read/{rank}", "")
    if rank == 0:  # It may hold the store, and may end because of what it has read.
        store.wait([f"{topic}/read/{peer}" for peer in range(size)])
    return [json.loads(text) for text in texts]


def _ask_for_prefix(store: dist.Store, rank: int) -> str:
    prefix = store.get(f"answer/{store.add('tickets', 1)}").decode()
    store.set(f"{prefix}/arrived/{rank}", "")
    return prefix


def _hand_out_prefix(store: dist.Store, size: int, timeout: timedelta) -> str:
    prefix, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + timeout.total_seconds()
    arrivals = {rank: f"{prefix}/arrived/{rank}" for rank in range(1, size)}
    while arrivals and not store.check(list(arrivals.values())):
        if time.monotonic() > deadline:
            missing = [rank for rank, key in arrivals.items() if not store.check([key])]
            raise dist.DistStoreError(f"ranks {missing} never came")
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"answer/{ticket}", prefix)
        answered = drawn
    return prefix
