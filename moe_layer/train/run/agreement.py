"""What a job must have in common with the checkpoint that it goes on from."""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from moe_layer.train.checkpoint.manifest import Manifest
from moe_layer.train.migrations import why_tokens_may_differ
from moe_layer.train.run.name import HOW_TO_RUN, unused_beside
from moe_layer.train.run.request import Start
from moe_layer.train.settings.config import DEFAULTS, Config, by_key, flatten
from moe_layer.train.settings.values import as_arguments

_DATA = "data"  # a digest of the tokens, so that files may move but not change
_OF_THE_WEIGHTS = ("model.", "moe.", "lora.")
_OF_THE_FIRST_WEIGHTS = ("model.pretrained", "model.upcycle", "model.upcycle_noise", "lora.adapter")
_FIXED = (
    *_OF_THE_WEIGHTS,
    *("optimizer.", "engine.name", "train.seq_len", "train.global_batch_size", "train.seed", "train.freeze"),
)
# No checkpoint survives a change of the following, since they describe its weights or its optimizer's state.
_SHAPE_THE_WEIGHTS = (
    *("model.", "lora.rank", "lora.alpha", "lora.modules", "lora.experts", "lora.adapter"),
    *("moe.hidden_size", "moe.intermediate_size", "moe.num_experts", "moe.shared_", "moe.expert_bias"),
    *("moe.router_bias", "moe.transposed", "moe.interleaved"),
)
_SHAPE_THE_STATE = ("engine.", "layout.", "optimizer.name", "optimizer.precision", "train.freeze")


def fixed_settings(config: Config, ranks: int, fingerprint: str | None) -> dict[str, Any]:
    """Those that may not change unasked within a run. One that is None is left out."""
    settings = flatten(asdict(config))
    fixed = {key: value for key, value in settings.items() if key.startswith(_FIXED) and key not in HOW_TO_RUN}
    if config.engine.name == "deepspeed":
        layout = ("parallel.ep", "engine.zero_stage", "train.precision", "engine.groups_version")
        groups = [(name, (group or {}).get("match")) for name, group in config.optimizer.groups.items()]
        fixed["layout.optimizer.groups"] = groups  # ZeRO stores each group as one tensor.
        fixed |= {f"layout.{key}": settings[key] for key in layout} | {"layout.ranks": ranks}
    return {key: value for key, value in (fixed | {_DATA: fingerprint}).items() if value is not None}


def require_agreement(start: Start, config: Config, ranks: int, fingerprint: str | None) -> None:
    """Raises if the job contradicts its checkpoint.

    Without the data's `fingerprint`, it raises only for a change that cannot be allowed. The others wait for the call
    that has it, so that one message names them all, and its remedy is enough.
    """
    if (saved := start.saved) is None:
        return
    before = fixed_settings(saved.config, saved.ranks, saved.fingerprint)
    now = fixed_settings(config, ranks, fingerprint or saved.fingerprint)
    differing = [key for key in sorted(before.keys() | now.keys()) if before.get(key) != now.get(key)]
    if saved.base_may_move:
        differing = [key for key in differing if key != "model.name"]
    if config.train.steps == 0:  # An evaluation reads only the weights.
        differing = [key for key in differing if key.startswith(_OF_THE_WEIGHTS)]
    if "engine.name" in differing:
        differing = [key for key in differing if not key.startswith("layout.")]
    structural = [key for key in differing if key.startswith((*_SHAPE_THE_WEIGHTS, *_SHAPE_THE_STATE))]
    allowed = set(config.checkpoint.allow_changes)
    if start.branches:
        allowed.update(_meant_by_a_branch(differing, saved, config))
    refused = [key for key in differing if key in structural or key not in allowed]
    if not refused or (fingerprint is None and not structural):
        return

    changes = [f"{key.removeprefix('layout.')} was {before.get(key)} and is {now.get(key)}" for key in refused]
    if _DATA in refused:
        del changes[refused.index(_DATA)]
        if "train.seq_len" not in refused:  # which is reason enough for other sequences
            changes.append(f"the tokens of data.* have changed{why_tokens_may_differ(saved.format)}")
    remedy = _remedy(start, saved, config, refused, structural)
    raise ValueError(f"the settings contradict the checkpoint {saved.checkpoint}: {'; '.join(changes)}. {remedy}")


def _meant_by_a_branch(differing: list[str], trunk: Manifest, config: Config) -> list[str]:
    """A branch differs from its trunk only by what was typed. Files that changed behind its back were not."""
    then, now = (flatten(asdict(each.data), "data.") for each in (trunk.config, config))
    keys = (then.keys() | now.keys()) - HOW_TO_RUN
    names_other_data = "train.seq_len" in differing or any(then.get(key) != now.get(key) for key in keys)
    return [key for key in differing if key != _DATA or names_other_data]


def _remedy(start: Start, saved: Manifest, config: Config, refused: list[str], structural: Collection[str]) -> str:
    """Each sentence ends in arguments that work when they are added to the same command."""
    elsewhere = {} if start.branches else {"run.dir": unused_beside(start.folder)}
    new_run = ({} if config.run.branch_from is None else {"run.branch_from": None}) | elsewhere
    if any(key.startswith(_SHAPE_THE_WEIGHTS) for key in structural):
        return f"Its weights fit no other model. To start a new run from step 0, add {as_arguments(new_run)}"
    if structural:
        undone = {key: DEFAULTS[key] for key in _OF_THE_FIRST_WEIGHTS if by_key(config)[key] != DEFAULTS[key]}
        weights = {"model": saved.checkpoint} | undone
        return (
            "Its optimizer's state fits only the optimizer, the engine and, under DeepSpeed, the layout that saved it. "
            f"To start a new run from its weights alone, add {as_arguments(weights | new_run)}"
        )
    allowed = {"checkpoint.allow_changes": [*config.checkpoint.allow_changes, *refused]}
    if start.branches:
        return f"If that is meant, go on with {as_arguments(allowed)}"
    branch = {"run.branch_from": saved.checkpoint} | elsewhere | (allowed if _DATA in refused else {})
    return f"To keep this run and branch from it, add {as_arguments(branch)} and otherwise go on with " + as_arguments(
        {"run.dir": start.folder} | allowed
    )
