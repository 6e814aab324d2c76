"""Compares an adapted transformers model with the published files that its adapter will be loaded on."""

import functools
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_layer.core.boxes import Box
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.export.layout import Layout
from moe_layer.hf.weights.filling import pieces_by_key
from moe_layer.hf.weights.native import native_description, placed_by_hand
from moe_layer.hf.weights.origin import Base, MissingBaseError, origin_of
from moe_layer.hf.weights.skeleton import Share, shares, stock_twin
from moe_layer.hf.weights.stored.configs import CannotHoldError, settings_of
from moe_layer.hf.weights.stored.files import WeightFiles
from moe_layer.hf.weights.stored.pieces import Piece, distinct_keys
from moe_layer.hf.weights.writer import check_options
from moe_layer.lora.base import AdapterBase
from moe_layer.lora.peft_layers import plain_key
from moe_layer.nn.experts import routed_experts
from moe_layer.nn.packed import packed_experts
from moe_layer.parallel.placement import is_split
from moe_layer.parallel.ranks import from_every_rank

# The settings of a config that change a model's outputs and none of its tensors.
_SHAPES_OUTPUTS = re.compile(r"rope|window|layer_types|num_hidden_layers|softcap|_eps$|_multiplier$|_act$|per_tok")


class PublishedBase(AdapterBase):
    model: Any

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        if (origin := origin_of(model)) is not None:
            self.name, self.revision = origin.name, origin.revision

    @functools.cached_property
    def _base(self) -> Base | None:
        try:
            return Base.of(self.model)
        except MissingBaseError as error:
            self.missing = str(error)
            return None

    def check_settings(self, drop: Collection[str]) -> None:
        model, base = self.model, self._base
        if "config" in drop or (base is not None and native_description(base.folder) is not None):
            return
        try:
            if placed_by_hand(model):
                if base is not None:
                    raise CannotHoldError(f"{min(placed_by_hand(model))} is no MoE layer")
                return
            config = model.config if base is None else base.config.get_text_config() if base.is_larger else base.config
            check_options(model, swap(stock_twin(model, config)), drop)
            ours, theirs = (settings_of(each.get_text_config()) for each in (model.config, config))
            for key, value in ours.items():
                if _SHAPES_OUTPUTS.search(key) and value != theirs.get(key):
                    raise CannotHoldError(f"{key} is {theirs.get(key)} and not {value}")
        except CannotHoldError as error:
            raise ValueError(
                f"an adapter runs with the config of {self.name or 'its base'}, where {error}. Save merged weights; or "
                "pass drop=['config'] (--drop config), and make the same changes wherever the adapter is loaded"
            ) from error

    def changed_tensors(self) -> list[str]:
        model, base = self.model, self._base
        changed = []
        if base is not None and not placed_by_hand(model):
            by_key, held = pieces_by_key(stock_twin(model, model.config), base.files, strict=False), shares(model)
            stacks = tuple(f"{name}." for name, _ in routed_experts(model))
            packed = tuple(f"{name}." for name in packed_experts(model))
            for keys in distinct_keys(model):
                key, pieces = keys[0], next((by_key[k] for k in map(plain_key, keys) if k in by_key), [])
                if re.search(r"\.lora[._]|\.global_load$", key) or key.startswith(packed):
                    continue
                if _differs(held[key], pieces, base.files, samples=key.startswith(stacks)):
                    changed.append(key)
        return sorted(set().union(*from_every_rank(changed))) if is_split(model) else changed

    def published_names(self) -> dict[str, tuple[str, ...]]:
        if placed_by_hand(self.model):
            return {}
        layout = Layout(stock_twin(self.model, self.model.config), self._base)
        gated = {
            name: experts.config.up_width > experts.config.intermediate_size
            for name, experts in routed_experts(self.model)
        }
        names = {}
        for key, pieces in layout.usual.items():
            own, first = layout.own_key[key], pieces[0]
            owner, _, weight = own.rpartition(".")
            if first.one_expert:
                of_first = [piece.stored_key for piece in pieces if piece.box.ranges[0].start == 0]
                names[own] = tuple(
                    name.removesuffix(".weight").replace("experts.0.", "experts.{}.") for name in of_first
                )
            elif owner in gated and weight.endswith("_proj"):  # a family that is published stacked
                parts = ("down",) if weight == "down_proj" else ("gate", "up") if gated[owner] else ("up",)
                names[own] = tuple(f"{first.stored_key.rpartition('.')[0]}.{{}}.{part}_proj" for part in parts)
            elif weight == "weight" and first.conversion is None and not first.transposed:
                names[own] = (first.stored_key.removesuffix(".weight"),)
        renamed = str if self._base is None else self._base.renamed
        for key in [plain_key(key) for _, *tied in distinct_keys(self.model) for key in tied]:  # stored under no name
            names[key] = (renamed(key).removesuffix(".weight"),)
        return names


def _differs(share: Share, pieces: list[Piece], files: WeightFiles, *, samples: bool) -> bool:
    """Whether this rank's part of a tensor differs from the stored one.

    With `samples`, only a row of each expert is read: whatever trains or merges an expert changes every row.
    """
    if not pieces:
        return bool(share.local.any())  # a selection bias that an override has added starts at zero
    for piece in pieces:
        try:
            files.check(piece)
        except ValueError:  # the shape has changed
            return True
        own = piece.box & share.box
        if piece.stored_key in files.quantised or own.volume == 0:  # libraries round differently as they widen
            continue
        if samples and len(own.ranges) == 3:
            own = Box((own.ranges[0], own.ranges[1][:1], own.ranges[2]))
        if not all(
            _is_rounding_of(share.local[box.within(share.box)], files.values(piece, box)) for box in own.chunks()
        ):
            return True
    return False


def _is_rounding_of(held: Tensor, stored: Tensor) -> bool:
    """A model may have been loaded in 16 bits, and widened afterwards."""
    stored = stored.to(held.device)
    return any(torch.equal(held, stored.to(dtype).to(held.dtype)) for dtype in (held.dtype, torch.bfloat16))
