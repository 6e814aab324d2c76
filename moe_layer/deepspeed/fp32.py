"""Keeps in fp32 the trained parameters that must not be rounded, which ZeRO 1 and 2 would hold in 16 bits."""

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.moe.utils import is_moe_param
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from torch import nn

from moe_layer.parallel.unrounded import unrounded_tensors


class Fp32Parameters:
    """The model computes with whole copies of their master weights, and ZeRO's 16-bit copies go unused.

    Build it before DeepSpeed casts the model to `dtype`. Call every method on every rank.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        parameters = unrounded_tensors(model, dtype, trained=True).values()
        self._exact = {parameter: parameter.detach().clone() for parameter in parameters}
        for parameter, values in self._exact.items():
            if not is_moe_param(parameter):
                dist.broadcast(values, 0)  # as DeepSpeed does with the rest

    def connect(self, optimizer: Any) -> None:
        """Follows ZeRO's optimizer, now and whenever that makes its master weights anew."""
        if not self._exact:
            return
        refresh = optimizer.refresh_fp32_params

        def refresh_unrounded() -> None:
            refresh()
            self.write_masters()

        optimizer.refresh_fp32_params = refresh_unrounded
        self.write_masters()

    def write_masters(self) -> None:
        """Gives ZeRO the model's values, after it has made its master weights from rounded ones."""
        for parameter, values in self._exact.items():
            safe_set_full_fp32_param(parameter, values)
            parameter.data = values

    def read_masters(self) -> None:
        """Gives the model ZeRO's values, after a step or a load."""
        for parameter, values in self._exact.items():
            if (master := safe_get_full_fp32_param(parameter)) is not None:  # the optimizer may not have it
                values.copy_(master)
            parameter.data = values
