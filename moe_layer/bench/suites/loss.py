"""`moe-layer bench loss`: the head and its cross-entropy, beside their three GEMMs and the peers."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.bench import command, peers, timing
from moe_layer.bench.cases import FLOOR, Case, Contender, Search, Trial, gradients_of
from moe_layer.bench.harness import Settings
from moe_layer.bench.workloads import parse_sizes
from moe_layer.ops.loss import linear_cross_entropy

PRESETS = {"qwen3-16k": (16384, 2048, 151936), "llama3-8k": (8192, 4096, 128256), "tiny": (512, 64, 1000)}
_LOGIT_STD = 3.0  # a peaked softmax, which matters to a peer that filters


@dataclass(frozen=True)
class LossWorkload:
    name: str
    sizes: tuple[int, ...]  # tokens, hidden size, vocabulary
    dtype: torch.dtype

    @property
    def shape(self) -> str:
        T, H, V = self.sizes
        dtype = str(self.dtype).removeprefix("torch.")
        return f"T={T} H={H} V={V}, {dtype}, {self.gradient_bytes / timing.MIB:.0f} MiB of gradients"

    @property
    def gradient_bytes(self) -> int:
        T, H, V = self.sizes
        return (T + V) * H * self.dtype.itemsize

    @property
    def forward_flops(self) -> int:
        T, H, V = self.sizes
        return 2 * T * H * V

    @property
    def footprint(self) -> int:
        T, _, V = self.sizes
        return 4 * self.gradient_bytes + T * V * self.dtype.itemsize


@functools.cache
def _inputs(workload: LossWorkload, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    (T, H, V), generator = workload.sizes, torch.Generator(device).manual_seed(0)
    hidden, weight = (
        torch.empty(rows, H, device=device, dtype=workload.dtype).normal_(std=std, generator=generator).requires_grad_()
        for rows, std in ((T, 1.0), (V, _LOGIT_STD / H**0.5))
    )
    return hidden, weight, torch.randint(V, (T,), device=device, generator=generator)


@functools.lru_cache(maxsize=1)
def _expected(workload: LossWorkload, device: torch.device) -> dict[str, Tensor]:
    hidden, weight, labels = _inputs(workload, device)
    hidden, weight = (tensor.detach().float().requires_grad_() for tensor in (hidden, weight))
    shares = []
    for chunk in torch.arange(len(labels), device=device).split(1024):
        share = F.cross_entropy(hidden[chunk] @ weight.T, labels[chunk], reduction="sum") / len(labels)
        share.backward()
        shares.append(share.detach())
    assert hidden.grad is not None
    assert weight.grad is not None
    return {"loss": torch.stack(shares).sum(), "d hidden": hidden.grad, "d weight": weight.grad}


def _trial(case: Case, loss: Callable[[Tensor, Tensor, Tensor], Tensor], *notes: str) -> Trial:
    hidden, weight, labels = _inputs(case.workload, case.device)
    expected = functools.partial(_expected, case.workload, case.device)
    return Trial(lambda: loss(hidden, weight, labels), gradients_of([hidden, weight], None), expected, notes)


def _floor(case: Case, search: Search) -> Trial:
    hidden, weight = (tensor.detach() for tensor in _inputs(case.workload, case.device)[:2])
    return Trial(lambda: hidden @ weight.T, lambda logits: (logits @ weight, logits.T @ hidden), None)


def _ours(case: Case, search: Search) -> Trial:
    return _trial(case, linear_cross_entropy)


def _whole_logits(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def _eager(case: Case, search: Search) -> Trial:
    return _trial(case, _whole_logits)


def _compiled(case: Case, search: Search) -> Trial:
    return _trial(case, peers.compile_alone(_whole_logits))


def _torch_chunked(case: Case, search: Search) -> Trial:
    options = torch.nn.LinearCrossEntropyOptions()  # type: ignore[attr-defined, unused-ignore]
    return _trial(case, functools.partial(F.linear_cross_entropy, options=options), "with its default options")


def _torch_chunked_obstacle(case: Case) -> str | None:
    return None if hasattr(F, "linear_cross_entropy") else f"torch {torch.__version__} has no linear_cross_entropy"


def _liger(case: Case, search: Search) -> Trial:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    if case.contender.name == "liger":
        return _trial(
            case, liger_fused_linear_cross_entropy, "its defaults: small chunks, d weight summed in its dtype"
        )
    _, H, V = case.workload.sizes
    options = {"accum_dtype": torch.float32, "chunk_mem_const": -(-V // (4 * H))}
    return _trial(case, functools.partial(liger_fused_linear_cross_entropy, **options), f"four chunks, by {options}")


def _cut(case: Case, search: Search) -> Trial:
    from cut_cross_entropy import linear_cross_entropy as cut_cross_entropy

    tiles = "it used its default tiles (CCE_AUTOTUNE=1 searches)"
    if case.contender.name == "cce":
        return _trial(case, cut_cross_entropy, "by default it drops small gradients", tiles)
    return _trial(case, functools.partial(cut_cross_entropy, filter_eps=None), tiles)


def _needs_gpu(case: Case) -> str | None:
    return None if case.device.type == "cuda" else "it needs a GPU"


def _cut_obstacle(case: Case) -> str | None:
    return _needs_gpu(case) or ("it takes bf16 or fp16" if case.workload.dtype == torch.float32 else None)


_LIGER, _CUT = ("liger_kernel.transformers.functional",), ("cut_cross_entropy",)
CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(FLOOR, "floor", _floor, parts=0),
        Contender("ours", "moe_layer", _ours, ours=True),
        Contender("eager", "whole logits", _eager, parts=0),
        Contender("compiled", "whole logits, compiled", _compiled, modules=("torch._inductor.compile_fx",)),
        Contender("torch", "torch, chunked", _torch_chunked, _torch_chunked_obstacle, parts=0),
        Contender("liger", "Liger", _liger, _needs_gpu, _LIGER),
        Contender("liger-tuned", "Liger, large chunks", _liger, _needs_gpu, _LIGER, parts=0),
        Contender("cce", "Cut Cross-Entropy", _cut, _cut_obstacle, _CUT),
        Contender("cce-exact", "Cut Cross-Entropy, unfiltered", _cut, _cut_obstacle, _CUT),
    )
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [name for name in CONTENDERS if name != FLOOR]
    about = f"TxHxV or {', '.join(PRESETS)} (default: the first, on a GPU)"
    parser.add_argument("--workloads", nargs="+", metavar="NAME", help=about)
    about = f"{', '.join(names)} (default: all)"
    parser.add_argument("--contenders", nargs="+", choices=names, default=names, metavar="NAME", help=about)
    command.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    device = timing.default_device()
    dtype, cases = command.chosen_dtype(args, device), []
    for text in args.workloads or ["qwen3-16k" if device.type == "cuda" else "tiny"]:
        workload = LossWorkload(text, PRESETS.get(text) or tuple(parse_sizes(text, "THV", ", ".join(PRESETS))), dtype)
        cases += [Case(workload, CONTENDERS[name], device) for name in (FLOOR, *args.contenders)]
    return command.run(args, list(dict.fromkeys(cases)), Settings(), ("liger-kernel", "cut-cross-entropy"))
