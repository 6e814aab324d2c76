"""Reaches trainers that a script builds without knowing of us. Those that train other models are left as they are.

Importing `Trainer` takes seconds, so it is not imported here: its class is wrapped whenever the script imports it.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch import nn

from moe_layer.nn.experts import routed_experts

_TRL_TRAINERS = {
    "trl.trainer.sft_trainer": "SFTTrainer",
    "trl.trainer.dpo_trainer": "DPOTrainer",
    "trl.trainer.grpo_trainer": "GRPOTrainer",
    "trl.trainer.kto_trainer": "KTOTrainer",
    "trl.trainer.rloo_trainer": "RLOOTrainer",
}


def install() -> None:
    """`import moe_layer` calls this, since a layer that is placed by hand passes through no other entry point."""
    actions: dict[str, Callable[[ModuleType], None]] = dict.fromkeys(_TRL_TRAINERS, _wrap_trl_trainer)
    actions["transformers.trainer"] = _wrap_trainer
    actions["transformers.modeling_utils"] = _wrap_save_pretrained
    for name in actions.keys() & sys.modules.keys():
        actions.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(actions))


class _AfterImport:
    """A finder that runs an action on a module as soon as it has been imported."""

    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self.actions = actions

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self.actions else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self.actions[name](module)

            spec.loader.exec_module = execute_and_act
        return spec


def _is_ours(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(routed_experts(model))


def _wrap_save_pretrained(module: Any) -> None:
    stock = module.PreTrainedModel.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
        if _is_ours(model):
            from moe_layer.hf.weights.method import save_for_transformers

            if save_for_transformers(model, inspect.signature(stock).bind(model, *args, **kwargs).arguments):
                return
        stock(model, *args, **kwargs)

    module.PreTrainedModel.save_pretrained = save_pretrained


def _wrap_trainer(module: Any) -> None:
    build, train = module.Trainer.__init__, module.Trainer.train

    @functools.wraps(build)
    def build_and_adopt(trainer: Any, *args: Any, **kwargs: Any) -> None:
        build(trainer, *args, **kwargs)
        if _is_ours(trainer.model):
            from moe_layer.hf.trainers.trainer import adopt

            adopt(trainer)

    @functools.wraps(train)
    def check_and_train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        for teacher in filter(_is_ours, getattr(trainer, "teacher_models", {}).values()):
            teacher.requires_grad_(False)  # or TRL sends its head a gradient, which fails if it is sharded
        if not _is_ours(trainer.model):  # which it may have become since the trainer was built
            return train(trainer, *args, **kwargs)
        from moe_layer.hf.trainers.trainer import adopt

        adopt(trainer).prepare_moe_training()
        try:
            return train(trainer, *args, **kwargs)
        finally:
            trainer.finish_moe_training()

    module.Trainer.__init__, module.Trainer.train = build_and_adopt, check_and_train


def _wrap_trl_trainer(module: ModuleType) -> None:
    trainer_class = getattr(module, _TRL_TRAINERS[module.__name__])
    build = trainer_class.__init__

    @functools.wraps(build)
    def build_around_our_model(trainer: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(build).bind(trainer, *args, **kwargs).arguments
        if not _is_ours(given["model"]):
            return build(trainer, *args, **kwargs)
        from moe_layer.hf.trainers.trl import building

        with building(trainer, module, given):
            build(trainer, *args, **kwargs)

    trainer_class.__init__ = build_around_our_model
