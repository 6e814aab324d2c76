"""PEFT's adapter folders. The only file that knows their keys and layouts.

PEFT keeps a stack of experts in two matrices: A is [E·rank, in] by expert, and B is [out, rank·E] by rank. It wraps
the experts once per adapted tensor, so the first of two is found under `base_layer`.
"""

import json
import math
import re
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_layer.core.files import PARTIAL
from moe_layer.lora import by_expert
from moe_layer.lora.base import AdapterBase, base_of
from moe_layer.lora.peft_layers import plain_key
from moe_layer.lora.updates import Factors
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.nn.router import Router

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# With any of these an adapter is more than its factors.
_VARIANTS = ("use_dora", "fan_in_fan_out", "use_qalora", "alora_invocation_tokens", "layer_replication", "use_bdlora")
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")  # the others change the frozen weights


class StoredAdapter(NamedTuple):
    factors: dict[str, Factors]  # by their weight's key
    tensors: dict[str, Tensor]  # frozen weights that replace the base's, by state-dict key


def write(folder: Path, base: AdapterBase, adapter: StoredAdapter) -> None:
    """Writes the layout that stock PEFT gives stacked experts under `target_parameters`."""
    model = base.model
    tensors: dict[str, Tensor] = {}
    settings: dict[str, tuple[int, float]] = {}  # rank and alpha, by PEFT's name for the target
    prefixes, parameters = getattr(model, "published_prefixes", {}), []
    for key, (a, b, scale) in adapter.factors.items():
        owner, _, weight = key.rpartition(".")
        module = model.get_submodule(owner)
        is_parameter = isinstance(module, Experts | Router)
        # PEFT matches the end of a name, so without its prefix a target is found in either class.
        target = with_prefixes(key if is_parameter else owner, dict.fromkeys(prefixes, ""))
        settings[target] = (b.shape[-1], _tidy(scale * b.shape[-1]))
        parameters += [target] * is_parameter
        if isinstance(module, Experts):
            a, b = _oriented(module, a, b)
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
            owner += ".base_layer" if weight == module.matrix_names[0] else ""
        for stem in {owner, with_prefixes(owner, prefixes)}:  # PEFT does not rename keys from one class to the other
            tensors |= dict(zip(_keys(stem, is_embedding(module)), (a, b), strict=True))
    for key, tensor in adapter.tensors.items():
        owner, _, weight = key.rpartition(".")
        is_wrapped = key in adapter.factors and isinstance(model.get_submodule(owner), Router)
        key = f"{owner}.base_layer.{weight}" if is_wrapped else key
        tensors |= {_PREFIX + name: tensor for name in (key, with_prefixes(key, prefixes))}

    ((rank, alpha), _), *_ = Counter(settings.values()).most_common()
    targets = {
        "target_modules": [name for name in settings if name not in parameters],
        "target_parameters": parameters,
        "rank_pattern": {re.escape(name): own for name, (own, _) in settings.items() if own != rank},
        "alpha_pattern": {re.escape(name): own for name, (_, own) in settings.items() if own != alpha},
    }
    _write_files(folder, base, {"r": rank, "lora_alpha": alpha, **targets}, tensors)


def write_by_expert(folder: Path, base: AdapterBase, adapter: StoredAdapter) -> None:
    """Writes the layout that vLLM and SGLang read, in which every adapted layer has its published name."""
    if adapter.tensors:
        raise ValueError(
            f"{min(adapter.tensors)} differs from the base's, and an inference engine takes only factors from an "
            "adapter: save merged weights"
        )
    names, layers, embeddings = base.published_names(), dict[str, Factors](), set[str]()
    for key, factors in adapter.factors.items():
        if key not in names:
            raise ValueError(
                f"{key} is not published as a layer of its own, which an engine could adapt: save merged weights"
            )
        module = base.model.get_submodule(key.rpartition(".")[0])
        layers.update(
            by_expert.split(factors, names[key], module.config)
            if isinstance(module, Experts)
            else [(names[key][0], factors)]
        )
        embeddings.update(names[key] if is_embedding(module) else ())
    layers = by_expert.with_one_setting(layers)
    tensors = {
        key: factor
        for name, (a, b, _) in layers.items()
        for key, factor in zip(_keys(name, name in embeddings), (a, b), strict=True)
    }
    first, targets = next(iter(layers.values())), sorted({name.rpartition(".")[2] for name in layers})
    _write_files(
        folder,
        base,
        {"r": first.rank, "lora_alpha": _tidy(first.scale * first.rank), "target_modules": targets},
        tensors,
    )


