"""`moe-layer bench train-step`: forward, backward and AdamW of a whole Qwen3-MoE, stock and as the trainer runs it.

The contenders share one set of bf16 weights and one optimizer, so all fit on the GPU and can be timed in turn. The
learning rate is 0: AdamW does the same work, and every step of every contender sees the same routing.
"""

import argparse
import copy
import io
import itertools
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from moe_layer import hf, update_balance
from moe_layer.bench import timing
from moe_layer.core.checks import require_int
from moe_layer.train.data.batch import IGNORED, MicroBatch
from moe_layer.train.forward import attach_loss, compile_dense_parts
from moe_layer.train.monitor import Monitor

WIDTHS = {
    "qwen3-30b-a3b": {"vocab_size": 151_936, "hidden_size": 2048, "moe_intermediate_size": 768}
    | {"num_experts": 128, "num_experts_per_tok": 8}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    "tiny": {"vocab_size": 512, "hidden_size": 64, "moe_intermediate_size": 32}
    | {"num_experts": 8, "num_experts_per_tok": 2}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
}
STOCK, OURS, COMPILED = "transformers, grouped_mm", "moe_layer", "moe_layer, dense parts compiled"
_TOLERANCE = 0.02  # of the loss and the gradient norm: stock routers round their logits, and so choose a little apart


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=WIDTHS, default="qwen3-30b-a3b", help="whose widths (default: %(default)s)")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="in each round")
    parser.add_argument("--no-compile", action="store_true", help="leave the compiled contender out")
    parser.add_argument("--kernels", action="store_true", help="also list our slowest kernels")
    parser.add_argument("--json", type=Path, metavar="FILE")


def run(args: argparse.Namespace) -> int:
    for name in ("layers", "batch_size", "seq_len", "rounds", "steps"):
        require_int(f"--{name.replace('_', '-')}", getattr(args, name), 2 if name == "seq_len" else 1)
    device = timing.default_device()
    if device.type != "cuda" and args.model != "tiny":
        raise ValueError(f"{args.model} needs a GPU. To try the benchmark here: --model tiny --seq-len 64")
    facts = timing.environment(device, "transformers")
    print(timing.describe(facts))
    print(f"{args.model}, {args.layers} layers, {args.batch_size} × {args.seq_len:,} tokens, bf16, fused AdamW")

    bench = _Bench(
        Qwen3MoeConfig(**WIDTHS[args.model], num_hidden_layers=args.layers, norm_topk_prob=True), args, device
    )
    models = {OURS: bench.swapped(compiled=False)} | (
        {} if args.no_compile else {COMPILED: bench.swapped(compiled=True)}
    )
    losses = {STOCK: bench.stock_loss} | {name: bench.loss_of(model) for name, model in models.items()}
    checks = {name: bench.first_step(name, loss) for name, loss in losses.items()}

    best, model = list(models.items())[-1]
    measured = f"{best}, with metrics"
    checks[measured] = checks[best]
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),  # the monitor's lines
        Monitor(folder, model, device=device, steps=10**6, dtype=torch.bfloat16) as monitor,
    ):
        steps = {name: bench.step(loss, models.get(name)) for name, loss in losses.items()}
        steps[measured] = bench.step(losses[best], model, monitor)
        times = timing.interleaved(steps, device, rounds=args.rounds, steps=args.steps)
        peaks = {name: bench.peak_gib(step) for name, step in steps.items()}

    rows = [
        {"name": name, "ms": times[name].ms, "spread": times[name].spread, "peak_gib": peaks[name], **checks[name]}
        | {"tokens_per_s": bench.batch.tokens / times[name].ms * 1e3, "speedup": times[STOCK].ms / times[name].ms}
        for name in steps
    ]
    cost = times[measured].ms / times[best].ms - 1
    _print_table(rows)
    print(f"Metrics cost {cost:+.1%}.", flush=True)
    if args.json:
        settings = {name: getattr(args, name) for name in ("model", "layers", "batch_size", "seq_len")}
        report = {"format": 1, "environment": facts, **settings, "results": rows, "metrics_cost": cost}
        args.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    if args.kernels:
        for kernel in sorted(timing.kernel_times(steps[best], device), key=lambda kernel: -kernel.ms)[:30]:
            print(f"{kernel.ms:8.2f} ms {kernel.calls:5.0f} ×  {kernel.name[:100]}")

    wrong = [name for name in losses if not _agrees(checks[name], checks[STOCK])]
    for name in wrong:
        print(f"WRONG: the loss or the gradient norm of {name} is more than {_TOLERANCE:.0%} from stock's")
    return int(bool(wrong))


