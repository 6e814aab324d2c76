"""A LoRA job's model: frozen weights from a transformers folder, and adapters, which alone go into checkpoints."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_layer import hf
from moe_layer.core.checks import require
from moe_layer.hf.weights.expert_codes import check_quantize
from moe_layer.hf.weights.skeleton import allocate, language_model_class, skeleton
from moe_layer.hf.weights.stored.files import WeightFiles
from moe_layer.hf.weights.stored.hub import Origin, snapshot_of
from moe_layer.hf.weights.stored.schemes import Scheme, stored_schemes
from moe_layer.lora import add_lora
from moe_layer.lora.files import stored_settings
from moe_layer.lora.targets import find_targets
from moe_layer.nn.packed import draw_packed_experts, pack_experts
from moe_layer.parallel.checkpoint.manifest import read_manifest
from moe_layer.train.models.from_scratch import draw_hash_tables
from moe_layer.train.models.lora_base import OWN_BASE, recorded_base
from moe_layer.train.models.source import FromConfig, Pretrained, Source, download_weights
from moe_layer.train.settings.config import Config, LoraConfig

MOVED_REMEDY = "Put them back, or name their new place with model=FOLDER"


@dataclass(frozen=True)
class Adapted:
    """A `Source`. The frozen weights need no master copy, so they are held in the job's precision."""

    config: Any
    moe: dict[str, Any]
    base: str | int  # a transformers model, or the seed of random weights
    settings: dict[str, Any]  # the keywords of `add_lora`, but for the dropout
    job: Config
    quantize: str | None = None
    checkpoint: Path | None = None

    def build(self, **sharding: Any) -> Any:
        train = self.job.train
        dtype = torch.bfloat16 if train.precision == "bf16" else torch.float32
        lora: dict[str, Any] = self.settings | {"dropout": self.job.lora.dropout}
        torch.manual_seed(train.seed)
        model_class = language_model_class(self.config)
        if isinstance(self.base, str):
            download_weights(self.base)
            options = {"config": self.config, "dtype": dtype, "lora": lora, "quantize": self.quantize}
            return hf.from_pretrained(self.base, model_class=model_class, **options, **self.moe, **sharding)

        model = hf.swap(skeleton(model_class, self.config, dtype=dtype), **self.moe)
        if self.quantize is not None:
            pack_experts(model, self.quantize)
        add_lora(model, **lora)
        draw_hash_tables(model, self.base)
        torch.manual_seed(self.base)
        allocate(model, sharding.pop("ep_size", None), sharding, torch.device("cpu"), init_weights=True)
        draw_packed_experts(model, self.base)
        return model


@dataclass(frozen=True)
class LoraPlan:
    plain: Source  # the model without adapters
    job: Config
    base: str | int  # an `Origin` as text, or the seed of random weights with quantised experts
    owns_base: bool  # it is the run folder's
    quantize: str | None
    earlier: dict[str, Any] | None = None  # the `lora` of `plain.checkpoint`, whose adapters the job goes on with


def plan_lora(plain: Source, job: Config, run_dir: Path, *, resuming: bool) -> LoraPlan | None:
    """None for a job that trains all weights. Reads no weights."""
    manifest = {} if plain.checkpoint is None else read_manifest(plain.checkpoint)
    if "lora" in manifest:
        return _plan_to_go_on(plain, job, manifest, resuming)
    quantize, scheme = job.model.quantize, experts_scheme(plain.name) if isinstance(plain, Pretrained) else None
    if job.lora.rank is None and job.lora.adapter is None:
        if job.lora != LoraConfig():
            raise ValueError(
                "lora.alpha, lora.dropout, lora.modules and lora.experts need lora.rank, or a preset: lora=experts"
            )
        if quantize is not None:
            raise ValueError(
                f"model.quantize={quantize} packs the experts, and quantised weights cannot train themselves: add "
                "adapters, with lora=experts"
            )
        return None
    if not (job.lora.experts or job.lora.modules or job.lora.adapter):
        raise ValueError("lora.experts=false leaves nothing to train: set lora.modules too, or use lora=attention")
    if (adapter := job.lora.adapter) is not None:
        expected = "a folder with a PEFT adapter (for the adapters of a run, use model=RUN)"
        require(Path(adapter, "adapter_config.json").expanduser().is_file(), "lora.adapter", expected, adapter)
    if quantize is not None and isinstance(plain, FromConfig) and plain.checkpoint is None:
        return LoraPlan(plain, job, job.train.seed, owns_base=False, quantize=quantize)
    check_quantize(quantize, scheme, "model.quantize")
    if isinstance(plain, Pretrained):
        return LoraPlan(plain, job, plain.name, owns_base=False, quantize=quantize)
    return LoraPlan(plain, job, str(run_dir.resolve() / OWN_BASE), owns_base=True, quantize=quantize)


