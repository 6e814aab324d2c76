"""transformers' `Trainer` and TRL's `SFTTrainer`, with their own defaults but for the batch and the precision."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from moe_layer.bench.interfaces.base import Job, profiled
from moe_layer.metrics.record import Record
from moe_layer.parallel.placement import local_tensor
from moe_layer.train.data import load_tokenizer


class UnderTrainer:
    """Its data set holds the job's packed sequences."""

    def __init__(self, job: Job, steps: int) -> None:
        # accelerate learns the ranks from these. It finds the process group made already, and so connects to nothing.
        if job.world.size > 1 and "RANK" not in os.environ:
            ranks = {"WORLD_SIZE": str(job.world.size), "RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
            os.environ.update(ranks, MASTER_ADDR="127.0.0.1")
        train = job.config.train
        assert train.micro_batch_size is not None
        settings = {
            "output_dir": str(job.folder),
            "per_device_train_batch_size": train.micro_batch_size,
            "gradient_accumulation_steps": train.global_batch_size // (job.world.size * train.micro_batch_size),
            "bf16": train.precision == "bf16",
            "use_cpu": job.world.device.type == "cpu",
            "logging_strategy": "no",  # a log waits for the GPU, and by default one step in 10 or 500 has one
            "max_steps": steps,
        }
        self.model = job.users_model()
        self._trainer = self._build(job, settings | {"report_to": [], "save_strategy": "no", "disable_tqdm": True})
        self._trainer.remove_callback(transformers.PrinterCallback)
        self._watching = _Watching(self._trainer)
        self._trainer.add_callback(self._watching)
        # Unlike NCCL's, the gather of the backend that sends nothing is seen by autograd.
        self._trainer.accelerator.gather = torch.no_grad()(self._trainer.accelerator.gather)

    def _build(self, job: Job, settings: dict[str, Any]) -> Any:
        arguments = transformers.TrainingArguments(**settings, gradient_checkpointing=True)
        sequences = [
            dict(zip(micro_batch, values, strict=True))
            for step in range(job.world.size)  # one step of all ranks, which every epoch deals anew
            for micro_batch in job.stock_micro_batches(step)
            for values in zip(*micro_batch.values(), strict=True)
        ]
        return transformers.Trainer(self.model, arguments, train_dataset=sequences * settings["max_steps"])

    def advance(self, steps: int, trace: Path | None = None) -> list[Record]:
        self._trainer.args.max_steps, self._watching.trace = steps, trace
        self._trainer.train()
        return self._watching.records

    def release_graphs(self) -> None:
        pass  # the end of `train` has

    def close(self) -> None:
        pass


class UnderTrl(UnderTrainer):
    """Its data set holds the job's documents, which TRL packs."""

    def _build(self, job: Job, settings: dict[str, Any]) -> Any:
        import datasets
        import trl

        train = job.config.train
        documents = [tokens for index in range(train.global_batch_size) for tokens, _ in job.data.pieces(index)]
        table = datasets.Dataset.from_dict({"input_ids": [np.asarray(tokens, np.int32) for tokens in documents]})
        arguments = trl.SFTConfig(**settings, packing=True, max_length=train.seq_len)
        tokenizer = load_tokenizer(job.config.data)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        trainer = trl.SFTTrainer(self.model, arguments, train_dataset=table, processing_class=tokenizer)
        repeats = np.arange(train.global_batch_size * settings["max_steps"]) % len(trainer.train_dataset)
        trainer.train_dataset = trainer.train_dataset.select(repeats)  # packed once, for every step
        return trainer


class _Watching(transformers.TrainerCallback):
    """Profiles the last step, and keeps the records of all."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.trace: Path | None = None
        self.records: list[Record] = []
        self._open = ExitStack()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == args.max_steps - 1:
            self._open.enter_context(profiled(self.trace))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._open.close()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        """The only log is the last. `Trainer` skips no step, so a gradient that was not finite is in the weights."""
        metrics = self._trainer.moe_metrics
        metrics.meter.flush()
        trained = (local_tensor(each) for each in self._trainer.model.parameters() if each.requires_grad)
        is_finite = all(each.isfinite().all() for each in trained)
        self.records = [record | {"skipped": not is_finite} for record in metrics.records]
