"""Puts `Trainer`'s model on the fast path, and keeps its loop from waiting for the GPU when it need not."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from moe_layer.core.assignments import assigned
from moe_layer.core.host_values import read_later
from moe_layer.hf.fast.optimizing import fast_decoder_of, fast_head_of, obstacle_to_optimizing, optimize
from moe_layer.hf.trainers.rules import engine_partitions_weights
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.placement import is_split
from moe_layer.step.gradients import KeptGradients
from moe_layer.step.in_place import accumulating_in_place
from moe_layer.step.reporting import LoggingObserver


class FastTrainer(Trainer):
    moe_fast_path = True  # False leaves the model as it was swapped
    _is_fast = False

    def release_fast_path(self) -> None:
        """Frees the graphs' memory, which saving or generating may need."""
        self._after_pass.close()
        if self._is_fast:
            self._decoder.layers.forget_graphs()
            self._decoder.layers.optimizer, self._gradients = None, KeptGradients()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_in_train:
            self.take_fast_path()
        return super().evaluation_loop(*args, **kwargs)

    def take_fast_path(self) -> None:
        """Or leaves it, if the switch is off or the trainer's settings rule it out."""
        obstacle = self.moe_fast_path and (self._obstacle_to_fast_path() or obstacle_to_optimizing(self.model))
        if obstacle:
            LoggingObserver().message(f"This trainer runs without the fast path: {obstacle}")
        self._is_fast = bool(self.moe_fast_path and not obstacle)
        decoder = fast_decoder_of(optimize(self.model) if self._is_fast else self.model)
        if decoder is None:
            return
        decoder.is_enabled = self._is_fast
        # A graph keeps its activations to itself, where TRL's hooks could not offload them.
        decoder.layers.uses_graphs = not getattr(self.args, "activation_offloading", False)
        if (head := fast_head_of(self.model)) is not None:
            head.may_be_read = self.compute_loss_func is not None or not _is_stock(type(self).compute_loss)
        if self._is_fast and self.args.dataloader_pin_memory:
            self.accelerator.dataloader_config.non_blocking = True
        if not any(isinstance(callback, _AfterEachPass) for callback in self.callback_handler.callbacks):
            self.callback_handler.callbacks.insert(0, _AfterEachPass(self._after_pass))
        self._decoder, self._gradients = decoder, KeptGradients()
        self._experts = nn.ModuleList(experts for _, experts in routed_experts(self.model))  # quicker to search
        reference = getattr(self, "ref_model", None)
        if self._is_fast and reference is not None and obstacle_to_optimizing(reference) is None:
            optimize(reference)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not self._is_fast:
            return super().training_step(model, inputs, num_items_in_batch)
        self._decoder.layers.optimizer = self.optimizer
        with ExitStack() as stack:
            if is_split(self._experts):
                self._gradients.attach()
                self._gradients.adopt(stack.enter_context(accumulating_in_place(self._experts)))
            return super().training_step(model, inputs, num_items_in_batch)

    @contextmanager
    def checking_losses_early(self) -> Iterator[None]:
        """Surrounds all passes of one micro-batch, after which Trainer would wait to see whether its loss is finite."""
        backward, checks = self.accelerator.backward, []

        def checked_backward(loss: Tensor, **kwargs: Any) -> None:
            checks.append(read_later(loss.isfinite().all()))
            backward(loss, **kwargs)

        with assigned([(self.accelerator, "backward", checked_backward)] if self._is_fast else []):
            yield
        if checks and all(is_finite() for is_finite in checks):
            self._after_pass.enter_context(assigned([(self.args, "logging_nan_inf_filter", False)]))

    def floating_point_ops(self, inputs: Any) -> int:
        """Trainer's own count walks through the whole model after every micro-batch."""
        if not self._is_fast:
            return super().floating_point_ops(inputs)
        count = self._parameter_count
        with assigned([(self.model, "num_parameters", lambda **_: count)]):
            return super().floating_point_ops(inputs)

    @functools.cached_property
    def _parameter_count(self) -> int:
        return self.model.num_parameters(exclude_embeddings=True) if hasattr(self.model, "num_parameters") else 0

    @functools.cached_property
    def _after_pass(self) -> ExitStack:
        """What is undone as soon as Trainer has looked at a micro-batch's loss."""
        return ExitStack()

    def _obstacle_to_fast_path(self) -> str | None:
        obstacles = {
            "Trainer's own FSDP and ZeRO-3 gather weights inside the layers": engine_partitions_weights(self),
            "it has a parallelism_config": self.args.parallelism_config is not None,
            "torch_compile=True compiles the model in its own way": self.args.torch_compile,
        }
        return next((obstacle for obstacle, present in obstacles.items() if present), None)


class _AfterEachPass(TrainerCallback):
    """Closes a stack of contexts before any other callback runs."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self._stack.close()

    on_pre_optimizer_step = on_substep_end


def _is_stock(method: Any) -> bool:
    return method.__module__.partition(".")[0] in ("transformers", "trl")
