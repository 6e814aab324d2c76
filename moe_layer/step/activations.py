"""The memory that decoder layers need beside their weights, in bytes. docs/memory.md explains each term."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import nn

from moe_layer.core.formats import bytes_per_weight, scratch_bytes
from moe_layer.core.long_calls import MOST_TOKENS_AT_ONCE, token_chunks
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import routed_experts
from moe_layer.ops.head import CHUNK_BYTES, FROZEN_CHUNK_BYTES
from moe_layer.parallel.dispatch.chunks import Chunk, plan_chunks, visited_ranks
from moe_layer.step.recompute import SHALLOW_DEPTH, Recompute

UNUSED = 0.1  # of what a step allocates and frees, the share that the allocator holds in blocks of the wrong size
_GATHERED_COPIES = 3  # of the whole sequence's last hidden states, or of their gradient, around the head

_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "c_proj")  # the usual names for what follows attention, or a recurrence
_UNEVEN = 1.25  # the pairs that a rank has room for, over the mean
# In units of a recurrence's output.
_RECURRENCE_SCRATCH = 12  # in our backward: each chunk's state and its gradient, at keys of 128, and the tokens' writes
_STOCK_SCAN_COPIES = 32  # that transformers' loop for Mamba-1 keeps, in fp32


@dataclass(frozen=True)
class LayerSizes:
    """A decoder layer. Widths are numbers for each token."""

    dense: int  # parameters outside the routed experts
    gemm_width: int  # the outputs of all its linear layers
    attention_width: int  # the output of attention, or of the recurrence in its place
    recurrent: bool
    adapted_width: int  # the inputs and outputs of the linear layers that get adapters
    moe: MoEConfig | None
    window: int | None = None  # the most keys that a query sees
    head_width: int | None = None
    scans_in_python: bool = False  # Mamba-1, which has a rate for each channel and state, and no op of ours
    shallow_width: int = 0  # of `gemm_width`, what comes from GEMMs that are repeated rather than kept
    norms_results: bool = False  # so that backward needs the experts' result

    @classmethod
    def of(cls, block: nn.Module, adapted: Collection[nn.Module] = ()) -> "LayerSizes":
        stacks = [experts for _, experts in routed_experts(block)]
        linears = {
            name.removesuffix(".base_layer"): module
            for name, module in block.named_modules()
            if isinstance(module, nn.Linear) and ".lora_" not in name
        }
        outputs = [linear for name, linear in linears.items() if name.endswith(_OUTPUT_PROJECTIONS)]
        rates = [parameter for name, parameter in block.named_parameters() if name.endswith("A_log")]
        return cls(
            dense=count_parameters(block) - sum(map(count_parameters, stacks)),
            gemm_width=sum(linear.out_features for linear in linears.values()),
            shallow_width=sum(each.out_features for each in linears.values() if each.in_features <= SHALLOW_DEPTH),
            attention_width=sum(linear.in_features for linear in outputs),
            recurrent=bool(rates),
            scans_in_python=any(each.ndim == 2 for each in rates),
            adapted_width=sum(each.in_features + each.out_features for each in linears.values() if each in adapted),
            moe=stacks[0].config if stacks else None,
            norms_results=norms_its_results(block),
            window=_first_attribute(block, "sliding_window"),
            head_width=_first_attribute(block, "head_dim"),
        )

    @property
    def up_width(self) -> int:
        """Of one pair's pre-activation."""
        return 0 if self.moe is None else self.moe.up_width

    @property
    def in_fp8(self) -> bool:
        return self.moe is not None and self.moe.fp8

    @property
    def experts(self) -> int:
        """The parameters of all routed experts."""
        moe = self.moe
        return 0 if moe is None else moe.num_experts * moe.hidden_size * (self.up_width + moe.intermediate_size)

    @property
    def expert_adapters(self) -> int:
        """Their adapters' parameters, at rank 1."""
        moe = self.moe
        return 0 if moe is None else moe.num_experts * (2 * moe.hidden_size + self.up_width + moe.intermediate_size)


def _first_attribute(block: nn.Module, name: str) -> int | None:
    return next(filter(None, (vars(module).get(name) for module in block.modules())), None)


