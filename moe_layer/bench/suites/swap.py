"""`moe-layer bench swap`: whole transformers blocks, router and shared expert included, stock and swapped."""

import argparse
import copy
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Llama4TextConfig, Qwen3MoeConfig
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from moe_layer import hf
from moe_layer.bench import timing
from moe_layer.core.checks import require, require_int

# Between two bf16 computations, each with rounding errors of its own.
TOLERANCE = 0.02


class Case(NamedTuple):
    title: str
    tokens: int
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    steps: int  # a round


CASES = {
    "qwen3": Case("Qwen3-30B-A3B", 16384, 2048, 768, 128, 8, timing.STEPS),
    "llama4": Case("Llama 4 Scout", 8192, 5120, 8192, 16, 1, 4),  # the stock block runs every expert on every token
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, help="default: 16,384 for qwen3 and 8,192 for llama4")
    parser.add_argument("--shrink", type=int, default=1, choices=(1, 2, 4, 8, 16, 32), help="divides both widths")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    parser.add_argument("--json", type=Path, help="also write the results here")


def run(args: argparse.Namespace) -> int:
    require_int("--rounds", args.rounds, 1)
    require(args.tokens is None or args.tokens > 0, "--tokens", "positive", args.tokens)
    device = timing.default_device()
    facts = timing.environment(device, "transformers")
    print(timing.describe(facts))
    results: list[dict[str, Any]] = []
    for name in args.models:
        case = CASES[name]
        case = case._replace(
            tokens=args.tokens or case.tokens,
            hidden_size=case.hidden_size // args.shrink,
            intermediate_size=case.intermediate_size // args.shrink,
        )
        rows = _measure(name, case, device, args.rounds)
        _print(case, rows)
        results += rows
        if args.json:
            args.json.write_text(json.dumps({"format": 1, "environment": facts, "results": results}, indent=2) + "\n")
    return int(not all(row["error"] <= TOLERANCE for row in results))


def _blocks(name: str, case: Case, device: torch.device) -> dict[str, nn.Module]:
    """Blocks on the same parameters, the stock one first."""
    sizes = {"hidden_size": case.hidden_size, "num_experts_per_tok": case.top_k}

    def qwen3(implementation: str) -> nn.Module:
        sparse = {"moe_intermediate_size": case.intermediate_size, "num_experts": case.num_experts}
        return Qwen3MoeSparseMoeBlock(
            Qwen3MoeConfig(**sizes, **sparse, norm_topk_prob=True, experts_implementation=implementation)
        )

    with torch.device("meta"):
        if name == "qwen3":
            blocks = {"stock (grouped_mm)": qwen3("grouped_mm"), "experts_implementation": qwen3("moe_layer")}
        else:
            sparse = {"intermediate_size": case.intermediate_size, "num_local_experts": case.num_experts}
            blocks = {"stock": Llama4TextMoe(Llama4TextConfig(**sizes, **sparse))}
    stock = next(iter(blocks.values()))
    blocks["hf.swap"] = hf.swap(copy.deepcopy(stock))
    weights = {
        key: nn.Parameter(torch.empty(value.shape, device=device, dtype=torch.bfloat16).normal_(std=0.02))
        for key, value in stock.state_dict().items()
    }
    for block in blocks.values():
        block.load_state_dict(weights, assign=True)
    return blocks


def _measure(name: str, case: Case, device: torch.device, rounds: int) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    blocks = _blocks(name, case, device)
    stock: Any = next(iter(blocks.values()))
    x = torch.randn(1, case.tokens, case.hidden_size, device=device, dtype=torch.bfloat16, requires_grad=True)
    grad_y = torch.randn_like(x)

    def step(block: nn.Module, **options: Any) -> tuple[Tensor, ...]:
        y = block(x, **options)
        y = (y[0] if isinstance(y, tuple) else y).view_as(x)
        return y.detach(), *torch.autograd.grad(y, [x, *block.parameters()], grad_y)

    # Stock routers round their logits and so choose a little differently: the check replays their choice.
    with torch.no_grad():
        expert_ids = stock.gate(x[0])[2] if name == "qwen3" else stock.router(x[0])[0].topk(case.top_k).indices
    want = step(stock)
    errors = {
        contender: _worst_error(step(block, **({"routing": expert_ids} if contender == "hf.swap" else {})), want)
        for contender, block in blocks.items()
    }
    del want

    steps = {contender: functools.partial(step, block) for contender, block in blocks.items()}
    times = timing.interleaved(steps, device, rounds=rounds, steps=case.steps)
    stock_ms = next(iter(times.values())).ms
    return [
        {
            "model": name,
            "tokens": case.tokens,
            "contender": contender,
            "ms": time.ms,
            "spread": time.spread,
            "speedup": stock_ms / time.ms,
            "peak_mib": timing.peak_memory(steps[contender], device),
            "error": errors[contender],
        }
        for contender, time in times.items()
    ]


def _worst_error(got: tuple[Tensor, ...], want: tuple[Tensor, ...]) -> float:
    """The largest relative norm of a difference, or NaN."""
    norms = [(a - b).norm(dtype=torch.float32) / b.norm(dtype=torch.float32) for a, b in zip(got, want, strict=True)]
    return float(torch.stack(norms).max())


def _print(case: Case, rows: list[dict[str, Any]]) -> None:
    sizes = " ".join(f"{letter}={size}" for letter, size in zip("THIEK", case[1:6], strict=True))
    print(f"\n{case.title} block, {sizes}, bfloat16, forward and backward")
    print(f"{'':24}{'ms':>9}{'spread':>8}{'speed-up':>10}{'peak MiB':>10}{'from stock':>12}")
    for row in rows:
        peak = "-" if row["peak_mib"] is None else f"{row['peak_mib']:,.0f}"
        verdict = "" if row["error"] <= TOLERANCE else "  WRONG"
        print(
            f"{row['contender']:24}{row['ms']:9.2f}{row['spread']:8.0%}{row['speedup']:10.2f}{peak:>10}"
            f"{row['error']:12.4f}{verdict}",
            flush=True,
        )
