"""Plans the folder that a model will become, checks that it can hold the model, and writes it."""

import copy
import dataclasses
import functools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME

from moe_layer.core.boxes import Box, Fetch
from moe_layer.core.checks import FLOATS, require, require_one_of
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.export.container import Entry, replacing_model, split_into_files, write_files
from moe_layer.hf.weights.export.dtypes import Fits, StoredDtypes
from moe_layer.hf.weights.export.entries import carried_entries, trained_entries
from moe_layer.hf.weights.export.layout import Layout
from moe_layer.hf.weights.export.merging import breaks_a_tie
from moe_layer.hf.weights.export.tokenizer_files import write_tokenizer
from moe_layer.hf.weights.native import native_config, placed_by_hand
from moe_layer.hf.weights.origin import Base, MissingBaseError, folder_of_base, folder_of_tokenizer, origin_of
from moe_layer.hf.weights.skeleton import stock_twin, untie
from moe_layer.hf.weights.stored.configs import CannotHoldError, changed_config, write_generation_config, write_json
from moe_layer.hf.weights.stored.other_files import copy_other_files
from moe_layer.hf.weights.stored.pieces import distinct_keys, tied_keys
from moe_layer.hf.weights.stored.tensor_files import read_json
from moe_layer.lora.peft_layers import plain_key
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.unrounded import unrounded_keys

DROPPABLE = ("selection_bias", "capacity_factor", "base")
# These shape training alone: a model without them gives the same outputs.
_TRAINING_ONLY = {"aux_loss_weight", "aux_loss_scope", "z_loss_weight", "bias_update_rate", "jitter"}
_TRAINING_ONLY |= {"skip_padding", "init_std", "backend", "fp8"}


