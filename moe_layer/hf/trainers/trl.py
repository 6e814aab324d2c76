"""What TRL's trainers do beyond `Trainer` that would go wrong with our models. TRL itself is never imported."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from moe_layer.core.assignments import assigned
from moe_layer.hf.modeling.adapters import add_lora_as_in
from moe_layer.hf.trainers.reference import Reference, changes_beyond_peft, reference_for
from moe_layer.hf.trainers.trl_head import beside_ours
from moe_layer.hf.weights.native import placed_by_hand
from moe_layer.hf.weights.origin import check_engine_can_follow
from moe_layer.hf.weights.saving import iter_weights
from moe_layer.lora.peft_layers import is_peft_model
from moe_layer.lora.updates import find_updates, has_own_adapters
from moe_layer.nn.experts import routed_experts
from moe_layer.nn.layer import moe_layers
from moe_layer.nn.packed import packed_experts
from moe_layer.parallel import local_part
from moe_layer.parallel.placement import is_split
from moe_layer.parallel.ranks import from_every_rank


@contextmanager
def building(trainer: Any, module: ModuleType, given: dict[str, Any]) -> Iterator[None]:
    """Surrounds the constructor of a trainer that `module` defines, which was `given` these arguments."""
    model = given["model"]
    # PEFT can adapt neither sharded layers nor packed experts.
    gets_our_adapters = given.get("peft_config") is not None and bool(is_split(model) or packed_experts(model))
    has_our_adapters = has_own_adapters(model) or (bool(find_updates(model)) and not is_peft_model(model))
    is_special = is_split(model) or gets_our_adapters or has_our_adapters or bool(placed_by_hand(model))
    if given.get("peft_config") is not None and find_updates(model) and is_special:
        raise ValueError("peft_config cannot adapt a model that has adapters already: leave it out, or leave out lora=")
    if getattr(given.get("args"), "use_vllm", False):
        check_engine_can_follow(model)
    had_reference_adapter = "ref" in getattr(model, "peft_config", ())
    replaced: dict[str, Any] = {}
    if hasattr(module, "create_model_from_path"):
        # For its reference TRL would load the whole stock model, without our options or layers placed by hand.
        replaced["create_model_from_path"] = lambda *_, **__: reference_for(model, trainer)
    if gets_our_adapters:
        replaced["get_peft_model"] = lambda _, config, **__: add_lora_as_in(model, config)
    if hasattr(module, "hash_module"):
        replaced["hash_module"] = _over_shards_and_options(module.hash_module)
    if hasattr(module, "add_fused_lm_head"):
        replaced["add_fused_lm_head"] = beside_ours(module.add_fused_lm_head, trainer)
    with assigned((module, name, value) for name, value in replaced.items()):
        yield
    silence_stock_aux_loss(trainer)
    if is_special:
        _check_arguments(model, given)
        if getattr(trainer, "use_vllm", False):
            _send_whole_weights(trainer.vllm_generation, model)
    adapted = trainer.model
    if is_peft_model(adapted) and getattr(trainer, "ref_model", False) is None and changes_beyond_peft(adapted):
        if "ref" in adapted.peft_config and not had_reference_adapter:
            adapted.delete_adapter("ref")
        if trainer.beta != 0:
            trainer.ref_model = reference_for(adapted, trainer)


def silence_stock_aux_loss(trainer: Any) -> None:
    """TRL adds transformers' load-balancing loss itself, with the weight in the model's config unless told another."""
    has_ours = any(layer.config.aux_loss_weight > 0 for _, layer in moe_layers(trainer.model))
    if has_ours and getattr(trainer, "aux_loss_enabled", False):
        if trainer.args.router_aux_loss_coef:
            raise ValueError(
                "the load-balancing loss would be counted twice: set the model's aux_loss_weight or the trainer's "
                "router_aux_loss_coef, not both"
            )
        trainer.aux_loss_enabled, trainer.router_aux_loss_coef = False, 0.0


def _check_arguments(model: Any, given: dict[str, Any]) -> None:
    if any("lora" in name for name, _ in model.get_output_embeddings().named_parameters()):
        raise ValueError("TRL reads the head's weight directly and would never train its adapter: leave the head out")
    syncs = getattr(given.get("args"), "sync_ref_model", False) and given.get("ref_model") is None
    if syncs and not all(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("sync_ref_model needs a model whose weights all train, and so no adapters")


def _over_shards_and_options(hash_module: Callable[[Any], str]) -> Callable[[Any], str]:
    """DPO names its cache of the reference's log-probabilities by a hash of the weights alone."""

    def hash_model(model: Any) -> str:
        model = model.model if isinstance(model, Reference) else model
        if is_split(model):
            parts = {key: local_part(tensor)[0] for key, tensor in model.state_dict().items()}
            hashes = from_every_rank(hash_module(SimpleNamespace(state_dict=lambda: parts)))
        else:
            hashes = [hash_module(model)]
        options = [experts.config for _, experts in routed_experts(model)]
        return hashlib.sha256(repr((hashes, options)).encode()).hexdigest()

    return hash_model


def _send_whole_weights(generation: Any, model: nn.Module) -> None:
    """TRL would send vLLM this rank's shards, without the adapters."""
    if not hasattr(generation, "_iter_named_params"):
        raise ValueError("this version of TRL cannot send a sharded or adapted model to vLLM: set use_vllm=False")
    generation._iter_named_params = lambda: iter_weights(model)
