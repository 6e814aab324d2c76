"""`from_pretrained`: published weights straight into a sharded model."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME

from moe_layer.core.checks import FLOATS, require, require_one_of
from moe_layer.hf.internals import initialise_module
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.expert_codes import ExpertCodes
from moe_layer.hf.weights.filling import checked_pieces, fill, stores_tied_weights_apart
from moe_layer.hf.weights.native import native_description, restore_layers
from moe_layer.hf.weights.origin import name_adapters_as_in, remember_origin
from moe_layer.hf.weights.skeleton import allocate, skeleton, split_options, untie
from moe_layer.hf.weights.stored.configs import read_config
from moe_layer.hf.weights.stored.files import WeightFiles
from moe_layer.hf.weights.stored.hub import Origin, Snapshot, snapshot_of
from moe_layer.hf.weights.stored.schemes import stored_schemes
from moe_layer.hf.weights.stored.tensor_files import read_json
from moe_layer.lora import add_lora, load_adapter
from moe_layer.lora.files import read_adapter, settings_of
from moe_layer.lora.peft_format import trained_on
from moe_layer.nn.packed import float_dtype, refuse_training_everything
from moe_layer.parallel.groups import join_ranks
from moe_layer.parallel.ranks import failing_together, from_every_rank
from moe_layer.parallel.unrounded import unrounded_keys


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    ep_size: int | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    config: PreTrainedConfig | None = None,
    model_class: type | None = None,
    attn_implementation: str | None = None,
    lora: Mapping[str, Any] | None = None,
    quantize: str | None = None,
    dequantize: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Loads an MoE from safetensors, swapped and in evaluation mode. Each rank reads only what it will hold.

    A quantised checkpoint's experts stay so, and frozen; its other weights are widened. A head for another task
    than the checkpoint's starts at random, from rank 0's last `torch.manual_seed`, and trains beside any adapters.
    A folder with a PEFT adapter gives the base that it names, with that adapter.

    Args:
        ep_size: shards the model with `parallelize`; then call it on every rank. None: whole, on the CPU.
        dtype: by default the checkpoint's.
        config: by default the checkpoint's.
        model_class: such as `AutoModelForCausalLM`; by default the class that the config names.
        lora: keywords of `add_lora`, which then runs before the model is sharded.
        quantize: "nf4" packs the experts of a checkpoint with plain weights as they are read.
        dequantize: widens a quantised checkpoint's experts too, so that they can train.
        options: `MoEConfig` fields, as for `swap`, and keywords of `parallelize`.
    """
    require_one_of("dtype", dtype, (None, *FLOATS))
    require(not (dequantize and quantize), "quantize", "None with dequantize=True", quantize)
    overrides, sharding = split_options(options, ep_size)
    if (together := ep_size is not None) and not dist.is_initialized():
        join_ranks(nn.Module(), sharding.get("device"))
    seed = from_every_rank(torch.initial_seed())[0] if together else torch.initial_seed()
    snapshot, adapter = _find_files(Origin.at(name_or_folder, revision), together)
    if adapter is not None and not dequantize:
        quantize = quantize or trained_on(adapter)
    with failing_together(together):
        published = read_config(snapshot.folder) if config is None else config
        stored_schemes(snapshot.folder, snapshot.origin.name)  # refuses an unknown format before it is downloaded
    snapshot.with_weights(together=together)

    with failing_together(together):
        files, native = WeightFiles(snapshot), native_description(snapshot.folder)
        building = {"dtype": dtype or published.dtype, "attn_implementation": attn_implementation}
        model = skeleton(model_class, published, **building)
        if stores_tied_weights_apart(model, files):  # transformers then unties them too
            model = skeleton(model_class, untie(published), **building)
        is_as_typed = adapter is None and os.path.isabs(snapshot.origin.name)
        model.name_or_path = model.config.name_or_path = str(name_or_folder) if is_as_typed else snapshot.origin.name
        remember_origin(model, snapshot.origin)
        name_adapters_as_in(published, model)
        if native is None:
            swap(model, **overrides)
        else:
            restore_layers(model, native, overrides)
        heads = _new_heads(model, files)
        pieces = checked_pieces(model, files, heads)
        unrounded = _widen_unrounded(model)
        codes = ExpertCodes(model, files, pieces, quantize, dequantize=dequantize)
        codes.make_room()
        _initialise_heads(model, heads, seed)
        if model.can_generate() and (snapshot.folder / GENERATION_CONFIG_NAME).is_file():
            model.generation_config = GenerationConfig.from_pretrained(snapshot.folder)
        if adapter is not None and lora is None:
            lora = settings_of(read_adapter(model, adapter))
        if lora is not None:
            add_lora(model, **lora)
            for head in heads.values():
                head.requires_grad_()
        elif codes.formats:
            model.register_forward_pre_hook(refuse_training_everything)

    allocate(model, ep_size, sharding, torch.device("cpu"), unrounded=unrounded)
    with failing_together(together):
        fill(model, pieces, files, codes)
    if adapter is not None:
        load_adapter(model, adapter)
    return model.eval()


def _find_files(origin: Origin, together: bool) -> tuple[Snapshot, Path | None]:
    """The model's files, and the folder of an adapter if `origin` is one. The model is then the adapter's base."""
    snapshot = snapshot_of(origin, together=together, latest=True)
    if (snapshot.folder / CONFIG_NAME).is_file() or not (snapshot.folder / ADAPTER_CONFIG_NAME).is_file():
        return snapshot, None
    settings = read_json(snapshot.with_weights(together=together) / ADAPTER_CONFIG_NAME)
    if not (base := settings.get("base_model_name_or_path")):
        raise ValueError(f"{origin} holds an adapter that names no base: load the base, and then call load_adapter")
    return snapshot_of(Origin.at(base, settings.get("revision")), together=together, latest=True), snapshot.folder


def _widen_unrounded(model: PreTrainedModel) -> set[str]:
    """Makes room in fp32 for the tensors that must not be rounded, as transformers does, and returns their keys."""
    state = model.state_dict(keep_vars=True)
    keys = unrounded_keys(model, float_dtype(model)) & state.keys()
    for key in keys:
        state[key].data = state[key].data.to(torch.promote_types(state[key].dtype, torch.float32))
    return keys


def _new_heads(model: PreTrainedModel, files: WeightFiles) -> dict[str, nn.Module]:
    """What a class for another task puts on the base model. A language model's head is never made up."""
    if type(model).__name__ in (model.config.architectures or [type(model).__name__]) or model.base_model is model:
        return {}
    return {
        name: child
        for name, child in model.named_children()
        if child not in (model.base_model, model.get_output_embeddings())
        and all(isinstance(module, nn.Linear) for module in child.modules() if list(module.parameters(recurse=False)))
        and list(child.parameters())
        and not any(f".{name}." in f".{key}" for key in files.file_of)
    }


def _initialise_heads(model: PreTrainedModel, heads: dict[str, nn.Module], seed: int) -> None:
    for name, head in heads.items():
        warnings.warn(f"{model.name_or_path} has no weights for {name}, which starts at random", stacklevel=3)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            for module in head.to_empty(device="cpu").modules():
                initialise_module(model, module)