def experts_format(job: Config, plain: Source) -> str | None:
    """The format in which a job's experts will be quantised, if they will. Reads no weights."""
    earlier = {} if plain.checkpoint is None else read_manifest(plain.checkpoint).get("lora", {})
    base = plain.name if isinstance(plain, Pretrained) else earlier.get("base")
    scheme = None if base is None else experts_scheme(base)
    return earlier.get("quantize", job.model.quantize) if scheme is None else scheme.format


def experts_scheme(name: str) -> Scheme | None:
    """How the experts of a published model are quantised, if they are. None also if it is not there."""
    with suppress(FileNotFoundError):
        return next(iter(stored_schemes(snapshot_of(Origin.at(name)).folder, name)), None)
    return None


def base_may_move(manifest: dict[str, Any]) -> bool:
    """Whether `model.name` may differ from the checkpoint's, because a digest vouches for the weights."""
    return manifest.get("lora", {}).get("base") is not None


def _plan_to_go_on(plain: Source, job: Config, manifest: dict[str, Any], resuming: bool) -> LoraPlan:
    checkpoint, earlier, name = plain.checkpoint, manifest["lora"], job.model.name
    assert checkpoint is not None
    quantize = earlier.get("quantize")
    expected = f"{quantize}, as the adapters of {checkpoint} were trained"
    require(job.model.quantize in (None, quantize), "model.quantize", expected, job.model.quantize)
    if not resuming:
        _require_same_adapters(job.lora, earlier["settings"], checkpoint)
    if "random_seed" in earlier:
        return LoraPlan(plain, job, earlier["random_seed"], False, quantize, earlier)
    base = recorded_base(checkpoint, manifest)
    remedy = MOVED_REMEDY if resuming and base_may_move(manifest) else "Put them back"
    if resuming and base_may_move(manifest) and name is not None:
        renamed = name != manifest["config"]["model"]["name"]
        if renamed or (Path(name, "config.json").expanduser().is_file() and not Path(base).is_dir()):
            base = str(snapshot_of(Origin.at(name)).origin)
    try:
        if not (snapshot := snapshot_of(Origin.at(base))).on_hub:
            WeightFiles(snapshot)
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(f"{checkpoint} holds adapters without their frozen weights: {error}. {remedy}") from error
    return LoraPlan(plain, job, str(snapshot.origin), resuming and not base_may_move(manifest), quantize, earlier)


def _require_same_adapters(lora: LoraConfig, held: dict[str, Any], checkpoint: Path) -> None:
    held = {"experts": True} | held
    for key in ("rank", "alpha", "modules", "adapter", "experts"):
        if (given := getattr(lora, key)) not in (getattr(LoraConfig(), key), held.get(key)):
            raise ValueError(
                f"{checkpoint} has adapters with lora.{key}={held.get(key)}, not {given}. To change that, start from "
                "what `moe-layer export` makes of it"
            )


def new_settings(lora: LoraConfig, source: Adapted) -> dict[str, Any]:
    """The keywords of `add_lora` for a new run. What is not set is as the starting adapter has it."""
    if lora.adapter is None:
        return {"rank": lora.rank, "alpha": lora.alpha or lora.rank, "modules": lora.modules, "experts": lora.experts}
    stored = stored_settings(_empty_model(source), lora.adapter)
    rank = lora.rank or stored["rank"]
    require(rank >= stored["rank"], "lora.rank", f"at least that of lora.adapter ({stored['rank']})", rank)
    alpha = lora.alpha or stored["alpha"] * rank / stored["rank"]
    return {"rank": rank, "alpha": alpha, "modules": [*lora.modules, *stored["modules"]], "experts": lora.experts}


def layers_to_adapt(source: Adapted, modules: list[str]) -> list[str]:
    """The full names of the layers that `modules` stand for. A tower is left out, since a job trains on text."""
    model = _empty_model(source)
    targets, decoder, head = find_targets(model, modules), model.get_decoder(), model.get_output_embeddings()
    reached = {*decoder.modules(), model.get_input_embeddings(), head}
    return [name for name in (*targets.layers, *targets.routers) if model.get_submodule(name) in reached]


def _empty_model(source: Adapted) -> Any:
    return hf.swap(skeleton(language_model_class(source.config), source.config), **source.moe)
