"""Under `Trainer`'s own ZeRO 1 and 2, keeps in fp32 the parameters that DeepSpeed would round to 16 bits."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from moe_layer.deepspeed.fp32 import Fp32Parameters
from moe_layer.parallel.unrounded import keeping_unrounded


class Fp32Callback(TrainerCallback):
    """Build it before DeepSpeed casts the model to `dtype`."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._trained, self._until_cast = Fp32Parameters(model, dtype), ExitStack()
        self._until_cast.enter_context(keeping_unrounded(model, dtype))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._until_cast.close()
        if state.global_step == 0:  # otherwise a checkpoint has given ZeRO its master weights
            self._trained.write_masters()
        self._trained.read_masters()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trained.read_masters()

    on_train_end = on_optimizer_step  # the best checkpoint may have been loaded
