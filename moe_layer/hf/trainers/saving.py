"""How `Trainer` saves and restores a model with our experts."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints
from transformers.utils import CONFIG_NAME

from moe_layer.hf.trainers import state
from moe_layer.hf.trainers.agreement import OF_THE_OPTIMIZER, fixed_settings, require_agreement
from moe_layer.hf.trainers.output_dir import base_among_checkpoints, require_a_lasting_base, require_shared
from moe_layer.hf.weights.digest import digest_of_frozen
from moe_layer.hf.weights.export.tokenizer_files import write_tokenizer
from moe_layer.hf.weights.filling import load_saved_weights
from moe_layer.hf.weights.origin import folder_of_tokenizer, remember_origin
from moe_layer.hf.weights.saving import TrainedModel
from moe_layer.hf.weights.stored.hub import Origin
from moe_layer.lora.files import AdapterExport
from moe_layer.lora.peft_layers import is_peft_model, unwrapped
from moe_layer.lora.updates import find_updates
from moe_layer.parallel.guards import is_partitioned
from moe_layer.parallel.placement import is_split
from moe_layer.parallel.ranks import failing_together, host_group


class SavingTrainer(Trainer):
    moe_drop: Collection[str] = ()  # the `drop` of `hf.save_pretrained`, for what the trainer saves
    moe_allow_changes: Collection[str] = ()  # the settings that may differ from those of a checkpoint that is resumed

    _adapter: AdapterExport | None = None  # what a checkpoint holds in the place of the merged weights
    _frozen_digest: str | None = None
    _resumed: state.StoredState | None = None

    def check_savable(self) -> None:
        """Raises now if the model could not be saved after training."""
        self._adapter = None
        if not self._has_engine_of_its_own():  # which, after a first training, holds the weights in its own way
            self._frozen_digest = None
        if (is_split(self.model) or self._has_engine_of_its_own()) and self.args.save_strategy != "no":
            require_shared(Path(self.args.output_dir))
        require_a_lasting_base(self.model, self.args)
        if not self._is_saved_by_us():
            if is_peft_model(self.model) and "save_pretrained" in vars(self.model):  # which includes the experts
                self._checked(lambda: AdapterExport(self.model))
            return
        if find_updates(self.model):
            try:
                self._adapter = self._checked(lambda: AdapterExport(self.model, self.moe_drop))
            except ValueError:
                if self._saves_adapter_alone():
                    raise
        if is_partitioned(self.model):
            return  # by an earlier training, before which it was checked
        trained = self._checked(self._trained_model)
        if trained.missing_base:
            raise ValueError(
                f"what is saved after training would lack the other files and tensors of the model, because "
                f"{trained.missing_base}. Put it back, or set trainer.moe_drop = {[*self.moe_drop, 'base']}"
            )
        if self.args.should_save:
            trained.warn_unless_published(", as trainer.moe_drop = [...]")

    def _checked(self, build: Any) -> Any:
        try:
            return build()
        except ValueError as error:
            remedy = ". Under Trainer, drop is set as trainer.moe_drop = [...]" if "drop=" in str(error) else ""
            raise ValueError(f"this model could not be saved after training: {error}{remedy}") from error

    def _is_saved_by_us(self) -> bool:
        """False where PEFT saves its adapter, and for a model that is not transformers'."""
        model = self.model
        if not isinstance(unwrapped(model), PreTrainedModel):
            return False
        if is_split(model):
            return True
        return not is_peft_model(model) and not getattr(model, "_hf_peft_config_loaded", False)

    def _has_engine_of_its_own(self) -> bool:
        """Such an engine has checkpoints of its own too."""
        return self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.parallelism_config is not None

    def _saves_adapter_alone(self) -> bool:
        return getattr(self.model, "saves_adapter_alone", False)

    def _trained_model(self, *, is_checkpoint: bool = False, state: dict[str, Any] | None = None) -> TrainedModel:
        """A checkpoint resumes without what its base alone holds, so a base that has gone does not stop training."""
        drop = {*self.moe_drop, *(["base"] if is_checkpoint else [])} - {"config"}  # which merged weights can hold
        return TrainedModel(self.model, drop, together=is_split(self.model), or_native=True, state=state)

    def _tokenizer_to_save(self) -> Any:
        return self.processing_class or getattr(self.data_collator, "tokenizer", None)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._is_saved_by_us():
            return super().save_model(output_dir, _internal_call)
        folder, tokenizer = Path(output_dir or self.args.output_dir), self._tokenizer_to_save()
        if is_split(self.model) or self.args.should_save:
            if not self._saves_adapter_alone() and not (_internal_call and find_updates(self.model)):
                self._trained_model(is_checkpoint=_internal_call).save(folder, tokenizer)
            elif self._adapter is not None or not _internal_call:  # otherwise the state alone holds what trains
                (self._adapter or AdapterExport(self.model, self.moe_drop)).save(folder)
                if self.args.should_save:
                    write_tokenizer(folder, tokenizer, folder_of_tokenizer(unwrapped(self.model)))
        if self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Older checkpoints are deleted only when this one is whole."""
        args, run_folder = self.args, self._get_output_dir(trial=trial)
        holds_all = not find_updates(self.model) or self._adapter is not None or not self._is_saved_by_us()
        has_state = not (args.save_only_model and holds_all and not args.load_best_model_at_end)
        folder = Path(run_folder, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        if has_state and args.should_save:
            shutil.rmtree(folder / state.FOLDER, ignore_errors=True)  # of an earlier run that reached this step
            (folder / state.FOLDER).mkdir(parents=True)  # while it is empty, nothing resumes from here
        limit, args.save_total_limit = args.save_total_limit, None
        try:
            super()._save_checkpoint(model, trial)
        finally:
            args.save_total_limit = limit
        self.accelerator.wait_for_everyone()  # each rank has written its random state
        if has_state:
            manifest = {"step": self.state.global_step, "fixed": fixed_settings(self), "digest": self._digest()}
            self._save_state(folder, manifest)
        best = self.state.best_model_checkpoint
        if base_among_checkpoints(self.model, args) is not None and (folder / CONFIG_NAME).is_file():
            # The base may now be deleted. The checkpoint that stays the longest has all its files too.
            remember_origin(unwrapped(self.model), Origin.at(best or folder))
        if args.should_save:
            rotate_checkpoints(run_folder, save_total_limit=limit, best_model_checkpoint=best, use_mtime=True)

    def _save_state(self, folder: Path, manifest: dict[str, Any]) -> None:
        sharded = is_split(self.model)
        if sharded or self.args.should_save:
            optimizer = self.optimizer if sharded and not self.args.save_only_model else None
            state.save(folder, self.model, optimizer, manifest)

    def _digest(self) -> str:
        if self._frozen_digest is None:
            together = is_split(self.model) or self._has_engine_of_its_own()
            self._frozen_digest = digest_of_frozen(self.model, together=together)
        return self._frozen_digest

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not is_split(self.model):
            return super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:  # the optimizer goes into our state
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        checkpoint, self._resumed = Path(resume_from_checkpoint), None
        if not self._load_weights(checkpoint, resuming=True):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()  # the last checkpoint may be the best, and still being written
        if not self._load_weights(Path(self.state.best_model_checkpoint), resuming=False):
            super()._load_best_model()

    def _load_weights(self, checkpoint: Path, *, resuming: bool) -> bool:
        """False leaves a checkpoint without our state to `Trainer`."""
        model, sharded = self.model, is_split(self.model)
        if not (checkpoint / state.FOLDER).is_dir():
            if sharded or (self._is_saved_by_us() and find_updates(model)):
                raise ValueError(_no_state(checkpoint))
            if self._is_saved_by_us():  # Trainer would skip the experts that are stored one by one
                load_saved_weights(unwrapped(model), checkpoint)
            return self._is_saved_by_us()
        digest = self._digest()
        with failing_together(sharded, host_group() if sharded else None):
            stored = state.StoredState(checkpoint)
            if resuming:
                self._resumed = stored
                if self.args.should_save:
                    stored.check_trainers_files()
            self._require_the_same_run(checkpoint, stored.manifest, digest, resuming=resuming)
        stored.load_weights(model)
        return True

    def _require_the_same_run(self, checkpoint: Path, manifest: dict[str, Any], digest: str, *, resuming: bool) -> None:
        if resuming:
            require_agreement(checkpoint, manifest.get("fixed", {}), fixed_settings(self), self.moe_allow_changes)
        if manifest.get("digest", digest) != digest:
            raise ValueError(
                f"this model's frozen weights are not those that {checkpoint} was trained on: load it from the same "
                "base, and with the same quantize and lora, as that run did"
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return super()._load_optimizer_and_scheduler(checkpoint)
        stored, self._resumed = self._resumed, None
        typed = [dict(group) for group in self.optimizer.param_groups]
        if stored is not None and stored.optimizer is not None:
            stored.load_optimizer(self.model, self.optimizer)
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        elif is_split(self.model):
            raise ValueError(_no_state(Path(checkpoint)))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)
        self._apply_allowed_changes(typed)

    def _apply_allowed_changes(self, typed: list[dict[str, Any]]) -> None:
        """Loading has replaced the optimizer's settings with the checkpoint's."""
        keys = {key for name, key in OF_THE_OPTIMIZER.items() if name in self.moe_allow_changes}
        scheduler: Any = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)  # accelerate may have wrapped it
        for number, (group, own) in enumerate(zip(self.optimizer.param_groups, typed, strict=True)):
            if "initial_lr" in keys and group.get("initial_lr"):
                group["lr"] *= own["initial_lr"] / group["initial_lr"]
                scheduler.base_lrs[number], scheduler.get_last_lr()[number] = own["initial_lr"], group["lr"]
            group.update({key: own[key] for key in keys & own.keys()})


def _no_state(checkpoint: Path) -> str:
    return (
        f"this model cannot resume from {checkpoint}, which lacks its part of {state.FOLDER}: it was saved with "
        "save_only_model, or by a model that was not sharded or adapted as this one is. Start a new run from its "
        "weights with hf.from_pretrained"
    )
