"""Saving and resuming under `Trainer`'s own FSDP, DeepSpeed or `parallelism_config`.

Such an engine writes and reads its own checkpoints. We gather the weights that are saved, and check what is resumed.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer import TRAINING_ARGS_NAME

from moe_layer.hf.trainers import state
from moe_layer.hf.trainers.rules import rounded_by_engine, zero_stage
from moe_layer.hf.trainers.saving import SavingTrainer
from moe_layer.lora.peft_layers import is_peft_model
from moe_layer.parallel.ranks import failing_together, host_group


class EngineTrainer(SavingTrainer):
    _typed_groups: list[dict[str, Any]]  # the optimizer's, before a checkpoint has replaced their settings

    def check_savable(self) -> None:
        super().check_savable()
        if self._has_engine_of_its_own():
            self._digest()  # while the weights are as they were loaded
        dtype, rounded = rounded_by_engine(self)
        if rounded and zero_stage(self) in (1, 2):  # stage 3 keeps them in fp32 by itself
            from moe_layer.hf.trainers.zero import Fp32Callback  # imports DeepSpeed

            self.remove_callback(Fp32Callback)
            self.callback_handler.callbacks.insert(0, Fp32Callback(self.model, dtype))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """`Trainer` writes no weights if its engine is set to leave them sharded. Only a checkpoint may lack them."""
        if not self._shards_weights():
            return super().save_model(output_dir, _internal_call)
        folder, model = Path(output_dir or self.args.output_dir), self.model
        weights = self._whole_weights() if not _internal_call or self._gathers_for_checkpoints() else None
        with failing_together(group=host_group()):
            if self.args.should_save:
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
            if self.args.should_save and weights is not None:
                if isinstance(model, PreTrainedModel) and not getattr(model, "_hf_peft_config_loaded", False):
                    self._trained_model(is_checkpoint=_internal_call, state=weights).save(
                        folder, self._tokenizer_to_save()
                    )
                else:
                    self._save(str(folder), state_dict=weights)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _shards_weights(self) -> bool:
        """Neither engine has taken the model before the first training."""
        return self.is_fsdp_enabled or (self.deepspeed is not None and self.deepspeed.zero_optimization_stage() == 3)

    def _gathers_for_checkpoints(self) -> bool:
        if self.args.save_only_model or is_peft_model(self.model):
            return True
        if self.is_fsdp_enabled:
            return "FULL_STATE_DICT" in str(self.accelerator.state.fsdp_plugin.state_dict_type)
        return self.deepspeed.zero_gather_16bit_weights_on_model_save()

    def _whole_weights(self) -> dict[str, Tensor] | None:
        """On rank 0. Call it on every rank."""
        if self.is_fsdp_enabled:
            return self.accelerator.get_state_dict(self.model)
        return self.deepspeed._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=is_peft_model(self.model))

    def _save_state(self, folder: Path, manifest: dict[str, Any]) -> None:
        if not self._has_engine_of_its_own():
            return super()._save_state(folder, manifest)
        state.vouch_for_files(folder, manifest)

    def _inner_training_loop(self, batch_size: int | None = None, args: Any = None, **kwargs: Any) -> Any:
        """Checks a checkpoint before the engine opens it. One of a stock model, or of an earlier release, cannot be."""
        checkpoint = kwargs.get("resume_from_checkpoint")
        if self._has_engine_of_its_own() and checkpoint is not None and Path(checkpoint, state.FOLDER).is_dir():
            manifest = state.checked_manifest(Path(checkpoint))
            self._require_the_same_run(Path(checkpoint), manifest, self._digest(), resuming=True)
        return super()._inner_training_loop(batch_size, args, **kwargs)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = super().create_scheduler(*args, **kwargs)
        self._typed_groups = [dict(group) for group in getattr(self.optimizer, "param_groups", ())]
        return scheduler

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._has_engine_of_its_own():
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        super(SavingTrainer, self)._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._has_engine_of_its_own():
            return super()._load_best_model()
        if Path(best := self.state.best_model_checkpoint, state.FOLDER).is_dir():
            state.checked_manifest(Path(best))
        super(SavingTrainer, self)._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not self._has_engine_of_its_own():
            return super()._load_optimizer_and_scheduler(checkpoint)
        super(SavingTrainer, self)._load_optimizer_and_scheduler(checkpoint)
        self._apply_allowed_changes(self._typed_groups)
