"""`moe-layer bench lora`: a LoRA step of the experts, beside a full training step and PEFT's `target_parameters`."""

import argparse
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from moe_layer.bench import timing
from moe_layer.bench.inputs import Inputs, make_inputs
from moe_layer.bench.steps import Results, differentiate, layer_on, on_shared_weights, relative_errors, step_of
from moe_layer.bench.workloads import BlockWorkload, find_workload
from moe_layer.core.checks import require, require_int
from moe_layer.core.types import Routing
from moe_layer.lora import add_lora, save_adapter
from moe_layer.nn.layer import MoELayer
from moe_layer.ops.api import fused_experts

TOLERANCE = 0.02  # of bf16 against fp32
OURS, FULL, PEFT = "add_lora", "full training", "PEFT (grouped_mm)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", default=["qwen3-16k"], help="presets, or sizes as TxHxIxExK")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--dropout", type=float, default=0.0, help="also time this dropout, which PEFT refuses")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    parser.add_argument("--steps", type=int, default=timing.STEPS, help="a round")
    parser.add_argument("--json", type=Path, help="also write the results here")


def run(args: argparse.Namespace) -> int:
    for name in ("rank", "rounds", "steps"):
        require_int(f"--{name}", getattr(args, name), 1)
    require(0 <= args.dropout < 1, "--dropout", "at least 0 and below 1", args.dropout)
    workloads = [find_workload(text, torch.bfloat16) for text in args.workloads]
    for workload in workloads:
        require(workload.style == "plain", "a workload", "one with Qwen3's kind of experts", workload.name)
    device = timing.default_device()
    facts = timing.environment(device, "transformers", "peft")
    print(timing.describe(facts), flush=True)
    results: list[dict[str, Any]] = []
    for workload in workloads:
        rows = _measure(workload, device, args)
        _print(workload, args.rank, rows)
        results += rows
        if args.json:
            args.json.write_text(json.dumps({"format": 1, "environment": facts, "results": results}, indent=2) + "\n")
    return int(not all(row["error"] <= TOLERANCE for row in results))


def _measure(workload: BlockWorkload, device: torch.device, args: argparse.Namespace) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    inputs = make_inputs(workload, "even", device)
    layers = {OURS: _adapted(workload, inputs, args.rank, 0.0), FULL: layer_on(inputs, workload.config())}
    if args.dropout:
        layers[f"{OURS}, dropout"] = _adapted(workload, inputs, args.rank, args.dropout)
    routing = Routing(inputs.expert_ids, inputs.weights)
    steps = {name: step_of(inputs, layer.experts, routing) for name, layer in layers.items()}
    steps[PEFT] = step_of(inputs, _under_peft(layers[OURS], inputs), inputs.expert_ids, inputs.weights)

    errors = {FULL: _worst_error(steps[FULL](), _expected(inputs, None))}
    want = _expected(inputs, layers[OURS].experts.lora)
    for name, layer in layers.items():
        if name != FULL:
            lora: Any = layer.experts.lora
            dropout, lora.dropout = lora.dropout, min(lora.dropout, 1e-12)  # the same path, with nothing dropped
            errors[name], lora.dropout = _worst_error(steps[name](), want), dropout
    errors[PEFT] = _worst_error(_in_our_layout(steps[PEFT](), workload.num_experts), want)
    del want

    times = timing.interleaved(steps, device, rounds=args.rounds, steps=args.steps)
    return [
        {
            "workload": workload.name,
            "rank": args.rank,
            "contender": name,
            "ms": time.ms,
            "spread": time.spread,
            "peak_mib": timing.peak_memory(steps[name], device),
            "error": errors[name],
        }
        for name, time in times.items()
    ]


def _adapted(workload: BlockWorkload, inputs: Inputs, rank: int, dropout: float) -> MoELayer:
    """The update is half the size of the weights, so that the check would notice its absence."""
    layer = add_lora(layer_on(inputs, workload.config()), rank, alpha=2 * rank, dropout=dropout)
    lora: Any = layer.experts.lora
    generator = torch.Generator(inputs.x.device).manual_seed(1)
    for a, b in ((lora.up_a, lora.up_b), (lora.down_a, lora.down_b)):
        nn.init.normal_(b, std=layer.config.init_std / 4 * (3 * a.shape[2] / rank) ** 0.5, generator=generator)
    return layer


def _under_peft(layer: MoELayer, inputs: Inputs) -> nn.Module:
    """transformers' experts, with the layer's adapter as PEFT loads it."""
    sizes = {"hidden_size": layer.config.hidden_size, "moe_intermediate_size": layer.config.intermediate_size}
    config = Qwen3MoeConfig(**sizes, num_experts=layer.config.num_experts, experts_implementation="grouped_mm")
    with torch.device("meta"):
        holder = nn.ModuleDict({"experts": Qwen3MoeExperts(config)})
    on_shared_weights(holder["experts"], inputs)
    with tempfile.TemporaryDirectory() as folder:
        save_adapter(layer, folder)
        peft.PeftModel.from_pretrained(holder, folder, is_trainable=True)
    return holder["experts"]


def _expected(inputs: Inputs, lora: Any) -> Results:
    """From the torch backend in fp32, on merged weights."""
    trained = inputs.experts.values() if lora is None else lora.parameters()
    x, weights, *leaves = (t.detach().float().requires_grad_() for t in (inputs.x, inputs.weights, *trained))
    up, down = leaves[:2]
    if lora is not None:
        pairs = zip(inputs.experts.values(), leaves[0::2], leaves[1::2], strict=True)
        up, down = (w.detach() + lora.alpha / lora.rank * b @ a for w, a, b in pairs)
    forward = functools.partial(fused_experts, x, up, down, inputs.expert_ids, weights, backend="torch")
    return differentiate(forward, [x, weights, *leaves], inputs.grad_output)


def _in_our_layout(results: Results, num_experts: int) -> Results:
    results[3::2] = [a.unflatten(0, (num_experts, -1)) for a in results[3::2]]
    results[4::2] = [b.unflatten(1, (-1, num_experts)).permute(2, 0, 1) for b in results[4::2]]
    return results


def _worst_error(got: Results, want: Results) -> float:
    """The largest relative norm of a difference, or NaN."""
    return float(relative_errors(got, want).max())


def _print(workload: BlockWorkload, rank: int, rows: list[dict[str, Any]]) -> None:
    print(f"\n{workload.name}: {workload.shape}, rank {rank}, forward and backward")
    print(f"{'':20}{'ms':>9}{'spread':>8}{'× add_lora':>12}{'peak MiB':>10}{'error':>9}")
    for row in rows:
        peak = "-" if row["peak_mib"] is None else f"{row['peak_mib']:,.0f}"
        print(
            f"{row['contender']:20}{row['ms']:9.2f}{row['spread']:8.0%}{row['ms'] / rows[0]['ms']:12.2f}{peak:>10}"
            f"{row['error']:9.4f}{'' if row['error'] <= TOLERANCE else '  WRONG'}",
            flush=True,
        )
