"""A rank's GPU memory at its peak, in bytes by part. docs/memory.md explains each term."""

from moe_layer.core.formats import bytes_per_weight, scratch_bytes
from moe_layer.ops.head import CHUNK_BYTES, FROZEN_CHUNK_BYTES
from moe_layer.parallel.dispatch.chunks import Chunk, plan_chunks
from moe_layer.train.planning.setup import Choice, Setup
from moe_layer.train.planning.sizes import Layer

GIB = 2**30

_CUDA_CONTEXT = 1.7 * GIB  # with the libraries' kernels and workspaces
_NCCL = 4.5 * GIB
_UNEVEN = 1.25  # the pairs that a rank has room for, over the mean
_RECURRENT_COPIES = 32  # what transformers' chunked recurrences keep, in fp32, in units of their output
_UNUSED = 0.1  # of what a step allocates and frees, the share that the allocator holds in blocks of the wrong size


def usable_bytes(gpu_bytes: int, ranks: int) -> int:
    """What torch's allocator may reserve. Small GPUs come in smaller groups, for which NCCL needs less."""
    return int(gpu_bytes - _CUDA_CONTEXT - (min(_NCCL, gpu_bytes / 16) if ranks > 1 else 0))


def memory_parts(setup: Setup, choice: Choice) -> dict[str, int]:
    lasting = _fsdp_state(setup, choice) if setup.zero_stage is None else _deepspeed_state(setup)
    passing = max(_moments_of_a_step(setup, choice), key=lambda parts: sum(parts.values()))
    # Smaller tensors settle in the holes that a chunk's scratch leaves, and a CUDA graph cannot give memory back.
    layers, tokens = set(setup.model.layers), choice.micro_batch_size * setup.seq_len
    holes = max(_chunk_scratch(setup, layer, tokens) for layer in layers)
    parts = lasting | passing | {"allocator's slack": _UNUSED * sum(passing.values()) + holes}
    return {name: int(size) for name, size in parts.items() if size >= 1}


def frozen_expert_bytes(setup: Setup) -> float:
    """Of all ranks."""

    def size(inputs: int) -> float:
        return setup.itemsize if setup.packed is None else bytes_per_weight(setup.packed, inputs)

    return sum(
        moe.num_experts * H * (layer.up_width * size(H) + I * size(I))
        for layer in setup.model.layers
        if (moe := layer.moe) is not None
        for H, I in [(moe.hidden_size, moe.intermediate_size)]
    )


def chunks_of(setup: Setup, layer: Layer, tokens: int) -> list[Chunk]:
    """As fixed dispatch would cut a micro-batch up."""
    assert layer.moe is not None
    held = layer.moe.num_experts // setup.ep
    return plan_chunks(tokens, layer.moe.top_k, setup.ep, held, _pair_bytes(setup, layer), keeps=False)


def _fsdp_state(setup: Setup, choice: Choice) -> dict[str, float]:
    model, size = setup.model, setup.itemsize
    trained = (setup.trained_dense + setup.trained_experts) / setup.ranks
    frozen = model.dense * size / setup.ranks if setup.lora_rank else 0
    frozen += frozen_expert_bytes(setup) / (setup.ep if setup.packed else setup.ranks) if setup.lora_rank else 0
    # The root stays gathered from forward to backward, and so do the layer that runs and the one that is next.
    gathered = model.dense if choice.reduces_once else model.root + 2 * max(layer.dense for layer in model.layers)
    if setup.packed and setup.ranks == 1:  # frozen weights are then used where they lie
        gathered = setup.trained_dense
    gathered_bytes, unreduced = float(size * gathered), setup.trained_dense
    if choice.reduces_once and setup.dp > 1:
        gathered_bytes += 0 if setup.packed else size * model.experts / setup.ep
        unreduced += setup.trained_experts // setup.ep
    return {
        "weights": frozen + 4 * trained,
        "gradients": 4 * trained,
        "optimizer": setup.moment_bytes * trained,
        "gathered weights": gathered_bytes,
        "unreduced gradients": 4 * unreduced * choice.reduces_once,
        "FP8 weights": _fp8_copies(setup),
    }


def _deepspeed_state(setup: Setup) -> dict[str, float]:
    """ZeRO keeps whole weights. From stage 1 it shards fp32 masters and AdamW, and from stage 2 the gradients."""
    size, stage = setup.itemsize, setup.zero_stage
    whole = setup.trained_dense + setup.trained_experts / setup.ep
    shard = (setup.trained_dense + setup.trained_experts) / setup.ranks
    frozen = setup.model.dense * size + frozen_expert_bytes(setup) / setup.ep if setup.lora_rank else 0
    return {
        "weights": frozen + size * whole,
        "gradients": size * (shard if stage == 2 else whole),
        "optimizer": 2 * size * whole if stage == 0 else 12 * shard * (not setup.offloads),
        "FP8 weights": _fp8_copies(setup),
    }


def _fp8_copies(setup: Setup) -> float:
    """One for forward and a transposed one for backward, which a step's micro-batches share."""
    return 2 * setup.model.experts / setup.ep if setup.model.moes[0].fp8 else 0


