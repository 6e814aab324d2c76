"""A LoRA job's model: frozen weights from a transformers folder, and adapters, which alone go into checkpoints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_layer import hf
from moe_layer.core.checks import require
from moe_layer.hf.weights.files import WeightFiles
from moe_layer.hf.weights.packing import check_quantize
from moe_layer.hf.weights.schemes import stored_scheme
from moe_layer.hf.weights.skeleton import allocate, language_model_class, skeleton
from moe_layer.lora import add_lora
from moe_layer.lora.files import stored_settings
from moe_layer.nn.packed import draw_packed_experts, pack_experts
from moe_layer.train.checkpoint.files import read_manifest
from moe_layer.train.models.lora_base import OWN_BASE, absolute, recorded_base
from moe_layer.train.models.source import FromConfig, Pretrained, Source
from moe_layer.train.settings.config import Config, LoraConfig

MOVED_REMEDY = "Put them back, or name their new place with model=FOLDER"


@dataclass(frozen=True)
class Adapted:
    """A `Source`. The frozen weights need no master copy, so they are held in the job's precision."""

    config: Any
    moe: dict[str, Any]
    base: str | int  # a transformers model, or the seed of random weights
    settings: dict[str, Any]  # the rank, alpha and modules of `add_lora`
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
            options = {"config": self.config, "dtype": dtype, "lora": lora, "quantize": self.quantize}
            return hf.from_pretrained(self.base, model_class=model_class, **options, **self.moe, **sharding)

        model = hf.swap(skeleton(model_class, self.config, dtype=dtype), **self.moe)
        if self.quantize is not None:
            pack_experts(model, self.quantize)
        add_lora(model, **lora)
        torch.manual_seed(self.base)
        allocate(model, sharding.pop("ep_size", None), sharding, torch.device("cpu"), init_weights=True)
        draw_packed_experts(model, self.base)
        return model


@dataclass(frozen=True)
class LoraPlan:
    plain: Source  # the model without adapters
    job: Config
    base: str | int  # a hub name, an absolute path, or the seed of random weights with packed experts
    owns_base: bool  # it is the run folder's
    quantize: str | None
    earlier: dict[str, Any] | None = None  # the `lora` of `plain.checkpoint`, whose adapters the job goes on with

    def start(self, world: Any, tokenizer: Any, *, resuming: bool) -> tuple[Any, dict[str, Any]]:
        from moe_layer.train.adapters import start_with_adapters

        return start_with_adapters(self, world, tokenizer, resuming=resuming)


def plan_lora(plain: Source, job: Config, run_dir: Path, *, resuming: bool) -> LoraPlan | None:
    """None for a job that trains all weights. Reads no weights."""
    manifest = {} if plain.checkpoint is None else read_manifest(plain.checkpoint)
    if "lora" in manifest:
        return _plan_to_go_on(plain, job, manifest, resuming)
    quantize, scheme = job.model.quantize, stored_scheme(plain.name) if isinstance(plain, Pretrained) else None
    if job.lora.rank is None and job.lora.adapter is None:
        if job.lora != LoraConfig():
            raise ValueError("lora.alpha, lora.dropout and lora.modules need lora.rank, or a preset: lora=experts")
        if quantize is not None or scheme is not None:
            cause = f"model.quantize={quantize} packs the experts" if quantize else f"{job.model.name} is quantised"
            raise ValueError(f"{cause}, and quantised weights cannot train themselves: add adapters, with lora=experts")
        return None
    if (adapter := job.lora.adapter) is not None:
        expected = "a folder with a PEFT adapter (for the adapters of a run, use model=RUN)"
        require(Path(adapter, "adapter_config.json").expanduser().is_file(), "lora.adapter", expected, adapter)
    if quantize is not None and isinstance(plain, FromConfig) and plain.checkpoint is None:
        return LoraPlan(plain, job, job.train.seed, owns_base=False, quantize=quantize)
    check_quantize(quantize, scheme, "model.quantize")
    if isinstance(plain, Pretrained):
        return LoraPlan(plain, job, absolute(plain.name), owns_base=False, quantize=quantize)
    return LoraPlan(plain, job, str(run_dir.resolve() / OWN_BASE), owns_base=True, quantize=quantize)


def experts_format(job: Config, plain: Source) -> str | None:
    """In which a job's experts will be packed, if they will. Reads no weights."""
    earlier = {} if plain.checkpoint is None else read_manifest(plain.checkpoint).get("lora", {})
    base = plain.name if isinstance(plain, Pretrained) else earlier.get("base")
    scheme = None if base is None else stored_scheme(base)
    return earlier.get("quantize", job.model.quantize) if scheme is None else scheme.format


def base_may_move(manifest: dict[str, Any]) -> bool:
    """Then `model.name` may differ from the checkpoint's, since the digest vouches for the weights."""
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
            base = absolute(name)
    try:
        WeightFiles(base, None)
    except ValueError as error:
        raise ValueError(f"{checkpoint} holds adapters without their frozen weights: {error}. {remedy}") from error
    return LoraPlan(plain, job, base, resuming and not base_may_move(manifest), quantize, earlier)


def _require_same_adapters(lora: LoraConfig, held: dict[str, Any], checkpoint: Path) -> None:
    for key in ("rank", "alpha", "modules", "adapter"):
        if (given := getattr(lora, key)) and given != held.get(key):
            raise ValueError(
                f"{checkpoint} has adapters with lora.{key}={held.get(key)}, not {given}. To change that, start from "
                "what `moe-layer export` makes of it"
            )


def new_settings(lora: LoraConfig, source: Adapted) -> dict[str, Any]:
    """What is not set is as the starting adapter has it."""
    if lora.adapter is None:
        return {"rank": lora.rank, "alpha": lora.alpha or lora.rank, "modules": lora.modules}
    model = hf.swap(skeleton(language_model_class(source.config), source.config), **source.moe)
    stored = stored_settings(model, lora.adapter)
    rank = lora.rank or stored["rank"]
    require(rank >= stored["rank"], "lora.rank", f"at least that of lora.adapter ({stored['rank']})", rank)
    alpha = lora.alpha or stored["alpha"] * rank / stored["rank"]
    return {"rank": rank, "alpha": alpha, "modules": [*lora.modules, *stored["modules"]]}
