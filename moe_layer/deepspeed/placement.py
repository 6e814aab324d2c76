"""Lends out the optimizer state that DeepSpeed keeps for experts, so that it can move with them."""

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

from moe_layer.parallel.placement import SlicePlacement


class DeepSpeedPlacement(SlicePlacement):
    engine: Any = None  # set at EP above 1, once it exists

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


@contextmanager
def _gathered(parameter: Tensor, key: str | None) -> Iterator[Tensor]:
    """One of the optimizer's tensors, or without a key the master weights."""
    if key is None:
        yield (whole := safe_get_full_fp32_param(parameter))
        safe_set_full_fp32_param(parameter, whole)
    else:
        yield (whole := safe_get_full_optimizer_state(parameter, key))
        safe_set_full_optimizer_state(parameter, whole, key)
