"""A rank's experts under DeepSpeed: as parts of the whole in a state dict, and with their optimizer state to move."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
)
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_layer.nn.experts import Experts
from moe_layer.parallel.placement import SlicePlacement


class DeepSpeedPlacement(SlicePlacement):
    engine: Any = None  # set at EP above 1, once it exists

    def show_all_experts(self, experts: Experts) -> None:
        """Gives the state dict DTensors, as under FSDP2. Whatever saved plain tensors would take them for the whole."""
        experts.register_state_dict_post_hook(_as_parts_of_the_whole)
        experts.register_load_state_dict_pre_hook(_own_parts)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """At stage 0 in fp32 the optimizer is an ordinary one."""
        return [self.engine.optimizer] if self.engine.optimizer is self.engine.basic_optimizer else []

    def partitioned_state(self, parameter: Tensor) -> list[AbstractContextManager[Tensor]]:
        """ZeRO cuts master weights and moments across experts. Each is gathered, changed and cut again."""
        engine = self.engine
        if self.optimizers():
            return []
        if not hasattr(parameter, "get_full_hp_param"):
            raise ValueError(
                f"experts cannot move under DeepSpeed's {type(engine.optimizer).__name__}, which it uses for 16 bits "
                "at ZeRO stage 0: use stage 1 or 2"
            )
        if engine.holds_gradients:
            raise RuntimeError(
                "experts cannot move while ZeRO holds gradients: call rebalance, and state_dict() after it, when the "
                "engine has just updated the weights"
            )
        keys: dict[str | None, None] = {None: None}
        for partition, state in engine.basic_optimizer.state.items():
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == partition.shape and value.dtype == torch.float32:
                    keys[key] = None
                elif isinstance(value, Tensor) and value.numel() > 1:
                    raise ValueError(
                        f"the optimizer's state {key!r} cannot move with the experts: under ZeRO it must be one fp32 "
                        "number for each weight"
                    )
        engine.link_optimizer_state()
        return [_gathered(parameter, key) for key in keys]


def _as_parts_of_the_whole(experts: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name, parameter in experts.named_parameters():
        if state[prefix + name] is not parameter:  # as it is with keep_vars
            state[prefix + name] = experts.placement.as_global(parameter)


def _own_parts(experts: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, parameter in experts.named_parameters():
        given = state.get(prefix + name)
        if isinstance(given, DTensor):
            state[prefix + name] = given.to_local()
        elif given is not None and len(given) == experts.config.num_experts:
            state[prefix + name] = given[experts.placement.local_part(parameter)[1]]


@contextmanager
def _gathered(parameter: Tensor, key: str | None) -> Iterator[Tensor]:
    """One of the optimizer's tensors, or without a key the master weights."""
    if key is None:
        yield (whole := safe_get_full_fp32_param(parameter))
        safe_set_full_fp32_param(parameter, whole)
    else:
        yield (whole := safe_get_full_optimizer_state(parameter, key))
        safe_set_full_optimizer_state(parameter, whole, key)
