"""What `Trainer` does differently for a swapped model: the balance loss, and all that sharding and adapters touch."""

import functools
from collections import defaultdict
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer

from moe_layer.core.assignments import assigned
from moe_layer.hf.modeling.masks import connect_masks
from moe_layer.hf.modeling.training import aux_loss_is_the_callers
from moe_layer.hf.trainers.callback import BalanceCallback
from moe_layer.hf.trainers.context import ContextTrainer
from moe_layer.hf.trainers.engines import EngineTrainer
from moe_layer.hf.trainers.metrics import MetricsCallback
from moe_layer.hf.trainers.rules import check_settings
from moe_layer.hf.trainers.speed import FastTrainer
from moe_layer.hf.trainers.trl import silence_stock_aux_loss
from moe_layer.lora.peft_layers import is_peft_model
from moe_layer.nn.balance import with_aux_loss
from moe_layer.nn.experts import routed_experts
from moe_layer.nn.layer import moe_layers
from moe_layer.parallel import clip_grad_norm_
from moe_layer.parallel.fp32_unit import gather_for_method
from moe_layer.parallel.placement import is_split


def adopt(trainer: Any) -> "MoETrainer":
    """Puts `MoETrainer` between the trainer's class and `Trainer`, so that a subclass's overrides still come first."""
    if not isinstance(trainer, MoETrainer):
        trainer.__class__ = _with_ours(trainer.__class__)
        callbacks = trainer.callback_handler.callbacks
        others = [callback for callback in callbacks if not isinstance(callback, BalanceCallback)]
        trainer.moe_metrics = MetricsCallback()
        callbacks[:] = [BalanceCallback(), *others, trainer.moe_metrics]  # the others then see the step's statistics
    connect_masks(trainer.model)  # to layers that were placed by hand
    return trainer


@functools.cache
def _with_ours(theirs: Any) -> type:
    bases = (MoETrainer,) if theirs is Trainer else (theirs, MoETrainer)
    return type(theirs.__name__, bases, {"__module__": theirs.__module__})


class MoETrainer(ContextTrainer, FastTrainer, EngineTrainer):
    moe_metrics: MetricsCallback
    _has_aux_loss = True  # until `prepare_moe_training` knows

    def prepare_moe_training(self) -> None:
        """Whatever would go wrong later is refused here, before the first step."""
        check_settings(self)
        silence_stock_aux_loss(self)
        self.check_savable()
        self.take_fast_path()
        self._has_aux_loss = any(layer.config.has_aux_loss for _, layer in moe_layers(self.model))

    def finish_moe_training(self) -> None:
        """Also after an error."""
        self.release_fast_path()
        self.moe_metrics.close()

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        meter = self.moe_metrics.meter

        def run(batch: Any, is_own: bool) -> Tensor:
            with self.moe_metrics.counting(batch, is_own=is_own):
                return self._balanced_step(model, batch, num_items_in_batch)

        with nullcontext() if meter is None else meter.phase("forward_backward"), self.checking_losses_early():
            return self.train_in_turns(run, inputs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self.moe_metrics.add_to(logs, "wandb" in self.args.report_to)
        super().log(logs, *args, **kwargs)

    def _balanced_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any) -> Tensor:
        """Hands the balance loss its scale where every kind of loss passes: on the way into backward."""
        if not self._has_aux_loss:
            return super().training_step(model, inputs, num_items_in_batch)
        share, backward = self._share_of_step(inputs, num_items_in_batch), self.accelerator.backward

        def backward_with_aux_loss(loss: Tensor, **kwargs: Any) -> None:
            backward(with_aux_loss(loss, self.model, weight=share), **kwargs)

        with assigned([(self.accelerator, "backward", backward_with_aux_loss)]), aux_loss_is_the_callers():
            return super().training_step(model, inputs, num_items_in_batch)

    def _share_of_step(self, inputs: Any, num_items_in_batch: Any) -> float | Tensor:
        """A micro-batch's weight in the step's mean: by its targets, counted as `Trainer` counts them, or equal."""
        if num_items_in_batch is None or "labels" not in inputs:
            return 1 / self.current_gradient_accumulation_steps
        targets = inputs.get("shift_labels")
        if targets is None:
            targets = inputs["labels"][..., 1:] if self._loss_shifts_labels else inputs["labels"]
        total = torch.as_tensor(num_items_in_batch).clamp(min=1)
        ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        return (targets != -100).sum().to(total.device) * ranks / total

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if not is_split(self.model):
            return super()._wrap_model(model, *args, **kwargs)
        if is_peft_model(model) and isinstance(model, FSDPModule) and "generate" not in vars(model):
            gather_for_method(model, "generate")  # PEFT's calls the inner model, past the root's hooks
        # This adds autocast but no DDP, and accelerate never prepares a model twice.
        return self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """Fused and foreach kernels take tensors of one mesh. The groups are the same at every EP, to resume at any."""
        is_new = self.optimizer is None  # type: ignore[has-type]
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and is_split(self.model):
            stacked = {parameter for _, experts in routed_experts(self.model) for parameter in experts.parameters()}
            groups = []
            for group in optimizer.param_groups:
                members = defaultdict(list)
                for parameter in group["params"]:
                    members[parameter in stacked].append(parameter)
                groups += [{**group, "params": parameters} for parameters in members.values()]
            optimizer.param_groups[:] = groups
        return optimizer

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if not is_split(self.model):
            return super()._clip_grad_norm(model)
        return clip_grad_norm_(model.parameters(), self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and is_split(self.model):
            grad_norm = clip_grad_norm_(model.parameters(), torch.inf)
        return super()._get_grad_norm(model, grad_norm)
