"""The time of a step on H100s, well enough to rank the choices and to give a user its order."""

from moe_layer.core.long_calls import token_chunks
from moe_layer.parallel.dispatch.chunks import Chunk, visited_ranks
from moe_layer.step.activations import LayerSizes
from moe_layer.step.halves import LEAST_MICRO_BATCHES
from moe_layer.step.recompute import repeats_whole_layers
from moe_layer.train.planning.memory import frozen_expert_bytes
from moe_layer.train.planning.setup import Choice, Setup

_FLOPS = 670e12  # of dense and of grouped GEMMs, at the power limit
_MEMORY_BYTES = 2.9e12  # a second
_LINK_BYTES = 315e9
HOST_LINK_BYTES = 25e9  # each way at once, when all GPUs of a node use it
_ATTENTION_FLOPS = 320e12
_NARROW_HEAD, _NARROW_HEAD_COST = 64, 1.25  # such heads have twice the softmax for the same FLOPs
_SHORT_DOCUMENTS = 580  # the keys that a query sees on average, among documents of 700 tokens
_LONG_DOCUMENTS_SHARE = 0.7  # of that time for each further key, since whole tiles need no mask
_RECURRENCE_KEYS = 1400  # with so many, attention takes as long as a recurrence and its convolution
_ATTENTION_FORWARD = 0.25  # of its time
_PASSES, _REPEATED_PASSES = 9, 2.5  # of norms, rotations and sums, over the hidden state and the dense GEMMs' results
_ROW_PASSES, _SLOT_PASSES = 5, 6  # over a hidden state: for each pair, and for each rank that a token may visit
_ADAPTER_PASSES = 13  # for each pair, by the narrow GEMMs of the adapters
_MUON_FLOPS = 48e3  # for each parameter, in experts of the usual shapes
_EXPOSED = 0.3  # the share of FSDP2's collectives that computation does not hide
_EXPOSED_TRANSFERS = 3  # of a chunk, in forward and backward together
_EXCHANGED_WIDTHS = 2.5  # of attention's output: that, the queries, and the fewer keys and values
_LAYER_SECONDS = 1e-4  # the starts and the tails of a layer's kernels
_EXPERT_BYTES = 20  # for each weight that trains: cast and read in both passes, and its gradient added
_CAST_BYTES, _HALVING_BYTES = 10, 32  # of those, the casts; and what replaces them, once in a step
_CHUNK_BYTES = 6  # and for each further chunk of a micro-batch, whose gradient is added apart
_FP8_GAIN = 0.3  # the share of a GEMM's time that FP8 saves
_DENSE_FP8_GAIN = 0.15  # the same for the dense matrices, net of their quantising
_QUANTISING_BYTES = 6  # for each weight: read in fp32, and written in both orientations


def step_seconds(setup: Setup, choice: Choice) -> float:
    micro_batches = setup.rows // choice.micro_batch_size
    gathering = _gathering(setup, setup.model.dense, setup.trained_dense, setup.ranks)
    if setup.dp > 1:
        gathering += _gathering(setup, setup.model.experts / setup.ep, setup.trained_experts / setup.ep, setup.dp)
    total = setup.rows * setup.run_tokens * _token_seconds(setup, choice)
    total += _context_seconds(setup, choice)
    total += micro_batches * (_micro_batch_seconds(setup, choice) + _exposed_exchange(setup, choice))
    total += gathering if choice.reduces_once else gathering * micro_batches
    total += _quantising_seconds(setup, choice, micro_batches) - _casts_saved(setup, micro_batches)
    return total + _optimizer_seconds(setup, choice)


def attention_seconds(setup: Setup, choice: Choice) -> float:
    """What a step takes longer when each sequence is one document."""
    seconds = sum(
        count * (_mixing_seconds(setup, layer, level, setup.seq_len) - _mixing_seconds(setup, layer, level))
        for (layer, level), count in setup.activations.kinds(choice.by_layer).items()
    )
    return setup.rows * setup.run_tokens * seconds * _LONG_DOCUMENTS_SHARE


def _context_seconds(setup: Setup, choice: Choice) -> float:
    """Nothing hides the exchanges around attention, which recomputation repeats."""
    width = _EXCHANGED_WIDTHS * sum(layer.attention_width for layer in setup.model.layers)
    sent = setup.rows * setup.run_tokens * width * setup.itemsize * (setup.cp - 1) / setup.cp
    return (2 if choice.recompute == "none" else 3) * sent / _LINK_BYTES


def _optimizer_seconds(setup: Setup, choice: Choice) -> float:
    on_gpu = (16 * setup.trained + 2 * setup.state_bytes) / _MEMORY_BYTES + _MUON_FLOPS * setup.muon_parameters / _FLOPS
    return max(on_gpu, setup.host_bytes / HOST_LINK_BYTES if choice.offloads else 0) / setup.ranks


def _casts_saved(setup: Setup, micro_batches: int) -> float:
    """By quantising in their place, or by holding the experts as two halves where step/halves.py can."""
    if setup.model.moes[0].fp8:
        return _CAST_BYTES * micro_batches * setup.trained_experts / setup.ep / _MEMORY_BYTES
    is_plain = setup.zero_stage is None and not setup.lora_rank
    if not is_plain or setup.dp > 1 or setup.itemsize > 2 or micro_batches < LEAST_MICRO_BATCHES:
        return 0
    return max(_CAST_BYTES * micro_batches - _HALVING_BYTES, 0) * setup.trained_experts / setup.ep / _MEMORY_BYTES


def _quantising_seconds(setup: Setup, choice: Choice, micro_batches: int) -> float:
    """Eager layers quantise once in a step. Compiled ones do in every forward, and again where backward recomputes."""
    weights = sum(
        count * layer.experts * (micro_batches * (1 + (level != "none")) if setup.activations.compiles_whole else 1)
        for (layer, level), count in setup.activations.kinds(choice.by_layer).items()
        if layer.in_fp8
    )
    return _QUANTISING_BYTES * weights / setup.ep / _MEMORY_BYTES


def _token_seconds(setup: Setup, choice: Choice) -> float:
    kinds = setup.activations.kinds(choice.by_layer)
    layers = sum(count * _layer_seconds(setup, *kind) for kind, count in kinds.items())
    return layers + (4 if setup.lora_rank else 6) * setup.model.head / _FLOPS


def _layer_seconds(setup: Setup, layer: LayerSizes, level: str) -> float:
    """For one token, with what backward repeats."""
    hidden, top_k = setup.model.hidden, 0 if layer.moe is None else layer.moe.top_k
    active = 0 if layer.moe is None else layer.experts * top_k / layer.moe.num_experts
    flops, passes = (4 if setup.lora_rank else 6) * (layer.dense + active), float(_PASSES)
    if level != "none":
        flops, passes = flops + 2 * top_k * hidden * layer.up_width, passes + _REPEATED_PASSES
    if repeats_whole_layers(level):
        flops += 2 * layer.dense
    slots = min(setup.ep, 2 * top_k) if setup.ep > 1 else 0
    row_passes = _ROW_PASSES + (_ADAPTER_PASSES if setup.lora_rank and setup.adapts_experts else 0)
    numbers = passes * (hidden + layer.gemm_width) + (row_passes * top_k + _SLOT_PASSES * slots) * hidden
    mixing = _mixing_seconds(setup, layer, level)
    return flops / _FLOPS + numbers * setup.itemsize / _MEMORY_BYTES + mixing - _fp8_gain(setup, layer, level)


def _fp8_gain(setup: Setup, layer: LayerSizes, level: str) -> float:
    """For one token: what the GEMMs over rows save, less the passes that quantise x, dy and dh and that round x."""
    if layer.moe is None or not layer.in_fp8:
        return 0
    hidden, top_k = setup.model.hidden, layer.moe.top_k
    flops = top_k * (4 * layer.experts / layer.moe.num_experts + (level != "none") * 2 * hidden * layer.up_width)
    numbers = (1 + (level != "none") + 2 * visited_ranks(top_k, setup.ep)) * hidden + top_k * layer.up_width
    dense = _DENSE_FP8_GAIN * (4 + 2 * repeats_whole_layers(level)) * layer.dense
    return (_FP8_GAIN * flops + dense) / _FLOPS - numbers * (setup.itemsize + 1) / _MEMORY_BYTES


def _mixing_seconds(setup: Setup, layer: LayerSizes, level: str, keys: float = _SHORT_DOCUMENTS) -> float:
    """Of attention for one query that sees so many keys, or as many as it can, or of the recurrence."""
    keys = _RECURRENCE_KEYS if layer.recurrent else min(keys, setup.seq_len / 2, layer.window or keys)
    is_repeated = level == "all" if setup.activations.compiles_whole else repeats_whole_layers(level)
    is_narrow = not layer.recurrent and layer.head_width is not None and layer.head_width <= _NARROW_HEAD
    seconds = 12 * layer.attention_width * keys / _ATTENTION_FLOPS * (_NARROW_HEAD_COST if is_narrow else 1)
    return seconds * (1 + _ATTENTION_FORWARD * is_repeated)


def _micro_batch_seconds(setup: Setup, choice: Choice) -> float:
    """However few its tokens, each chunk of a micro-batch streams all of the rank's experts."""
    is_fixed, tokens = setup.ep > 1 and setup.fixed_dispatch, choice.micro_batch_size * setup.run_tokens
    chunks = len(_chunks(setup, choice) if is_fixed else token_chunks(tokens))
    frozen = 2 * frozen_expert_bytes(setup) if setup.lora_rank else 0
    unpacked = 4 * setup.itemsize * setup.model.experts if setup.packed else 0
    trained = (_EXPERT_BYTES + _CHUNK_BYTES * (chunks - 1)) * setup.trained_experts
    streamed = (trained + chunks * (frozen + unpacked)) / setup.ep
    return streamed / _MEMORY_BYTES + len(setup.model.layers) * _LAYER_SECONDS


def _exposed_exchange(setup: Setup, choice: Choice) -> float:
    """Nothing hides a layer's first chunk on its way out, or most of its last on the way back."""
    sent = _chunks(setup, choice)[0].size * setup.model.hidden * setup.itemsize * (setup.ep - 1)
    return len(setup.model.moes) * _EXPOSED_TRANSFERS * sent / _LINK_BYTES


def _chunks(setup: Setup, choice: Choice) -> list[Chunk]:
    sparse = next(layer for layer in setup.model.layers if layer.moe is not None)
    return setup.activations.chunks(sparse, choice.micro_batch_size * setup.run_tokens)


def _gathering(setup: Setup, weights: float, trained: float, ranks: int) -> float:
    """Two all-gathers and a reduce-scatter, with their copies."""
    moved = 2 * setup.itemsize * weights + 4 * trained
    return moved * (2 / _MEMORY_BYTES + _EXPOSED * (ranks - 1) / ranks / _LINK_BYTES)
