"""`moe-layer bench dispatch`: what one rank sends, and how long its share takes with no wire and on a modelled link."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.bench import timing
from moe_layer.bench.inputs import Inputs, make_inputs
from moe_layer.bench.link_rates import NODE_LINK
from moe_layer.bench.mirror import Link, MirrorSlots, MirrorWire
from moe_layer.bench.workloads import BlockWorkload, find_workload
from moe_layer.core.backends import BACKENDS, resolve_backend
from moe_layer.core.checks import require, require_int
from moe_layer.core.types import Routing
from moe_layer.dispatcher import Dispatcher, LocalDispatcher
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import Experts
from moe_layer.parallel.dispatch.all_to_all import AllToAllDispatcher
from moe_layer.parallel.dispatch.fixed import FixedDispatcher
from moe_layer.parallel.dispatch.traffic import TrafficMeter, dispatch_stats

_TOLERANCES = {torch.bfloat16: 0.006, torch.float32: 1e-5}
_TRIPS = 4  # out and back, forward and backward
_NODE_GPUS = 8
_NETWORK_LINK = 0.8 * 50e9  # bytes a second: an assumed share of one 400 Gb/s port
_WHOLE, _FIXED, _ON_LINK = "one device", "fixed dispatch", ", modelled link"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", help="a preset of the block suite, or TxHxIxExK (qwen3-16k; tiny on a CPU)")
    parser.add_argument("--ep", type=int, default=8, help="the EP size that is timed (%(default)s)")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    parser.add_argument("--steps", type=int, default=timing.STEPS, help="in a round")
    parser.add_argument("--kernels", action="store_true", help="also list the kernels of one rank's share")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(args: argparse.Namespace) -> int:
    device = timing.default_device()
    on_gpu = device.type == "cuda"
    name = args.workload or ("qwen3-16k" if on_gpu else "tiny")
    workload = find_workload(name, torch.bfloat16 if on_gpu else torch.float32)
    for option, minimum in (("ep", 2), ("rounds", 1), ("steps", 1)):
        require_int(f"--{option}", getattr(args, option), minimum)
    require(workload.num_experts % args.ep == 0, "--ep", f"a divisor of the {workload.num_experts} experts", args.ep)
    backend = resolve_backend(args.backend, device, workload.dtype)
    config, inputs = workload.config(backend=args.backend), make_inputs(workload, "even", device)
    facts = timing.environment(device)
    print(f"{timing.describe(facts)}\n{workload.name}: {workload.shape}, {backend} backend\n")

    print("Sent by one rank to the others, forward and backward")
    print(f"{'EP':>4}{'rows':>10}{'pairs':>10}{'pairs/row':>11}{'MiB':>10}{'MiB at a row per pair':>24}")
    traffic = []
    for ep in sorted(size for size in {2, 4, 8, args.ep} if workload.num_experts % size == 0):
        traffic.append(sent := measure_traffic(config, inputs, ep))
        print(
            f"{ep:4}{sent['rows']:10,}{sent['pairs']:10,}{sent['pairs'] / max(sent['rows'], 1):11.2f}"
            f"{sent['bytes'] / timing.MIB:10.1f}{sent['bytes_at_a_row_per_pair'] / timing.MIB:24.1f}",
            flush=True,
        )

    share = _measure_share(workload, config, inputs, args)
    if on_gpu and args.ep == _NODE_GPUS:
        print_projection(workload, share["ms"], next(sent["bytes"] for sent in traffic if sent["ep"] == args.ep))
    if args.json:
        results = {"version": 1, "environment": facts, "workload": workload.name, "backend": backend}
        args.json.write_text(json.dumps(results | {"traffic": traffic, "share": share}, indent=2) + "\n")
    return int(not share["correct"])


def measure_traffic(config: MoEConfig, inputs: Inputs, ep: int) -> dict[str, int]:
    """Counts what the real dispatcher hands to the wire."""
    meter = TrafficMeter()
    dispatcher = AllToAllDispatcher(config, MirrorWire(ep, inputs.x.device), meter)

    def stand_in(rows: Tensor, routing: Routing) -> Tensor:
        return rows * routing.weights[:, :1].to(rows.dtype)

    output = _forward(dispatcher, stand_in, inputs)
    torch.autograd.grad(output, (inputs.x, inputs.weights), inputs.grad_output)
    stats = meter.take()
    return {
        "ep": ep,
        "rows": stats.rows_sent,
        "pairs": stats.pairs_sent,
        "bytes": stats.bytes_sent,
        "bytes_at_a_row_per_pair": _TRIPS * stats.pairs_sent * config.hidden_size * inputs.x.element_size(),
    }


def print_projection(workload: BlockWorkload, share_ms: float, sent_bytes: int) -> None:
    """One layer's experts with EP inside each node and FSDP2 across nodes. `docs/scaling.md` explains the model."""
    _, H, I, E, _ = workload.sizes
    held = 3 * H * I * E // _NODE_GPUS
    dispatch_ms = 1e3 * sent_bytes / NODE_LINK
    print(
        f"\nA PROJECTION at {NODE_LINK / 1e9:.0f} GB/s inside a node and {_NETWORK_LINK / 1e9:.0f} GB/s between nodes"
    )
    print("| GPUs | Share, ms | Dispatch, ms | FSDP2, ms | Layer, ms: FSDP2 overlapped | not overlapped |")
    print("|---|---|---|---|---|---|")
    for gpus in (8, 64, 512):
        nodes = gpus // _NODE_GPUS
        fsdp_ms = 1e3 * held * (2 + 2 + 4) * (nodes - 1) / nodes / _NETWORK_LINK  # two bf16 gathers, one fp32 sum
        busy = share_ms + dispatch_ms
        cells = (share_ms, dispatch_ms, fsdp_ms, max(busy, fsdp_ms), busy + fsdp_ms)
        print(f"| {gpus} | {' | '.join(f'{cell:.1f}' for cell in cells)} |")