class Export:
    """The files that a model will become. Building one checks that they can hold it, and writes nothing.

    Args:
        model: gives the class, the configs, the layers' options and the origin. Its tensors are not read.
        tensors: meta tensors in the whole shapes and the dtypes of the weights, by state-dict key.
        fits: says which tensors may go back to a narrower dtype of their base.
        or_native: what the family's files cannot hold is written in our own layout, where it would be refused.
        missing_base: why the base cannot be read, if that is known already.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tensors: dict[str, Tensor],
        *,
        dtype: torch.dtype | None,
        max_shard_size: int | str = "5GB",
        drop: Collection[str] = (),
        fits: Fits = lambda key, dtype: False,
        or_native: bool = False,
        missing_base: str | None = None,
    ) -> None:
        require_one_of("dtype", dtype, (None, *FLOATS))
        require(not isinstance(drop, str) and set(drop) <= set(DROPPABLE), "drop", f"a list out of {DROPPABLE}", drop)
        self.model = model
        self.base: Base | None = None
        self.missing_base = missing_base  # the files would then lack whatever the base alone holds
        self.obstacle: str | None = None  # why the family's own layout was not used
        if foreign := [key for key in tensors if ".lora_" in key]:
            raise ValueError(
                f"only plain LoRA is merged as it is saved, and not {foreign[0]}. Merge any adapters first"
            )
        try:
            entries = (
                self._plan_native(tensors, dtype) if placed_by_hand(model) else self._plan(tensors, dtype, drop, fits)
            )
        except CannotHoldError as error:
            if not or_native:
                remedy = "model.save_pretrained (--own-layout) keeps it as it is, in moe_layer's own layout"
                raise CannotHoldError(f"{error}. {remedy}") from None
            self.base, self.obstacle, entries = None, str(error), self._plan_native(tensors, dtype)
        self._other_files = self._find_other_files()
        self.trained = [entry for entry in entries if not entry.is_carried]
        self.files = split_into_files(entries, max_shard_size)

    def _find_other_files(self) -> Path | None:
        """A model in our own layout, or with a head for another task, takes no tensor from its base, but its files."""
        if self.base is not None:
            return self.base.folder
        if self.missing_base or (origin := origin_of(self.model)) is None:
            return None
        try:
            return folder_of_base(origin)
        except MissingBaseError as error:
            self.missing_base = str(error)
            return None

    def _plan(
        self, tensors: dict[str, Tensor], dtype: torch.dtype | None, drop: Collection[str], fits: Fits
    ) -> list[Entry]:
        model = self.model
        stock = stock_twin(model, untie(model.config) if breaks_a_tie(model) else model.config)
        if any(routed_experts(model)):
            check_options(model, swap(stock_twin(model, model.config)), drop)
        _check_tensors(stock, tensors, drop)
        try:
            self.base = None if self.missing_base else Base.of(model)
        except MissingBaseError as error:
            self.missing_base = str(error)
        base = self.base
        layout, dtypes = (
            Layout(stock, base),
            StoredDtypes(stock, tensors, None if base is None else base.files, dtype, fits),
        )

        config = layout.whole.config
        config.architectures = [type(layout.whole).__name__]
        for name in (None, *config.sub_configs):
            part, original = (
                getattr(each, name, None) if name else each for each in (config, getattr(base, "config", None))
            )
            if part is not None:
                part.dtype = dtypes.of_config(getattr(original, "dtype", None))
        if base is None:
            self.config = json.loads(config.to_json_string())
            return trained_entries(layout, dtypes)
        self.config = changed_config(read_json(base.folder / CONFIG_NAME), base.config, config)
        return trained_entries(layout, dtypes) + carried_entries(
            layout, base.files, base.files.usual_dtype or dtypes.main
        )

    def _plan_native(self, tensors: dict[str, Tensor], dtype: torch.dtype | None) -> list[Entry]:
        def chunks(key: str, fetch: Fetch) -> Iterator[Tensor]:
            return (fetch(key, box) for box in Box.whole(tensors[key].shape).chunks())

        model, is_untied = self.model, breaks_a_tie(self.model)
        repeats = {plain_key(key) for _, *others in tied_keys(model) for key in others if not is_untied}
        weights = {key for key, like in tensors.items() if like.is_floating_point()}
        weights -= set(map(plain_key, (*unrounded_keys(model), *dict(model.named_buffers()))))
        likes = {key: t.to(dtype if key in weights else None) for key, t in tensors.items() if key not in repeats}
        main = functools.reduce(torch.promote_types, {like.dtype for key, like in likes.items() if key in weights})
        self.config = native_config(model) | {"dtype": str(main).removeprefix("torch.")}
        if is_untied:
            self.config["tie_word_embeddings"] = False
        return [Entry(key, like, functools.partial(chunks, key)) for key, like in likes.items()]

    def values(self, fetch: Fetch, *, writes: bool = True) -> Iterator[Tensor]:
        """Everything that the files hold, in their order. A rank that only sends leaves out what is carried over."""
        for entries in self.files.values():
            for entry in entries:
                if writes or not entry.is_carried:
                    yield from entry.values(fetch)

    def write(self, folder: Path, values: Iterator[Tensor], tokenizer: Any, *, alone: bool = True) -> None:
        """A model already in `folder` stays whole until every new file is written.

        Args:
            tokenizer: None for the one beside the weights that the model came from.
            alone: no other process is writing to `folder`.
        """
        model, base = self.model, self.base
        with replacing_model(folder, alone=alone) as partial:
            if self._other_files is not None:
                weight_files = set() if base is None else set(base.files.tensors.file_of.values())
                copy_other_files(self._other_files, weight_files, partial)
            write_json(partial / CONFIG_NAME, self.config)
            if model.can_generate():
                implied = None if base is None else GenerationConfig.from_model_config(copy.deepcopy(base.config))
                write_generation_config(partial, model.generation_config, implied)
            write_tokenizer(partial, tokenizer, folder_of_tokenizer(model))
            write_files(partial, self.files, values)


def check_options(model: PreTrainedModel, reloaded: PreTrainedModel, drop: Collection[str]) -> None:
    """Raises unless `reloaded`, the swapped twin that a config alone gives, would route as `model` does."""
    for (name, experts), (_, stock) in zip(routed_experts(model), routed_experts(reloaded), strict=True):
        name = name.rpartition(".")[0]
        ours, theirs = _behaviour(experts.config), _behaviour(stock.config)
        for option in ours:
            if ours[option] != theirs[option] and option not in drop:
                remedy = f". To go without it, pass drop=['{option}'] (--drop {option})" if option in DROPPABLE else ""
                raise CannotHoldError(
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
    left_out = ("global_load", *{"selection_bias"}.intersection(drop))  # the last step's loads only serve training
    if extra := [key for key in tensors if key not in wanted and not key.endswith(left_out)]:
        raise CannotHoldError(f"{name} cannot hold {extra[0]} ({len(extra)} such tensors)")
    for key, *_ in distinct_keys(stock):
        if key not in tensors or tensors[key].shape != wanted[key].shape:
            found = f"has shape {list(tensors[key].shape)}" if key in tensors else "is missing"
            raise CannotHoldError(
                f"{name} needs {key} of shape {list(wanted[key].shape)} by its config, but it {found}"
            )
