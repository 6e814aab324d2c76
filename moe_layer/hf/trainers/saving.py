"""How `Trainer` saves and restores a model that is sharded or has adapters."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME

from moe_layer.hf.trainers import state
from moe_layer.hf.weights.saving import TrainedModel
from moe_layer.lora.peft_layers import is_peft_model
from moe_layer.lora.updates import find_updates
from moe_layer.parallel.placement import is_split


class SavingTrainer(Trainer):
    moe_drop: Collection[str] = ()  # the `drop` of `hf.save_pretrained`, for what the trainer saves

    def check_savable(self) -> None:
        """Raises now if the model could not be saved after training."""
        if self._needs_our_files():
            try:
                TrainedModel(self.model, self.moe_drop)
            except ValueError as error:
                remedy = ". Under Trainer, drop is set as trainer.moe_drop = [...]" if "drop=" in str(error) else ""
                raise ValueError(f"this model could not be saved after training: {error}{remedy}") from error

    def _needs_our_files(self) -> bool:
        """An unsharded `PeftModel` saves and restores the experts' adapters with its own."""
        return is_split(self.model) or (bool(find_updates(self.model)) and not is_peft_model(self.model))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._needs_our_files():
            return super().save_model(output_dir, _internal_call)
        folder, writes = Path(output_dir or self.args.output_dir), self.args.should_save
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        TrainedModel(self.model, self.moe_drop).save(folder, tokenizer)
        if writes:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        will_be_loaded = not self.args.save_only_model or self.args.load_best_model_at_end
        if _internal_call and will_be_loaded and not self.is_deepspeed_enabled:
            state.save_weights(folder, self.model, writes)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._loads_our_weights(resume_from_checkpoint):
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        state.load_weights(Path(resume_from_checkpoint), self.model)

    def _load_best_model(self) -> None:
        if not self._loads_our_weights(self.state.best_model_checkpoint):
            return super()._load_best_model()
        state.load_weights(Path(self.state.best_model_checkpoint), self.model)

    def _loads_our_weights(self, checkpoint: str) -> bool:
        return is_split(self.model) or state.has_weights(Path(checkpoint))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not is_split(self.model):
            return super()._save_optimizer_and_scheduler(output_dir)
        state.save_optimizer(Path(output_dir), self.model, self.optimizer, self.args.should_save)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not self._loads_our_weights(checkpoint):
            return super()._load_optimizer_and_scheduler(checkpoint)
        if not is_split(self.model) and not state.has_optimizer(Path(checkpoint)):
            return super()._load_optimizer_and_scheduler(checkpoint)
        state.load_optimizer(Path(checkpoint), self.model, self.optimizer)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