class _Block:
    """Everything from the routing on, over the first `count` experts."""

    def __init__(self, config: MoEConfig, inputs: Inputs, dispatcher: Dispatcher, count: int) -> None:
        self.inputs, self.experts = inputs, Experts(config, device="meta")
        self.experts.dispatcher = dispatcher
        for name, stacked in inputs.experts.items():
            self.experts.register_parameter(name, nn.Parameter(stacked.detach()[:count]))

    def forward(self) -> Tensor:
        return self.experts(self.inputs.x, Routing(self.inputs.expert_ids, self.inputs.weights))

    def backward(self, output: Tensor) -> tuple[Tensor, ...]:
        leaves = (self.inputs.x, self.inputs.weights, *self.experts.parameters())
        return output.detach(), *torch.autograd.grad(output, leaves, self.inputs.grad_output)

    def step(self) -> tuple[Tensor, ...]:
        return self.backward(self.forward())


def _forward(dispatcher: Dispatcher, experts: Callable[[Tensor, Routing], Tensor], inputs: Inputs) -> Tensor:
    transfer = dispatcher.dispatch(inputs.x, Routing(inputs.expert_ids, inputs.weights))
    return transfer.combine(experts(*transfer.receive()))


def _measure_share(
    workload: BlockWorkload, config: MoEConfig, inputs: Inputs, args: argparse.Namespace
) -> dict[str, Any]:
    """The top-level figures are counted dispatch's with no wire, and `blocks` has them all."""
    device, held, counted = inputs.x.device, workload.num_experts // args.ep, f"one rank at EP {args.ep}"
    shares = {
        f"{name}{on}": _Block(config, inputs, dispatcher, held)
        for on, link in _links(device).items()
        for name, dispatcher in zip((counted, _FIXED), _dispatchers(config, inputs, args.ep, link), strict=True)
    }
    # In the mirror, every rank's experts are this rank's.
    folded = _Block(config, inputs._replace(expert_ids=inputs.expert_ids % held), LocalDispatcher(), held)
    error = max(_largest_error(share.step(), folded.step()) for share in shares.values())
    correct = error <= _TOLERANCES[workload.dtype]

    blocks = {_WHOLE: _Block(config, inputs, LocalDispatcher(), workload.num_experts)} | shares
    memories = {name: timing.memory(block.forward, block.backward, device) for name, block in blocks.items()}
    steps = {name: block.step if counted in name else _replayed(block.step, device) for name, block in blocks.items()}
    times = timing.interleaved(steps, device, rounds=args.rounds, steps=args.steps)
    print(f"\n{'The block':36}{'ms':>8}{'spread':>8}{'ratio':>7}{'kept MiB':>10}{'peak MiB':>10}")
    rows: dict[str, dict[str, Any]] = {}
    for name, memory in memories.items():
        ms, spread, ratio = times[name].ms, times[name].spread, times[name].ms / times[_WHOLE].ms
        rows[name] = {"ms": ms, "spread": spread, "ratio": ratio, "memory_mib": memory and memory._asdict()}
        used = f"{memory.kept:10.0f}{memory.peak:10.0f}" if memory else f"{'-':>10}{'-':>10}"
        print(f"{name.replace(counted, 'counted dispatch'):36}{ms:8.2f}{spread:8.1%}{ratio:7.2f}{used}")
    ratio, verdict = rows[counted]["ratio"], "" if correct else ", which is WRONG"
    print(f"counted dispatch has ratio {ratio:.2f}; results differ by {error:.1e}{verdict}", flush=True)
    if linked := rows.get(_FIXED + _ON_LINK):
        linked |= _overlap(shares[_FIXED], linked["ms"] - rows[_FIXED]["ms"])

    for name in (counted, _FIXED) if args.kernels else ():
        kernels = timing.kernel_times(shares[name].step, device)
        print(f"\n{'ms':>8}{'calls':>7}  kernel of {name} ({sum(kernel.ms for kernel in kernels):.2f} ms in all)")
        for kernel in kernels:
            print(f"{kernel.ms:8.3f}{kernel.calls:7.0f}  {kernel.name[:100]}")
    return {"ep": args.ep, "ms": times[counted].ms, "blocks": rows, "ratio": ratio, "error": error, "correct": correct}


