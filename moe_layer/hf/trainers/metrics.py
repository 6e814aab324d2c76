"""The trainer's own metrics in `Trainer`'s log: throughput, routing and communication."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from moe_layer.core.assignments import assigned
from moe_layer.hf.fast.optimizing import head_holder_and_decoder, obstacle_to_optimizing
from moe_layer.metrics import StepMeter, scalars
from moe_layer.nn.balance import routing_stats

_RATES = ("tokens_per_s", "tokens_per_s_per_gpu", "tflops_per_gpu", "mfu")
_SHOWN = (*_RATES, "peak_memory_gib", "time/step_ms", "comm/exposed_ms")
_TRAINERS_OWN = {"loss": "loss", "grad_norm": "grad_norm", "learning_rate": "lr", "eval_loss": "eval_loss"}


class MetricsCallback(TrainerCallback):
    """Measures each step without making it wait, and sums up the steps since the last log."""

    def __init__(self) -> None:
        self.records: list[dict[str, float]] = []  # of the steps since the last log
        self._until_next_step, self._until_end = ExitStack(), ExitStack()
        self.meter: StepMeter | None = None
        self._labels: Tensor | None = None  # of the micro-batch in progress, if its collator has packed it

    def counting(self, inputs: Any, *, is_own: bool) -> AbstractContextManager[None]:
        """Surrounds a micro-batch. One that another rank has brought is counted there."""
        labels = inputs.get("labels") if isinstance(inputs, Mapping) and "cu_seq_lens_q" in inputs else None
        return assigned([(self, "_labels", labels), (self, "meter", self.meter if is_own else None)])

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        self.close()
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else next(model.parameters()).dtype
        self.meter = StepMeter(
            model, lambda record: self.records.append(scalars(record)), device=args.device, dtype=dtype
        )
        self._counts_tokens = obstacle_to_optimizing(model) is None
        if self._counts_tokens:
            hook = head_holder_and_decoder(model)[1].register_forward_pre_hook(self._count, with_kwargs=True)
            self._until_end.callback(hook.remove)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._until_next_step.close()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        assert self.meter is not None
        if not self._counts_tokens:
            self.meter.add({"tokens": next(iter(routing_stats(model).values())).tokens})
        self.meter.end_step(state.global_step)
        if control.should_evaluate or control.should_save:
            self.pause()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        assert self.meter is not None
        self.meter.flush()

    def pause(self) -> None:
        """Keeps the time until the next step, an evaluation's or a save's, out of the throughput."""
        if self.meter is not None:
            self._until_next_step.close()
            self._until_next_step.enter_context(self.meter.paused())

    def close(self) -> None:
        self._until_next_step.close()
        self._until_end.close()
        self.meter, self.records = None, []

    def add_to(self, logs: dict[str, Any], reports_to_wandb: bool) -> None:
        """Call it on every rank. The log gets the model's figures, and wandb those of each layer too."""
        summary: dict[str, float] = {}
        if self.meter is not None and "loss" in logs:
            self.meter.flush()
            summary, self.records = _summary(self.records), []
        logs |= {name: value for name, value in summary.items() if name in _SHOWN or name.startswith("routing/")}
        wandb = sys.modules.get("wandb")
        if reports_to_wandb and wandb is not None and wandb.run is not None:
            # Under the names that the dashboard plots. Trainer's own entry, which follows, ends the row.
            wandb.run.log(
                summary | {ours: logs[its] for its, ours in _TRAINERS_OWN.items() if its in logs}, commit=False
            )

    @torch.compiler.disable
    def _count(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
        tokens = next((each for each in given if each is not None), None)
        if self.meter is None or tokens is None or not (decoder.training and torch.is_grad_enabled()):
            return
        mask, positions = (
            each if getattr(each, "shape", None) == tokens.shape[:2] else None
            for each in (kwargs.get("attention_mask"), kwargs.get("position_ids"))
        )
        if positions is None:
            real = torch.ones(tokens.shape[:2], device=tokens.device) if mask is None else mask
            positions = real.long().cumsum(1) - 1
        elif mask is None and self._labels is not None and self._labels.shape == positions.shape:
            # TRL pads a packed sequence with one more document, which has no labels, and passes no mask.
            mask = (self._labels.to(positions.device) != -100).flip(1).cumsum(1).flip(1) > 0
        self.meter.count_tokens(positions, mask)


def _summary(records: list[dict[str, float]]) -> dict[str, float]:
    """Means over the steps, and for rates over their time."""
    if not records:
        return {}
    times = [record["time/step_ms"] for record in records]
    names = [name for name in records[-1] if name != "step" and all(name in record for record in records)]
    means = {name: fmean([record[name] for record in records], times if name in _RATES else None) for name in names}
    return means | {name: records[-1][name] for name in ("peak_memory_gib", "comm/slowest_rank")}
