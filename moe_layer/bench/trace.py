"""Where the time of a profiled step went, read from the trace that `train.profile_step` writes."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from moe_layer.bench.timing import Kernel

_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_KINDS = {  # the first whose pattern is in a kernel's name
    "attention": "attention|flash|fmha|triton_tem",
    "routing, sorting and summing rows": "^moe_(route|sort|tile|combine|gather|sum|pair|group)",
    "quantising and unpacking": "quantise",
    "the experts' GEMMs": "^moe_(?!adamw|cross_entropy)",
    "dense GEMMs and the head": "nvjet|gemm|cutlass|cublas",
    "the optimizer": "adamw|multi_tensor",
    "compiled norms, rotations and sums": "^triton_",
    "casts, copies and the rest": "",
}


class Profile(NamedTuple):
    idle_share: float  # of the time from the step's first kernel to its last
    kinds: dict[str, float]  # ms
    kernels: list[Kernel]  # the slowest first


def read_trace(path: Path) -> Profile | None:
    """None if nothing ran on a GPU."""
    events = [event for event in json.loads(path.read_bytes())["traceEvents"] if event.get("cat") in _ON_DEVICE]
    if not events:
        return None
    events.sort(key=lambda event: event["ts"])
    idle, busy_until, durations = 0.0, events[0]["ts"], defaultdict(list)
    for event in events:
        idle += max(event["ts"] - busy_until, 0)
        busy_until = max(busy_until, event["ts"] + event["dur"])
        durations[event["name"]].append(event["dur"] / 1e3)
    kernels = sorted((Kernel(name, len(ms), sum(ms)) for name, ms in durations.items()), key=lambda each: -each.ms)
    kinds = dict.fromkeys(_KINDS, 0.0)
    for kernel in kernels:
        kinds[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, kernel.name))] += kernel.ms
    return Profile(idle / (busy_until - events[0]["ts"]), {kind: ms for kind, ms in kinds.items() if ms}, kernels)
