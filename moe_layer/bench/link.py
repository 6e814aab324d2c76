"""A model of NVLink on one GPU: a transfer holds a side stream and some SMs for as long as its bytes would take."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from moe_layer.bench.link_rates import Collective, link_seconds
from moe_layer.parallel.groups import COLLECTIVE_SMS
from moe_layer.parallel.wire import Arrival

_BLOCK, _LOCAL_BLOCK = 32768, 2048
_WARPS = 32  # so that no GEMM fits on the SM beside it, as with NCCL's kernels


class ModelledLink:
    """Transfers take turns, as they would on one link. Each really reads and writes its bytes.

    Like NCCL under our settings, it launches its programs one by one and not in clusters, ahead of waiting GEMMs.
    """

    sms = COLLECTIVE_SMS

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device, priority=-1)

    def carry(self, source: Tensor, target: Tensor, sent_bytes: int, collective: Collective) -> Arrival:
        """Starts filling `target` with copies of `source`."""
        words = _words(source, target)
        count = len(words[0])
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            copies, nanoseconds = len(words[1]) // max(count, 1), int(1e9 * link_seconds(collective, sent_bytes))
            modelled_link[(self.sms,)](*words, count, copies, nanoseconds, _BLOCK, num_warps=_WARPS)
            done = self._stream.record_event()

        def arrival() -> Tensor:
            torch.cuda.current_stream(self._device).wait_event(done)
            words.clear()  # until now the allocator must not hand their memory out
            return target

        return arrival


def fill_with_copies(source: Tensor, target: Tensor) -> None:
    """The same reads and writes with no wire: on the current stream, and as fast as memory allows."""
    source, target = _words(source, target)
    grid = (triton.cdiv(len(source), _LOCAL_BLOCK),)
    modelled_link[grid](source, target, len(source), len(target) // len(source), 0, _LOCAL_BLOCK)


def _words(source: Tensor, target: Tensor) -> list[Tensor]:
    """A source may have any strides, as the gradient of a sum has."""
    return [tensor.view(-1).view(torch.int16) for tensor in (source.contiguous(), target)]


@triton.jit(do_not_specialize=["copies", "nanoseconds"])
def modelled_link(source, target, count, copies, nanoseconds, BLOCK: tl.constexpr):
    deadline = globaltimer() + nanoseconds
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        words = tl.load(source + at, at < count)
        for copy in range(copies):
            tl.store(target + tl.cast(copy, tl.int64) * count + at, words, at < count)
    now = globaltimer()
    while now < deadline:
        now = globaltimer()
