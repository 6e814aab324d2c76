"""The reference of DPO and its kin without a second model: the same model, with what training changes put back."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from moe_layer.core.assignments import assigned
from moe_layer.hf.trainers.rules import engine_partitions_weights
from moe_layer.lora.peft_layers import is_peft_model
from moe_layer.lora.updates import find_updates, has_own_adapters
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel import local_part
from moe_layer.parallel.guards import is_partitioned
from moe_layer.parallel.placement import is_split

_GROUP_BYTES = 2**28


def reference_for(model: nn.Module, trainer: Any) -> nn.Module:
    """A `Reference`, or a copy of the model where the trainer would shard, move, cast or pair up its weights."""
    is_adapted = is_peft_model(model) or bool(find_updates(model))
    casts_head = getattr(trainer.args, "cast_lm_head_to_fp32", False)
    if is_partitioned(model) or (is_adapted and engine_partitions_weights(trainer)):
        raise ValueError(
            "under Trainer's own FSDP or ZeRO 3, this model's first state cannot be kept as the reference: leave them "
            "out and shard the model with hf.from_pretrained(name, ep_size=N), or give DPO or KTO a ref_model"
        )
    if is_adapted or is_split(model):
        if casts_head and not is_peft_model(model):
            raise ValueError("cast_lm_head_to_fp32 cannot cast the reference of a sharded or adapted model: unset it")
        return Reference(model)
    has_engine = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    is_spread = len({parameter.device for parameter in model.parameters()}) > 1
    needs_own_weights = has_engine or is_spread or casts_head or trainer.args.sync_ref_model
    return copy.deepcopy(model) if needs_own_weights else Reference(model)


def changes_beyond_peft(model: nn.Module) -> bool:
    """For the reference of a PEFT model, TRL would only switch PEFT's adapters."""
    has_moving_biases = any(experts.config.bias_update_rate for _, experts in routed_experts(model))
    return is_split(model) or has_own_adapters(model) or has_moving_biases


class Reference(nn.Module):
    """Calling it runs `model` as it was when this was made. It holds this rank's part of the tensors that train."""

    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.config = model.config
        vars(self)["model"] = model  # not a child, which `eval()` and `parameters()` would reach
        self.keys = [key for key, parameter in model.named_parameters() if parameter.requires_grad]
        # In the order of the model's, which is how TRL's sync_ref_model pairs them.
        self.start = nn.ParameterList(nn.Parameter(t.detach().clone(), False) for t in self._trained())
        buffers = dict(model.named_buffers())
        self.start_buffers = {key: buffers[key].clone() for key in model.state_dict() if key in buffers}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Not `forward`, which TRL replaces with one that goes past the model's own."""
        with torch.no_grad(), self._at_start():
            return self.model(*args, **kwargs)

    @contextmanager
    def _at_start(self) -> Iterator[None]:
        if any(experts.slot_of_expert is not None for _, experts in routed_experts(self.model)):
            raise ValueError("rebalance has moved experts, which the reference shares: give it a ref_model of its own")
        self._exchange()
        try:
            with assigned((module, "training", False) for module in self.model.modules()):
                yield
        finally:
            self._exchange()

    @torch.compiler.disable  # Traced writes through `.data` would be seen by autograd.
    def _exchange(self) -> None:
        """Through `.data`, unseen by autograd: DPO's backward is still to come, and finds its values as they were."""
        pairs = [*zip(self._trained(), self.start, strict=True)]
        pairs += [(self.model.get_buffer(key), start) for key, start in self.start_buffers.items()]
        # A few kernels serve each group of tensors, and the copy that is held meanwhile stays small.
        for group in _groups([tuple(local_part(tensor)[0].data for tensor in pair) for pair in pairs]):
            currents, others = zip(*group, strict=True)
            held = [torch.empty_like(current) for current in currents]
            for targets, sources in ((held, currents), (currents, others), (others, held)):
                torch._foreach_copy_(targets, sources)
        torch.clear_autocast_cache()  # Neither cache of rounded weights notices these writes.
        for _, experts in routed_experts(self.model):
            experts.forget_fp8_copies()

    def _trained(self) -> list[Tensor]:
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # or it would go on with a gathered copy
        return [self.model.get_parameter(key) for key in self.keys]


def _groups(pairs: list[tuple[Tensor, ...]]) -> Iterator[list[tuple[Tensor, ...]]]:
    group: list[tuple[Tensor, ...]] = []
    size = 0
    for pair in pairs:
        if group and (size + pair[0].nbytes > _GROUP_BYTES or pair[0].dtype != group[0][0].dtype):
            yield group
            group, size = [], 0
        group.append(pair)
        size += pair[0].nbytes
    if group:
        yield group