def _links(device: torch.device) -> dict[str, Link | None]:
    if device.type != "cuda":
        return {"": None}
    from moe_layer.bench.link import ModelledLink  # imports Triton

    return {"": None, _ON_LINK: ModelledLink(device)}


def _dispatchers(config: MoEConfig, inputs: Inputs, ep: int, link: Link | None) -> tuple[Any, Any]:
    slots = MirrorSlots(ep, config.num_experts, config.top_k, link, constants=(inputs.x, inputs.grad_output))
    counted = AllToAllDispatcher(config, MirrorWire(ep, inputs.x.device, link), TrafficMeter())
    return counted, FixedDispatcher(config, slots, TrafficMeter())


def _largest_error(results: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> float:
    pairs = zip(results, expected, strict=True)
    errors = torch.stack([(got.float() - want.float()).norm() / want.float().norm() for got, want in pairs])
    return errors.nan_to_num(math.inf).max().item()


def _replayed(step: timing.Step, device: torch.device) -> timing.Step:
    """From a CUDA graph, as the trainer runs whatever does not wait for the host."""
    if device.type != "cuda":
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def _overlap(fixed: _Block, added_ms: float) -> dict[str, float]:
    """All that the link adds counts as exposed, the GEMMs' loss of its SMs included."""
    dispatch_stats(fixed.experts)
    fixed.step()
    wire_ms = 1e3 * dispatch_stats(fixed.experts).bytes_sent / NODE_LINK
    hidden = 1 - added_ms / wire_ms
    print(f"On the MODELLED link fixed dispatch sends for {wire_ms:.2f} ms, of which {hidden:.0%} is hidden")
    return {"wire_ms": wire_ms, "hidden_share": hidden}
