"""A rank's GPU memory at its peak, in bytes by part. docs/memory.md explains each term."""

from moe_layer.optim.offload import staging_bytes
from moe_layer.optim.rules import RULES
from moe_layer.step.activations import UNUSED, loss_bytes, reduction_bytes
from moe_layer.train.planning.setup import Choice, Setup

GIB = 2**30

_CUDA_CONTEXT = 1.7 * GIB  # with the libraries' kernels and workspaces
_NCCL = 4.5 * GIB
_NCCL_OF_TWO_RANKS = 2.5 * GIB  # three communicators, for each of which NCCL's users report 0.53 GiB with one peer
_LEAST_SLACK = GIB / 4  # each stream has a cuBLAS workspace, and each of the allocator's pools ends in a part-used page
_EXCHANGED_COPIES = 4  # of attention's output: the gradients of its queries, keys and values, as sent and as received


def usable_bytes(gpu_bytes: int, ranks: int) -> int:
    """What torch's allocator may reserve. Small GPUs come in smaller groups, for which NCCL needs less."""
    nccl = {1: 0, 2: _NCCL_OF_TWO_RANKS}.get(ranks, _NCCL)
    return int(gpu_bytes - _CUDA_CONTEXT - min(nccl, gpu_bytes / 16))


def memory_parts(setup: Setup, choice: Choice) -> dict[str, int]:
    setup = setup.under(choice)
    lasting = _fsdp_state(setup, choice) if setup.zero_stage is None else _deepspeed_state(setup, choice)
    passing = max(_moments_of_a_step(setup, choice), key=lambda parts: sum(parts.values()))
    holes = setup.activations.holes(choice.micro_batch_size * setup.run_tokens)
    # FSDP2 reduces into memory that stays reserved for its own stream. That outgrows the holes only on few ranks.
    reduced = 0 if setup.lora_rank or setup.zero_stage is not None else 4 * setup.model.root / setup.ranks
    # Compiled layers of one shape ask for the same few sizes again and again.
    unused = UNUSED / 2 if setup.activations.compiles_whole else UNUSED
    slack = unused * sum(passing.values()) + max(holes, reduced, _LEAST_SLACK)
    parts = lasting | passing | {"allocator's slack": slack}
    return {name: int(size) for name, size in parts.items() if size >= 1}


def peak_bytes(setup: Setup, choice: Choice) -> int:
    return sum(memory_parts(setup, choice).values())


def frozen_expert_bytes(setup: Setup) -> float:
    """Of all ranks."""
    return sum(map(setup.activations.frozen_expert_bytes, setup.model.layers))


def _fsdp_state(setup: Setup, choice: Choice) -> dict[str, float]:
    model, size = setup.model, setup.itemsize
    trained, state = setup.trained / setup.ranks, setup.state_bytes / setup.ranks
    frozen = model.dense * size / setup.ranks if setup.lora_rank else 0
    frozen += frozen_expert_bytes(setup) / (setup.ep if setup.packed else setup.ranks) if setup.lora_rank else 0
    frozen += 0 if setup.lora_rank else 4 * (model.frozen_dense + model.frozen_experts) / setup.ranks
    # The root stays gathered from forward to backward, and so do the layer that runs and the one that is next.
    gathered = model.dense if choice.reduces_once else model.root + 2 * max(layer.dense for layer in model.layers)
    if setup.packed and setup.ranks == 1:  # frozen weights are then used where they lie
        gathered = setup.trained_dense
    gathered_bytes, unreduced = float(size * gathered), setup.trained_dense
    if choice.reduces_once and setup.dp > 1:
        gathered_bytes += 0 if setup.packed else size * model.experts / setup.ep
        unreduced += setup.trained_experts // setup.ep
    if choice.offloads:
        state = staging_bytes(setup.host_bytes / setup.ranks, RULES[setup.optimizer], restores_weights=setup.lent > 0)
    return {
        "weights": frozen - setup.embedding_on_host + 4 * trained - 2 * setup.lent / setup.ranks,
        "gradients": 4 * trained,
        "optimizer": state,
        "gathered weights": gathered_bytes,
        "unreduced gradients": 4 * unreduced * choice.reduces_once,
        "FP8 weights": setup.activations.fp8_weights(choice.by_layer),
    }


def _deepspeed_state(setup: Setup, choice: Choice) -> dict[str, float]:
    """ZeRO keeps whole weights. From stage 1 it shards fp32 masters and AdamW, and from stage 2 the gradients."""
    size, stage = setup.itemsize, setup.zero_stage
    whole = setup.trained_dense + setup.trained_experts / setup.ep
    shard = setup.trained / setup.ranks
    frozen = setup.model.dense * size + frozen_expert_bytes(setup) / setup.ep if setup.lora_rank else 0
    return {
        "weights": frozen + size * whole,
        "gradients": size * (shard if stage == 2 else whole),
        "optimizer": 2 * size * whole if stage == 0 else 12 * shard * (not choice.offloads),
        "FP8 weights": setup.activations.fp8_weights(choice.by_layer),
    }


def _moments_of_a_step(setup: Setup, choice: Choice) -> list[dict[str, float]]:
    """What is there beside the lasting state: in the loss, as backward enters the layers, and at its end."""
    model, size, tokens = setup.model, setup.itemsize, choice.micro_batch_size * setup.run_tokens
    kept, backward = (part(choice.by_layer, tokens) for part in (setup.activations.kept, setup.activations.in_backward))
    if setup.cp > 1:
        backward += _EXCHANGED_COPIES * tokens * max(layer.attention_width for layer in model.layers) * size
    # What gets a gradient. The fused loss takes an adapted head as one matrix.
    head, root = (model.head * model.adapts_head, 0) if setup.lora_rank else (model.head, model.root)
    whole, vocabulary = setup.cp * tokens, model.head // model.hidden
    loss = loss_bytes(whole, model.hidden, vocabulary, size, trains=head > 0, fused=setup.fused_loss, cp=setup.cp)
    reduction: float
    if setup.zero_stage is None:
        reduction = reduction_bytes(root, size)
    else:
        reduction = 4 * setup.trained / setup.ranks * (not choice.offloads)
    return [
        {"activations": kept, "loss": loss},
        {"activations": kept, "one layer's backward": backward + size * head},
        {"reducing gradients": reduction},
    ]
