"""The problem sizes of the block suite."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import torch

from moe_layer.core.checks import require
from moe_layer.nn.config import MoEConfig

# How a family's layer differs from softmax, top-k and SwiGLU on [E, out, in] weights.
_STYLES: dict[str, dict[str, Any]] = {
    "plain": {},
    "llama4": {"score": "sigmoid", "score_before_topk": False, "pre_mul": True, "transposed": True},
    "gpt-oss": {
        "score_before_topk": False,
        "router_bias": True,
        "activation": "clamped_swiglu",
        "expert_bias": True,
        "transposed": True,
        "interleaved": True,
    },
}


@dataclass(frozen=True)
class BlockWorkload:
    name: str
    tokens: int
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    style: str = "plain"
    dtype: torch.dtype = torch.bfloat16

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        return self.tokens, self.hidden_size, self.intermediate_size, self.num_experts, self.top_k

    @property
    def shape(self) -> str:
        sizes = " ".join(f"{letter}={size}" for letter, size in zip("THIEK", self.sizes, strict=True))
        return f"{sizes}, {str(self.dtype).removeprefix('torch.')}"

    @property
    def forward_flops(self) -> int:
        T, H, I, _, K = self.sizes
        return 6 * T * K * H * I

    @property
    def footprint(self) -> int:
        T, H, I, E, K = self.sizes
        return self.dtype.itemsize * (2 * 3 * E * H * I + T * K * (2 * H + 5 * I) + 8 * T * H)

    def config(self, **overrides: Any) -> MoEConfig:
        options = {"renormalize": self.style == "plain" and self.top_k > 1, **_STYLES[self.style], **overrides}
        return MoEConfig(*self.sizes[1:], **options)


STANDARD = ("qwen3-16k", "fine-24k", "llama4-8k", "qwen3-1k")
PRESETS = {
    workload.name: workload
    for workload in (
        BlockWorkload("qwen3-16k", 16384, 2048, 768, 128, 8),
        BlockWorkload("fine-24k", 24576, 1536, 256, 128, 8),
        BlockWorkload("llama4-8k", 8192, 5120, 8192, 16, 1),
        BlockWorkload("qwen3-1k", 1024, 2048, 768, 128, 8),
        BlockWorkload("qwen3-30b-a3b", 8192, 2048, 768, 128, 8),
        BlockWorkload("llama4-scout", 8192, 5120, 8192, 16, 1, "llama4"),
        BlockWorkload("mixtral-8x7b", 8192, 4096, 14336, 8, 2),
        BlockWorkload("gpt-oss-20b", 8192, 2880, 2880, 32, 4, "gpt-oss"),
        BlockWorkload("deepseek-v3-shard", 4096, 7168, 2048, 32, 8),  # the pairs that one of 8 ranks computes
        BlockWorkload("tiny", 512, 128, 64, 8, 2),
    )
}


def parse_sizes(text: str, letters: str, presets: object) -> list[int]:
    """Sizes written as in 4096x1024x512."""
    form = "x".join(letters)
    matches = re.fullmatch("x".join(["[1-9][0-9]*"] * len(letters)), text)
    require(matches is not None, "a workload", f"positive sizes {form}, or one of {presets}", text)
    return [int(size) for size in text.split("x")]


def find_workload(text: str, dtype: torch.dtype, tokens: int | None = None) -> BlockWorkload:
    """A preset's name, or TxHxIxExK."""
    workload = PRESETS.get(text)
    if workload is None:
        T, H, I, E, K = parse_sizes(text, "THIEK", ", ".join(PRESETS))
        workload = BlockWorkload(text, T, H, I, E, K)
        workload.config()  # checks the sizes
    if tokens is not None:
        require(tokens > 0, "--tokens", "positive", tokens)
        workload = dataclasses.replace(workload, name=f"{text}@{tokens}", tokens=tokens)
    return dataclasses.replace(workload, dtype=dtype)
