"""Sorts a model's parameters into an optimizer's groups."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from moe_layer.core.checks import require
from moe_layer.optim.patterns import matching
from moe_layer.optim.roles import DECAYING, roles_of

Overrides = Mapping[str, Mapping[str, Any]]  # by a name, which is also the pattern unless "match" gives others

_OVERRIDABLE = ("lr", "weight_decay", "rule")


def parameter_groups(
    model: nn.Module,
    weight_decay: float,
    overrides: Overrides | None = None,
    *,
    rule_of_matrices: str = "adamw",
    setting: str = "groups",
) -> list[dict]:
    """The parameters that train, by their settings. The groups are the same in every layout.

    Matrices decay. Norms, biases, embeddings, routers and the rates of recurrent layers do not, unless an override
    says so. A parameter that several overrides match belongs to the first.
    """
    overrides = {} if overrides is None else overrides
    override_of, roles = _assign(model, overrides, setting), roles_of(model)
    groups: dict[tuple, dict] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        role, override = roles[parameter].name, override_of.get(parameter)
        own = {} if override is None else {key: value for key, value in overrides[override].items() if key != "match"}
        rule = own.get("rule", rule_of_matrices if role == "matrices" else "adamw")
        if rule == "muon" and parameter.ndim < 2:
            raise ValueError(f"{setting}.{override} gives Muon {name}, which is not a matrix")
        decays = "weight_decay" in own or role in DECAYING
        new = {"name": f"group_{len(groups)}", "params": [], "rule": rule, "weight_decay": weight_decay * decays}
        groups.setdefault((override, rule, decays), new | own)["params"].append(parameter)
    return list(groups.values())


def _assign(model: nn.Module, overrides: Overrides, setting: str) -> dict[Tensor, str]:
    require(isinstance(overrides, Mapping), setting, "a mapping from a pattern to its settings", overrides)
    override_of: dict[Tensor, str] = {}
    for name, options in overrides.items():
        where, expected = f"{setting}.{name}", f"a mapping with some of {', '.join(_OVERRIDABLE)}, and perhaps match"
        keys = set(options) - {"match"} if isinstance(options, Mapping) else set()
        require(bool(keys) and keys <= set(_OVERRIDABLE), where, expected, options)
        for key in keys - {"rule"}:
            is_valid = type(options[key]) in (int, float) and 0 <= options[key] < float("inf")
            require(is_valid, f"{where}.{key}", "a number of at least 0", options[key])
        fresh = matching(model, options.get("match", name), where) - override_of.keys()
        if not fresh:
            raise ValueError(f"{where} would be empty, since earlier groups hold all that it matches: put it first")
        override_of |= dict.fromkeys(fresh, name)
    return override_of
