"""A model of the link to host memory when all GPUs of a node use it. One GPU alone has it about twice as fast."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from moe_layer.bench.link import modelled_link
from moe_layer.optim.optimizer import RuleOptimizer
from moe_layer.train.planning.cost import HOST_LINK_BYTES


@contextmanager
def sharing_the_hosts_link(device: torch.device) -> Iterator[None]:
    """Within the block, an optimizer's step lasts at least as long as its state takes to come and go at that rate."""
    stream, nothing = torch.cuda.Stream(device), torch.empty(1, dtype=torch.int16, device=device)

    def start_the_clock(optimizer: Any, *_: Any) -> None:
        size = optimizer.host_bytes() if isinstance(optimizer, RuleOptimizer) else 0
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            modelled_link[(1,)](nothing, nothing, 0, 0, int(1e9 * size / HOST_LINK_BYTES), 32)

    def wait_for_it(*_: Any) -> None:
        torch.cuda.current_stream(device).wait_stream(stream)

    with register_optimizer_step_pre_hook(start_the_clock), register_optimizer_step_post_hook(wait_for_it):
        yield