def _write_files(folder: Path, base: AdapterBase, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """An adapter already in `folder` stays until the new one is written."""
    from safetensors.torch import save_file

    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if type(base.model).__name__.endswith("ForCausalLM") else None,
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "lora_dropout": 0.0,  # PEFT refuses any on stacked experts
        "inference_mode": True,
        **settings,
    }
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as partial:
        save_file(
            copies, Path(partial, WEIGHTS), {"format": "pt"} | ({"quantize": base.quantize} if base.quantize else {})
        )
        Path(partial, CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        shutil.copymode(Path(partial, CONFIG), Path(partial, WEIGHTS))  # safetensors would let only its owner read it
        for name in (WEIGHTS, CONFIG):
            Path(partial, name).replace(folder / name)


def read(folder: Path, model: nn.Module) -> StoredAdapter:
    """Reads either layout. Raises unless `model` has a place for all that the adapter holds."""
    config, tensors = _open(folder)
    own = {_PREFIX + theirs: _PREFIX + ours for ours, theirs in getattr(model, "published_prefixes", {}).items()}
    tensors, found = {with_prefixes(key, own): tensor for key, tensor in tensors.items()}, {}

    def take(stem: str, target: str | None = None, embedding: bool = False) -> Factors:
        a, b = (tensors.pop(with_prefixes(key, own), None) for key in _keys(stem, embedding))
        if a is None or b is None or a.ndim != 2 or b.ndim != 2 or not len(a) == b.shape[1] > 0:
            raise ValueError(f"the adapter {folder} is damaged: it lacks two matching factors for {target or stem}")
        rank, alpha = (
            _setting(config, "r", "rank", target or stem),
            _setting(config, "lora_alpha", "alpha", target or stem),
        )
        return Factors(a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))

    for owner, experts in routed_experts(model):
        E = experts.config.num_experts
        stems = [stem for stem in (f"{owner}.base_layer", owner) if _keys(stem)[0] in tensors]
        keys = [f"{owner}.{weight}" for weight in experts.matrix_names]
        keys = keys if len(stems) == 2 else [key for key in keys if _is_target(config, key)]
        for stem, key in zip(stems, keys, strict=False) if len(stems) == len(keys) else ():
            a, b, scale = take(stem, key)
            if len(a) != E * (rank := _setting(config, "r", "rank", key)):
                raise ValueError(f"the adapter {folder} has {len(a)} rows for {key}, not {E} experts of rank {rank}")
            a, b = _oriented(experts, a.unflatten(0, (E, rank)), b.unflatten(1, (rank, E)).permute(2, 0, 1))
            found[key] = Factors(a, b, scale)
    for name, module in model.named_modules():
        name = name.removesuffix(".base_layer")
        key, embedding = f"{name}.weight", is_embedding(module)
        if isinstance(module, nn.Linear | nn.Embedding | Router) and _keys(name, embedding)[0] in tensors:
            found[key] = take(name, key if _is_target(config, key) else name, embedding)

    has_more = any(".lora_" in key for key in tensors)
    for key, names in base_of(model).published_names().items() if has_more else ():
        module = model.get_submodule(key.rpartition(".")[0])
        if with_prefixes(_keys(names[0].format(0), is_embedding(module))[0], own) in tensors:
            if isinstance(module, Experts):
                found[key] = by_expert.join(take, names, module.config)
            else:
                found[key] = take(names[0], embedding=is_embedding(module))

    whole = {plain_key(key.removeprefix(_PREFIX)): tensor for key, tensor in tensors.items()}
    if (foreign := whole.keys() - set(map(plain_key, model.state_dict()))) or not found:
        raise ValueError(
            f"the adapter {folder} holds {min(foreign or whole, default='no tensor')}, and only LoRA on this model's "
            "experts, routers, linear layers and embeddings can be loaded"
        )
    return StoredAdapter(found, whole)


def trained_on(folder: Path) -> str | None:
    """The `quantize` with which an adapter's base was loaded. PEFT's config has no place for it."""
    from safetensors import SafetensorError, safe_open

    with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS, "pt") as file:  # `read` reports damage
        return (file.metadata() or {}).get("quantize")
    return None


def with_prefixes(key: str, prefixes: dict[str, str]) -> str:
    """Replaces the start of `key`, if it is among the `prefixes`, which map old ones to new ones."""
    return next((new + key.removeprefix(old) for old, new in prefixes.items() if key.startswith(old)), key)


def is_embedding(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Embedding)


def _keys(stem: str, embedding: bool = False) -> list[str]:
    """The keys of a layer's A and B."""
    return [_PREFIX + (f"{stem}.lora_embedding_{name}" if embedding else f"{stem}.lora_{name}.weight") for name in "AB"]


def _open(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).is_file()]:
        raise ValueError(f"{folder} is not a folder with a PEFT adapter: found no {missing[0]}")
    try:
        config, tensors = dict(json.loads((folder / CONFIG).read_text(encoding="utf-8"))), load_file(folder / WEIGHTS)
    except (ValueError, TypeError, SafetensorError) as error:
        raise ValueError(f"the adapter {folder} is damaged: {error}") from error
    beyond = [key for key in _VARIANTS if config.get(key)]
    beyond += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    beyond += ["peft_type"] * (config.get("peft_type") != "LORA")
    if beyond:
        raise ValueError(f"the adapter {folder} has {beyond[0]}={config.get(beyond[0])!r}, and only plain LoRA loads")
    return config, tensors


def _setting(config: dict[str, Any], key: str, kind: str, target: str) -> Any:
    patterns = config.get(f"{kind}_pattern") or {}
    value = next((v for p, v in patterns.items() if re.match(rf"(.*\.)?({p})$", target)), config.get(key))
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"the adapter's {key} must be positive, got {value!r}")
    return value


def _is_target(config: dict[str, Any], key: str) -> bool:
    return any(f".{key}".endswith(f".{target}") for target in config.get("target_parameters") or ())


def _oriented(experts: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Turns our factors into PEFT's, or back. It takes [E, in, out] for [E, out, in] unless the module says so."""
    assert isinstance(experts, Experts)
    return (a, b) if experts.config.transposed == getattr(experts, "is_transposed", False) else (b.mT, a.mT)


def _tidy(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha
