"""Checks, with no GPU, that every relaunch calls the kernel that Triton would. Runs where the interpreter is off."""

import torch

from moe_layer.kernels import relaunch, rows, sort
from moe_layer.kernels.launch import dry_run
from moe_layer.kernels.offline import compile_for
from moe_layer.kernels.tuning.search import Problem
from tests.kernels.compile_cases import CARDS, block_launches

CARD = CARDS["sm_90"]


def launches():
    """Calls that differ in what Triton specialises on, and in what it does not."""
    x, index = torch.empty(4097, dtype=torch.bfloat16), torch.empty(64, 2, dtype=torch.int32)
    with dry_run(CARD) as found:
        for source in (x[:4096], x[1:], x[:4096].half()):
            for count in (1, 16, 37):
                for weights in (None, index.float()):
                    rows.gather_rows(source.view(64, 64), index.flatten()[:count], 2, weights)
        for tokens in (1, 50, 64):
            sort.sort_pairs(index[:tokens], 4, 2 * tokens)
    for backend in ("triton", "hopper"):
        for tokens in (70, 71):
            found += block_launches(CARD, backend, Problem(tokens, 64, 64, 2, 2), {})[:5]
    return found


class StandIn:
    """A kernel whose launches note which compilation ran, and by which way."""

    def __init__(self, launch, log):
        self.fn, self.params, self.launch, self.log = launch.kernel.fn, launch.kernel.params, launch, log

    def __getitem__(self, grid):
        def first_launch(*arguments, **options):
            compiled, log = compile_for(CARD, self.launch), self.log
            log.append(("triton", compiled))
            return type("Compiled", (), {"__getitem__": lambda _, grid: lambda *_: log.append(("direct", compiled))})()

        return first_launch


def main():
    log, calls = [], launches()
    for launch in calls * 3:
        relaunch.call(StandIn(launch, log), launch.grid, 0, launch.arguments, launch.options)
        assert log[-1][1] is compile_for(CARD, launch), launch.kernel
    slow, kernels = sum(way == "triton" for way, _ in log), len({id(kernel) for _, kernel in log})
    assert kernels <= slow <= kernels + 5 < len(calls), "token counts must not each take the slow way"
    print(*{kernel.name for _, kernel in log})


if __name__ == "__main__":
    main()
