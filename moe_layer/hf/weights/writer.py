"""Writes a folder that plain transformers loads, a few megabytes at a time."""

import copy
import dataclasses
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from moe_layer.core.boxes import Box, Fetch
from moe_layer.core.checks import FLOATS, require, require_one_of
from moe_layer.core.files import PARTIAL
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.container import Entry, split_into_files, write_files
from moe_layer.hf.weights.entries import carried_entries, published_entries
from moe_layer.hf.weights.merging import breaks_a_tie
from moe_layer.hf.weights.origin import Base
from moe_layer.hf.weights.pieces import distinct_keys
from moe_layer.hf.weights.skeleton import skeleton
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import routed_experts

DROPPABLE = ("selection_bias", "capacity_factor")
# These shape training alone: a model without them gives the same outputs.
_TRAINING_ONLY = {"aux_loss_weight", "aux_loss_scope", "z_loss_weight", "bias_update_rate", "jitter"}
_TRAINING_ONLY |= {"skip_padding", "init_std", "backend", "fp8"}
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


class Export:
    """The files that a model will become. Building one checks that they can hold it, and writes nothing.

    Args:
        model: gives the class, the configs, the layers' options and the origin. Its tensors are not read.
        tensors: meta tensors in the whole shapes and the dtypes of the weights, by state-dict key.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tensors: dict[str, Tensor],
        *,
        dtype: torch.dtype | None,
        max_shard_size: int | str = "5GB",
        drop: Collection[str] = (),
    ) -> None:
        require_one_of("dtype", dtype, (None, *FLOATS))
        require(not isinstance(drop, str) and set(drop) <= set(DROPPABLE), "drop", f"a list out of {DROPPABLE}", drop)
        model_class = next(c for c in type(model).__mro__ if not issubclass(c, FSDPModule))
        config = copy.deepcopy(model.config)
        if breaks_a_tie(model):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        stock = skeleton(model_class, config)
        if any(routed_experts(model)):
            check_options(model, swap(skeleton(model_class, model.config)), drop)
        _check_tensors(stock, tensors, drop)

        parameters = dict(stock.named_parameters())
        own = {key: tensors[key].to(dtype if key in parameters else None) for key, *_ in distinct_keys(stock)}
        main_dtype, held = own[next(iter(parameters))].dtype, list(stock.state_dict())
        self.base = base = Base.of(model)
        if base is not None and base.is_larger:
            stock = skeleton(type(base.whole), _with_language_model(base.config, config))
        renamed = str if base is None else base.renamed
        self._own_key = {renamed(key): key for key in own}
        self.trained = published_entries(stock, {renamed(key): tensor for key, tensor in own.items()})
        carried = [] if base is None else carried_entries(stock, base.files, set(map(renamed, held)), main_dtype)
        self.files = split_into_files([*self.trained, *carried], max_shard_size)

        self.config = stock.config
        self.config.architectures = [type(stock).__name__]
        for part in (self.config, *(getattr(self.config, name) for name in self.config.sub_configs)):
            if part is not None:
                part.dtype = main_dtype
        self.generation_config = model.generation_config if model.can_generate() else None

    def values(self, fetch: Fetch) -> Iterator[Tensor]:
        """Everything that the files hold, in their order."""
        for _, chunks in self.chunks_of([entry for entries in self.files.values() for entry in entries], fetch):
            yield from chunks

    def chunks_of(self, entries: list[Entry], fetch: Fetch) -> Iterator[tuple[Entry, Iterator[Tensor]]]:
        def fetch_own(key: str, box: Box) -> Tensor:
            return fetch(self._own_key[key], box)

        for entry in entries:
            yield entry, map(methodcaller("to", entry.like.dtype), entry.chunks(fetch_own))

    def write(self, folder: Path, values: Iterator[Tensor], tokenizer: Any) -> None:
        """A model already in `folder` stays whole until every new file is written."""
        folder.mkdir(parents=True, exist_ok=True)
        for abandoned in folder.glob(f"{PARTIAL}*"):
            shutil.rmtree(abandoned)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as name:
            partial = Path(name)
            if self.base is None:
                self.config.save_pretrained(partial)
            else:
                self.base.write_configs(partial, self.config)
            if self.generation_config is not None:
                # Its own save_pretrained refuses settings that generate merely ignores.
                self.generation_config.to_json_file(partial / GENERATION_CONFIG_NAME)
            if tokenizer is not None:
                tokenizer.save_pretrained(partial)
            write_files(partial, self.files, values)
            for stale in folder.iterdir():
                if _WEIGHT_FILE.fullmatch(stale.name) and not (partial / stale.name).exists():
                    stale.unlink()
            for new in [path for path in partial.rglob("*") if path.is_file()]:
                target = folder / new.relative_to(partial)
                target.parent.mkdir(exist_ok=True)
                new.replace(target)


def _with_language_model(whole: PreTrainedConfig, text: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(whole)
    (name,) = (name for name in config.sub_configs if getattr(config, name) is config.get_text_config())
    setattr(config, name, text)
    if not getattr(text, "tie_word_embeddings", True):
        config.tie_word_embeddings = False
    return config


def check_options(model: PreTrainedModel, reloaded: PreTrainedModel, drop: Collection[str]) -> None:
    for (name, experts), (_, stock) in zip(routed_experts(model), routed_experts(reloaded), strict=True):
        name = name.rpartition(".")[0]
        ours, theirs = _behaviour(experts.config), _behaviour(stock.config)
        for option in ours:
            if ours[option] != theirs[option] and option not in drop:
                remedy = f". To go without it, pass drop=['{option}'] (--drop {option})" if option in DROPPABLE else ""
                raise ValueError(
                    f"{type(reloaded).__name__} cannot hold {option}={ours[option]!r}, which {name} has: plain "
                    f"transformers would run it with {option}={theirs[option]!r} and give other outputs{remedy}"
                )


def _behaviour(config: MoEConfig) -> dict[str, Any]:
    """The options that decide a layer's outputs, in one spelling."""
    options = {key: value for key, value in dataclasses.asdict(config).items() if key not in _TRAINING_ONLY}
    options["selection_bias"] = config.selection_bias or config.bias_update_rate > 0
    options["renormalize"] = config.weights_sum_to_one
    if config.top_groups in (None, config.num_groups):
        options.update(num_groups=1, top_groups=None)
    return options


def _check_tensors(stock: PreTrainedModel, tensors: dict[str, Tensor], drop: Collection[str]) -> None:
    wanted, name = stock.state_dict(), type(stock).__name__
    left_out = ("global_load", *drop)  # the last step's loads only serve training
    if extra := [key for key in tensors if key not in wanted and not key.endswith(left_out)]:
        raise ValueError(f"{name} cannot hold {extra[0]} ({len(extra)} such tensors). Merge any adapters first")
    for key, *_ in distinct_keys(stock):
        if key not in tensors or tensors[key].shape != wanted[key].shape:
            found = f"has shape {list(tensors[key].shape)}" if key in tensors else "is missing"
            raise ValueError(f"{name} needs {key} of shape {list(wanted[key].shape)} by its config, but it {found}")
