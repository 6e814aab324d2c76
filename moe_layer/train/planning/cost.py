"""The time of a step on H100s, well enough to rank the choices and to give a user its order."""

from moe_layer.step.halves import LEAST_MICRO_BATCHES
from moe_layer.train.planning.memory import frozen_expert_bytes
from moe_layer.train.planning.setup import Choice, Setup

_FLOPS = 415e12  # that a whole step reaches, counted in the weights' GEMMs
_MEMORY_BYTES = 2.9e12  # a second
_LINK_BYTES = 315e9
HOST_LINK_BYTES = 25e9  # each way at once, when all GPUs of a node use it
_ATTENTION_FLOPS = 320e12
_SHORT_DOCUMENTS = 700  # tokens on average, as in the measurements behind _FLOPS
_MUON_FLOPS = 30e3  # for each parameter, in experts of the usual shapes
_EXPOSED = 0.3  # the share of FSDP2's collectives that computation does not hide
_EXPOSED_TRANSFERS = 3  # of a chunk, in forward and backward together
_EXCHANGED_WIDTHS = 2.5  # of attention's output: that, the queries, and the fewer keys and values
_LAYER_SECONDS = 1e-4  # the starts and the tails of a layer's kernels
_EXPERT_BYTES = 20  # for each weight that trains: cast and read in both passes, and its gradient added
_CAST_BYTES, _HALVING_BYTES = 10, 32  # of those, the casts; and what replaces them, once in a step
_RECOMPUTING = {"none": 1.0, "experts": 1.10, "most": 1.16, "all": 1.22}


def step_seconds(setup: Setup, choice: Choice) -> float:
    micro_batches = setup.rows // choice.micro_batch_size
    gathering = _gathering(setup, setup.model.dense, setup.trained_dense, setup.ranks)
    if setup.dp > 1:
        gathering += _gathering(setup, setup.model.experts / setup.ep, setup.trained_experts / setup.ep, setup.dp)
    total = setup.rows * setup.run_tokens * _token_seconds(setup) * _RECOMPUTING[choice.recompute]
    total += _context_seconds(setup, choice)
    total += micro_batches * (_micro_batch_seconds(setup) + _exposed_exchange(setup, choice))
    total += gathering if choice.reduces_once else gathering * micro_batches
    return total - _casts_saved(setup, micro_batches) + _optimizer_seconds(setup, choice)


def attention_seconds(setup: Setup, choice: Choice) -> float:
    """What a step takes longer when each sequence is one document."""
    flops = 0.0
    for layer in setup.model.layers:
        keys = min(setup.seq_len / 2, layer.window or setup.seq_len)  # that a query sees, on average
        flops += 0 if layer.recurrent else 12 * layer.attention_width * max(keys - _SHORT_DOCUMENTS, 0)
    repeated = 1.0 if choice.recompute == "all" else 0.8
    return setup.rows * setup.run_tokens * flops * repeated / _ATTENTION_FLOPS


def _context_seconds(setup: Setup, choice: Choice) -> float:
    """Nothing hides the exchanges around attention, which recomputation repeats."""
    width = _EXCHANGED_WIDTHS * sum(layer.attention_width for layer in setup.model.layers)
    sent = setup.rows * setup.run_tokens * width * setup.itemsize * (setup.cp - 1) / setup.cp
    return (2 if choice.recompute == "none" else 3) * sent / _LINK_BYTES


def _optimizer_seconds(setup: Setup, choice: Choice) -> float:
    on_gpu = (16 * setup.trained + 2 * setup.state_bytes) / _MEMORY_BYTES + _MUON_FLOPS * setup.muon_parameters / _FLOPS
    return max(on_gpu, setup.state_bytes / HOST_LINK_BYTES if choice.offloads else 0) / setup.ranks


def _casts_saved(setup: Setup, micro_batches: int) -> float:
    """By holding the experts as two halves, where step/halves.py can."""
    is_plain = setup.zero_stage is None and not setup.lora_rank and not setup.model.moes[0].fp8
    if not is_plain or setup.dp > 1 or setup.itemsize > 2 or micro_batches < LEAST_MICRO_BATCHES:
        return 0
    return max(_CAST_BYTES * micro_batches - _HALVING_BYTES, 0) * setup.trained_experts / setup.ep / _MEMORY_BYTES


def _token_seconds(setup: Setup) -> float:
    met = setup.model.head + sum(
        layer.dense + (0 if layer.moe is None else layer.experts * layer.moe.top_k / layer.moe.num_experts)
        for layer in setup.model.layers
    )
    return (4 if setup.lora_rank else 6) * met / _FLOPS


def _micro_batch_seconds(setup: Setup) -> float:
    """However few its tokens, a micro-batch streams all of the rank's experts."""
    frozen = 2 * frozen_expert_bytes(setup) if setup.lora_rank else 0
    unpacked = 4 * setup.itemsize * setup.model.experts if setup.packed else 0
    streamed = (_EXPERT_BYTES * setup.trained_experts + frozen + unpacked) / setup.ep
    return streamed / _MEMORY_BYTES + len(setup.model.layers) * _LAYER_SECONDS


def _exposed_exchange(setup: Setup, choice: Choice) -> float:
    """Nothing hides a layer's first chunk on its way out, or most of its last on the way back."""
    sparse = [layer for layer in setup.model.layers if layer.moe is not None]
    tokens = setup.activations.chunks(sparse[0], choice.micro_batch_size * setup.run_tokens)[0].size
    sent = tokens * setup.model.hidden * setup.itemsize * (setup.ep - 1)
    return len(sparse) * _EXPOSED_TRANSFERS * sent / _LINK_BYTES


def _gathering(setup: Setup, weights: float, trained: float, ranks: int) -> float:
    """Two all-gathers and a reduce-scatter, with their copies."""
    moved = 2 * setup.itemsize * weights + 4 * trained
    return moved * (2 / _MEMORY_BYTES + _EXPOSED * (ranks - 1) / ranks / _LINK_BYTES)