class _Bench:
    def __init__(self, config: Qwen3MoeConfig, args: argparse.Namespace, device: torch.device) -> None:
        torch.manual_seed(0)
        with device:
            self.stock = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation="sdpa", experts_implementation="grouped_mm"
            ).train()
            self.batch = _random_batch(args.batch_size, args.seq_len, config.vocab_size)
        self.device, self.parameters = device, list(self.stock.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=0.0, fused=True)

    def swapped(self, *, compiled: bool) -> Any:
        model = copy.deepcopy(self.stock, {id(parameter): parameter for parameter in self.parameters})
        attach_loss(hf.swap(model, skip_padding=True))
        if compiled:
            compile_dense_parts(model)
        return model

    def stock_loss(self) -> Tensor:
        return self.stock(self.batch.input_ids, labels=self.batch.input_ids, use_cache=False).loss

    def loss_of(self, model: Any) -> Callable[[], Tensor]:
        return lambda: model(self.batch) / self.batch.targets

    def first_step(self, name: str, loss_function: Callable[[], Tensor]) -> dict[str, float]:
        start = time.perf_counter()
        loss = loss_function()
        loss.backward()
        norms = [torch.linalg.vector_norm(parameter.grad, dtype=torch.float32) for parameter in self.parameters]
        self.optimizer.step()
        self.optimizer.zero_grad()
        check = {"loss": loss.item(), "grad_norm": torch.stack(norms).norm().item()}
        seconds = time.perf_counter() - start
        print(
            f"{name}: loss {check['loss']:.4f}, gradient norm {check['grad_norm']:.4f}, first step {seconds:.1f} s",
            flush=True,
        )
        return check

    def step(self, loss_function: Callable[[], Tensor], swapped: Any, monitor: Monitor | None = None) -> timing.Step:
        numbers = itertools.count(1)

        def phase(name: str) -> AbstractContextManager:
            return nullcontext() if monitor is None else monitor.phase(name)

        def step() -> None:
            with phase("forward"):
                loss = loss_function()
            with phase("backward"):
                loss.backward()
            with phase("optimizer"):
                self.optimizer.step()
                self.optimizer.zero_grad()
                if swapped is not None:
                    update_balance(swapped)
            if monitor is not None:
                monitor.end_step(next(numbers), loss=loss.detach(), grad_norm=0.0, lr=0.0, tokens=self.batch.tokens)

        return step

    def peak_gib(self, step: timing.Step) -> float | None:
        """Weights and optimizer state included."""
        beyond = timing.peak_memory(step, self.device)
        return None if beyond is None else torch.cuda.max_memory_allocated(self.device) / 2**30


def _random_batch(B: int, S: int, vocabulary: int) -> MicroBatch:
    """One document a row, so that all contenders run the same attention kernel."""
    input_ids = torch.randint(vocabulary, (B, S))
    labels = input_ids.roll(-1, 1)
    labels[:, -1] = IGNORED
    borders = torch.arange(B + 1, dtype=torch.int32) * S
    return MicroBatch(input_ids, labels, torch.arange(S).repeat(B, 1), None, borders, S, B * S, B * (S - 1))


def _agrees(ours: dict[str, float], stock: dict[str, float]) -> bool:
    return all(abs(ours[key] / stock[key] - 1) <= _TOLERANCE for key in stock)


def _print_table(rows: list[dict[str, Any]]) -> None:
    print(f"\n{'':46}{'ms':>8}{'spread':>8}{'tokens/s':>10}{'× stock':>9}{'peak GiB':>10}{'× stock':>9}")
    for row in rows:
        peak = row["peak_gib"]
        memory = f"{'-':>10}{'-':>9}" if peak is None else f"{peak:10.1f}{peak / rows[0]['peak_gib']:9.2f}"
        speed = f"{row['ms']:8.1f}{row['spread']:8.1%}{row['tokens_per_s']:10,.0f}{row['speedup']:9.2f}"
        print(f"{row['name']:46}{speed}{memory}")