def _moments_of_a_step(setup: Setup, choice: Choice) -> list[dict[str, float]]:
    """What is there beside the lasting state: in the loss, as backward enters the layers, and at its end."""
    model, size, tokens = setup.model, setup.itemsize, choice.micro_batch_size * setup.seq_len
    layers = set(model.layers)
    kept = sum(_kept(setup, layer, choice.recompute, tokens) * model.layers.count(layer) for layer in layers)
    # What gets a gradient. The fused loss takes an adapted head as one matrix.
    head, root = (model.head * model.adapts_head, 0) if setup.lora_rank else (model.head, model.root)
    backward = max(_backward_of(setup, layer, choice.recompute, tokens) for layer in layers)
    if setup.zero_stage is None:
        reduction = root * (size + 4 + 4 / setup.ranks)  # FSDP2 copies the root's gradients into an fp32 buffer
    else:
        reduction = 4 * (setup.trained_dense + setup.trained_experts) / setup.ranks * (not setup.offloads)
    return [
        {"activations": kept, "loss": _loss(setup, tokens, head)},
        {"activations": kept, "one layer's backward": backward + size * head},
        {"reducing gradients": reduction},
    ]


def _loss(setup: Setup, tokens: int, head: int) -> float:
    H, size = setup.model.hidden, setup.itemsize
    logits = tokens * setup.model.head // H
    if not setup.fused_loss:
        return 12 * logits + size * head  # in fp32: their log-softmax, its gradient and theirs
    return (
        4 * head
        + max(min(size * logits, CHUNK_BYTES if head else FROZEN_CHUNK_BYTES), size * head)
        + tokens * H * (4 + 3 * size)
    )


def _kept(setup: Setup, layer: Layer, recompute: str, tokens: int) -> float:
    """What a layer's forward leaves for its backward."""
    H, size, moe = setup.model.hidden, setup.itemsize, layer.moe
    width = float(H)
    if recompute != "all":
        width += layer.attention_width
    if recompute in ("none", "experts"):
        width += layer.gemm_width + (0 if moe is None else moe.num_experts)
    if recompute != "none":
        return tokens * width * size

    # The norms' outputs, and a rotated or activated copy of what the inner GEMMs give. Eager norms keep fp32 too.
    width += (H + layer.gemm_width) * (1 if setup.compiled else 3)
    width += layer.recurrent * _RECURRENT_COPIES * layer.attention_width * 4 / size
    if moe is not None:
        width += _rows_received(setup, layer) * H + _pairs(setup, layer) * (layer.up_width + 2 * setup.lora_rank)
    return (tokens * width + setup.lora_rank * layer.expert_adapters / setup.ep) * size


def _backward_of(setup: Setup, layer: Layer, recompute: str, tokens: int) -> float:
    """What was recomputed, the gradients that pass through, and the experts' scratch."""
    H, size, moe = setup.model.hidden, setup.itemsize, layer.moe
    total = _kept(setup, layer, "none", tokens) - _kept(setup, layer, recompute, tokens)
    total += tokens * (3 * H + layer.attention_width) * size
    total += 0 if setup.lora_rank else layer.dense * (size + 4)
    if moe is None:
        return total

    unchunked = tokens * _pairs(setup, layer) * (_pair_bytes(setup, layer) + H * size)
    total += _chunk_scratch(setup, layer, tokens) or unchunked
    return total + 2 * tokens * _rows_received(setup, layer) * H * size + _expert_weights_in_use(setup, layer)


def _chunk_scratch(setup: Setup, layer: Layer, tokens: int) -> int:
    """For the worst case of one chunk, or 0 where there are no chunks."""
    if layer.moe is None or setup.ep == 1 or not setup.fixed_dispatch:
        return 0
    return max(chunk.rows for chunk in chunks_of(setup, layer, tokens)) * _pair_bytes(setup, layer)


def _pair_bytes(setup: Setup, layer: Layer) -> int:
    assert layer.moe is not None
    return (layer.up_width + layer.moe.intermediate_size + setup.model.hidden) * setup.itemsize


def _expert_weights_in_use(setup: Setup, layer: Layer) -> float:
    """The copies of one layer's experts, and of their gradients, that exist while it runs."""
    assert layer.moe is not None
    size, local, moe = setup.itemsize, layer.experts / setup.ep, layer.moe
    gathers = setup.dp > 1 and setup.zero_stage is None
    if not setup.lora_rank:
        if gathers:  # this layer's, the next one's and the all-gather's buffer; the gradient and its copy in fp32
            return local * (4 * size + 4)
        return local * size
    total = setup.lora_rank * layer.expert_adapters / setup.ep * (size + 4)
    if gathers and not setup.packed:
        total += 3 * frozen_expert_bytes(setup) / setup.ep / len(setup.model.moes)
    if setup.packed is not None:
        total += scratch_bytes(moe.num_experts // setup.ep, layer.up_width, moe.hidden_size, size)
    return total


def _pairs(setup: Setup, layer: Layer) -> float:
    """That a rank computes, for each of its own tokens."""
    assert layer.moe is not None
    return layer.moe.top_k * (_UNEVEN if setup.ep > 1 else 1)


def _rows_received(setup: Setup, layer: Layer) -> float:
    """For each of a rank's own tokens. A token goes to a rank once, however many of its experts are there."""
    assert layer.moe is not None
    if setup.ep == 1:
        return 0
    if setup.fixed_dispatch:
        return setup.ep
    return min(setup.ep, _UNEVEN * setup.ep * (1 - (1 - 1 / setup.ep) ** layer.moe.top_k))