def norms_its_results(block: nn.Module) -> bool:
    """Whether norms also follow its parts, as in Gemma."""
    return sum("Norm" in type(child).__name__ for child in block.children()) > 2


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@dataclass(frozen=True)
class Activations:
    """How the layers run, as far as their memory depends on it."""

    layers: Sequence[LayerSizes]
    hidden: int
    itemsize: int  # of the dtype that the model computes in
    compiled: bool
    ep: int = 1
    fixed_dispatch: bool = False
    frozen: bool = False  # only adapters train
    lora_rank: int = 0  # of the experts' adapters
    packed: str | None = None  # the format of frozen experts
    gathers_experts: bool = False  # FSDP2 does, for each layer

    def kept(self, recompute: Recompute, tokens: int) -> float:
        """What the forward of all layers leaves for backward."""
        return sum(count * self._kept(*kind, tokens) for kind, count in self.kinds(recompute).items())

    def in_backward(self, recompute: Recompute, tokens: int) -> float:
        """What one layer's backward adds to that, in the layer where it is most."""
        return max(self._backward_of(*kind, tokens) for kind in self.kinds(recompute))

    def fp8_weights(self, recompute: Recompute) -> float:
        """The experts' copies in FP8: those that last until backward, and the two of the layer that runs."""
        kinds = {kind: count for kind, count in self.kinds(recompute).items() if kind[0].in_fp8}
        running = max((2 * layer.experts for layer, _ in kinds), default=0)
        return (running + sum(count * self._kept_fp8_weights(*kind) for kind, count in kinds.items())) / self.ep

    @property
    def compiles_whole(self) -> bool:
        return self.compiled and (self.fixed_dispatch or self.ep == 1)

    def kinds(self, recompute: Recompute) -> Counter[tuple[LayerSizes, str]]:
        """How many layers there are of each size and level."""
        return Counter(zip(self.layers, recompute.by_layer(self.layers), strict=True))

    def holes(self, tokens: int) -> int:
        """Smaller tensors settle in the holes that a chunk's scratch leaves, and a CUDA graph cannot give them back."""
        return max(self._chunk_scratch(layer, tokens) for layer in set(self.layers)) // 2

    def chunks(self, layer: LayerSizes, tokens: int) -> list[Chunk]:
        """As fixed dispatch would cut a micro-batch up."""
        assert layer.moe is not None
        held = layer.moe.num_experts // self.ep
        return plan_chunks(tokens, layer.moe.top_k, self.ep, held, self._pair_bytes(layer), keeps=False)

    def frozen_expert_bytes(self, layer: LayerSizes) -> float:
        """Of all ranks."""
        if (moe := layer.moe) is None:
            return 0

        def size(inputs: int) -> float:
            return self.itemsize if self.packed is None else bytes_per_weight(self.packed, inputs)

        H, I = moe.hidden_size, moe.intermediate_size
        return moe.num_experts * H * (layer.up_width * size(H) + I * size(I))

    def _kept(self, layer: LayerSizes, recompute: str, tokens: int) -> float:
        H, size, moe = self.hidden, self.itemsize, layer.moe
        width = float(H)
        if recompute != "none" and moe is not None and layer.norms_results:
            width += H  # the experts never run twice
        if recompute != "all":
            width += layer.attention_width
        if recompute in ("none", "experts"):
            width += layer.gemm_width + (0 if moe is None else moe.num_experts)
            width -= layer.shallow_width if self.compiles_whole and recompute == "experts" else 0
            if moe is None and not layer.norms_results:
                width -= H  # the last GEMM's result is only added to the residual stream
        # Layers that are not compiled whole choose only between keeping everything and keeping their input.
        if recompute != "none" and (self.compiles_whole or recompute != "experts"):
            return tokens * (width if self.compiles_whole else H) * size

        # The norms' outputs, and a rotated or activated copy of what the inner GEMMs give. Eager norms keep fp32 too.
        width += (H + layer.gemm_width) * (1 if self.compiled else 3)
        width += layer.scans_in_python * _STOCK_SCAN_COPIES * layer.attention_width * 4 / size
        if moe is not None and recompute == "none":
            width += self._kept_for_experts(moe) + self._pairs(moe) * 2 * self.lora_rank
        elif moe is not None and not self.fixed_dispatch:  # counted dispatch never sends a row twice
            width += self._rows_received(moe) * H
        return (tokens * width + self.lora_rank * layer.expert_adapters / self.ep) * size

    def _kept_for_experts(self, moe: MoEConfig) -> float:
        """The width of the tokens that arrived, which fixed dispatch keeps in FP8 too, and of the pre-activation."""
        narrowing = self.itemsize if moe.fp8 and self.fixed_dispatch else 1
        return self._rows_received(moe) * self.hidden / narrowing + self._pairs(moe) * moe.up_width

    def _kept_fp8_weights(self, layer: LayerSizes, recompute: str) -> int:
        """Of all ranks. Eager layers share both copies between micro-batches, and compiled ones may quantise again."""
        assert layer.moe is not None
        if not self.compiles_whole:
            return 2 * layer.experts
        # Fixed dispatch repeats the up GEMM for whatever an uneven routing sent beyond the rows that it kept.
        up = layer.moe.num_experts * layer.up_width * self.hidden if self.ep > 1 else 0
        return layer.experts + up if recompute == "none" else 0

    def _backward_of(self, layer: LayerSizes, recompute: str, tokens: int) -> float:
        """What was recomputed, the gradients that pass through, and the experts' scratch."""
        H, size, moe = self.hidden, self.itemsize, layer.moe
        total = self._kept(layer, "none", tokens) - self._kept(layer, recompute, tokens)
        total += tokens * (3 * H + layer.attention_width) * size
        total += 0 if self.frozen else layer.dense * (size + 4)
        recurrence = layer.recurrent * _RECURRENCE_SCRATCH * tokens * layer.attention_width * size
        if moe is None:
            return total + recurrence

        at_once = self._tokens_at_once(moe, tokens)
        if self.compiles_whole and recompute != "none":  # the op repeats its up GEMM for those tokens alone
            total -= (tokens - at_once) * self._kept_for_experts(moe) * size
        in_one_pass = at_once * self._pairs(moe) * (self._pair_scratch(layer) + H * size)
        exchanged = 2 * at_once * self._rows_received(moe) * H * size
        experts = (self._chunk_scratch(layer, tokens) or in_one_pass) + exchanged
        return total + max(experts, recurrence) + self._expert_weights_in_use(layer)

    def _tokens_at_once(self, moe: MoEConfig, tokens: int) -> int:
        """For which the experts' op holds scratch. Counted dispatch and the torch backend never cut a call up."""
        if moe.backend == "torch" or (self.ep > 1 and not self.fixed_dispatch):
            return tokens
        return min(tokens, MOST_TOKENS_AT_ONCE) if self.ep > 1 else -(-tokens // len(token_chunks(tokens)))

    def _chunk_scratch(self, layer: LayerSizes, tokens: int) -> int:
        """For the worst case of one chunk, or 0 where there are no chunks."""
        if layer.moe is None or self.ep == 1 or not self.fixed_dispatch:
            return 0
        return max(chunk.rows for chunk in self.chunks(layer, tokens)) * self._pair_scratch(layer)

    def _pair_scratch(self, layer: LayerSizes) -> int:
        """In FP8, the pre-activation's gradient has a quantised copy beside it."""
        return self._pair_bytes(layer) + (layer.up_width if layer.in_fp8 else 0)

    def _pair_bytes(self, layer: LayerSizes) -> int:
        assert layer.moe is not None
        return (layer.up_width + layer.moe.intermediate_size + self.hidden) * self.itemsize

    def _expert_weights_in_use(self, layer: LayerSizes) -> float:
        """The copies of one layer's experts, and of their gradients, that exist while it runs."""
        assert layer.moe is not None
        size, local, moe = self.itemsize, layer.experts / self.ep, layer.moe
        if not self.frozen:
            # Gathered: this layer's, the next one's and the all-gather's buffer; the gradient and its copy in fp32.
            return local * (4 * size + 4 if self.gathers_experts else size)
        total = self.lora_rank * layer.expert_adapters / self.ep * (size + 4)
        if self.packed is not None:
            return total + scratch_bytes(moe.num_experts // self.ep, layer.up_width, moe.hidden_size, size)
        return total + (3 * local * size if self.gathers_experts else 0)

    def _pairs(self, moe: MoEConfig) -> float:
        """That a rank computes, for each of its own tokens."""
        return moe.top_k * (_UNEVEN if self.ep > 1 else 1)

    def _rows_received(self, moe: MoEConfig) -> float:
        """For each of a rank's own tokens. A token goes to a rank once, however many of its experts are there."""
        if self.ep == 1:
            return 0
        if self.fixed_dispatch:
            return self.ep
        return min(self.ep, _UNEVEN * visited_ranks(moe.top_k, self.ep))


def reduction_bytes(trained_outside_layers: int, itemsize: int) -> int:
    """At the end of backward, FSDP2 copies the whole gradients of those parameters into fp32."""
    return trained_outside_layers * (itemsize + 4)


def loss_bytes(
    tokens: int, hidden: int, vocabulary: int, itemsize: int, *, trains: bool, fused: bool, cp: int = 1
) -> float:
    """What the head and the loss need. `trains` says whether the head's weight gets a gradient.

    Each of the `cp` ranks that split these tokens gathers them all, and only a fused loss shares the head's work out.
    """
    head, gathered = trains * vocabulary * hidden, (cp > 1) * _GATHERED_COPIES * tokens * hidden * itemsize
    if not fused:
        return gathered + 12 * tokens * vocabulary + itemsize * head  # in fp32: log-softmax, its gradient and theirs
    scored = tokens / cp
    chunk = min(itemsize * scored * vocabulary, CHUNK_BYTES if trains else FROZEN_CHUNK_BYTES)
    return gathered + 4 * head + max(chunk, itemsize * head) + scored * hidden * (4 + 3 * itemsize)
