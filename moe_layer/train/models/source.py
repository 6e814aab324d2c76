"""Where a job's model comes from: a config, trained weights, a dense model to upcycle, or a checkpoint."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from moe_layer import hf
from moe_layer.core.checks import require
from moe_layer.hf.weights.skeleton import language_model_class, skeleton
from moe_layer.hf.weights.stored.configs import read_config
from moe_layer.hf.weights.stored.hub import Origin, Snapshot, snapshot_of
from moe_layer.parallel import parallelize
from moe_layer.parallel.checkpoint.manifest import read_manifest
from moe_layer.train.checkpoint.files import find_checkpoint
from moe_layer.train.models.fields import with_fields, with_trained_fields
from moe_layer.train.models.from_scratch import draw_hash_tables, mend_initialisers, without_prediction_layers
from moe_layer.train.settings.config import Config, ModelConfig, moe_overrides

# The fields of MoEConfig that shape the weights, and the names that transformers' configs have for them.
_SIZES = {
    "hidden_size": ("hidden_size",),
    "intermediate_size": ("moe_intermediate_size", "intermediate_size"),
    "num_experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "shared_intermediate_size": ("shared_expert_intermediate_size",),
}
_OF_POSITIONS = ("rope_parameters", "max_position_embeddings")  # which may change on a trained model


class Source(Protocol):
    @property
    def config(self) -> Any:
        """The transformers config, known before any weight is."""

    @property
    def moe(self) -> dict[str, Any]:
        """The fields of `MoEConfig` that are overridden."""

    @property
    def checkpoint(self) -> Path | None:
        """The checkpoint whose weights the caller will load into the model, if any."""

    def build(self, **sharding: Any) -> Any:
        """A swapped model. Given `parallelize`'s keywords it is sharded; if not, it may be on the meta device."""


@dataclass(frozen=True)
class FromConfig:
    config: Any
    moe: dict[str, Any]
    seed: int
    checkpoint: Path | None = None

    def build(self, **sharding: Any) -> Any:
        model = skeleton(language_model_class(self.config), self.config, dtype=torch.float32)
        if self.checkpoint is not None and (self.checkpoint / GENERATION_CONFIG_NAME).exists():
            model.generation_config = GenerationConfig.from_pretrained(self.checkpoint)
        hf.swap(model, **self.moe)
        if self.checkpoint is None:
            draw_hash_tables(model, self.seed)
            mend_initialisers(model)
        torch.manual_seed(self.seed)  # for whoever materialises it
        return parallelize(model, init_weights=self.checkpoint is None, **sharding) if sharding else model


@dataclass(frozen=True)
class Pretrained:
    config: Any
    moe: dict[str, Any]
    name: str  # an `Origin` as text
    checkpoint: None = None

    def build(self, **sharding: Any) -> Any:
        download_weights(self.name)
        options = {"config": self.config, "dtype": torch.float32, "model_class": language_model_class(self.config)}
        return hf.from_pretrained(self.name, dequantize=True, **options, **self.moe, **sharding)


@dataclass(frozen=True)
class Upcycled:
    config: Any  # the dense model's
    moe: dict[str, Any]
    name: str
    options: dict[str, Any]
    checkpoint: None = None

    def build(self, **sharding: Any) -> Any:
        dense = AutoModelForCausalLM.from_pretrained(
            download_weights(self.name),
            config=self.config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
        )
        return hf.upcycle(dense, **self.options, **self.moe, **sharding)


def files_of(model: ModelConfig, resumed: Path | None = None) -> str | None:
    """The folder that holds the model's config and tokenizer. None for a preset."""
    return None if model.name is None else str(resumed or _checkpoint_in(model.name) or _snapshot(model.name).folder)


def agree_on_revision(model: ModelConfig, resumed: Path | None) -> None:
    """Asks the hub, once for all ranks, for the model that the job will read. Call it on every rank, first."""
    checkpoint = resumed or (None if model.name is None else _checkpoint_in(model.name))
    if checkpoint is None and model.name is not None:
        _snapshot(model.name, together=True)
    elif checkpoint is not None and (base := read_manifest(checkpoint).get("lora", {}).get("base")):
        with suppress(FileNotFoundError):  # it may have moved, which is dealt with later
            snapshot_of(Origin.at(base), together=True)


def download_weights(name: str) -> Path:
    """Returns their folder. Call it on every rank."""
    return _snapshot(name, together=True).with_weights(together=True)


def _snapshot(name: str, *, together: bool = False) -> Snapshot:
    try:
        return snapshot_of(Origin.at(name), together=together and torch.distributed.is_initialized())
    except FileNotFoundError as error:
        raise ValueError(f"cannot read a model from model.name={name}: {error}") from error


def new_model(job: Config, tokenizer: Any) -> Source:
    """The model at step 0."""
    model, moe, seed = job.model, moe_overrides(job), job.train.seed
    name = files_of(model)
    config = stock_config(name, model.architecture)
    if name is None:
        ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
        fields = ids | model.config
        if fields.get("vocab_size", 0) is None:
            fields["vocab_size"] = len(tokenizer)
    else:
        fields = dict(model.config)

    if name is None or not model.pretrained:
        require(not model.upcycle, "model.upcycle", "false for a model that has no trained weights", True)
        for key in _SIZES.keys() & moe.keys():
            if attribute := next((each for each in _SIZES[key] if hasattr(config, each)), None):
                fields[attribute] = moe[key]
        config = with_fields(config, fields, derive=name is None)
        without_prediction_layers(config, model.config)
        return FromConfig(config, _with_defaults(moe, config), seed)

    if checkpoint := _checkpoint_in(name):
        config = with_trained_fields(config, fields)
        require(not model.upcycle, "model.upcycle", "false for a checkpoint, which has experts already", True)
        return FromConfig(config, _inherited(read_manifest(checkpoint)["config"]["moe"]) | moe, seed, checkpoint)
    assert model.name is not None
    name = str(_snapshot(model.name).origin)
    if model.upcycle:
        config = with_fields(config, fields, derive=False)
        width, expert = config.intermediate_size, moe.pop("intermediate_size", config.intermediate_size)
        require(width % expert == 0, "moe.intermediate_size", f"a divisor of the dense width ({width})", expert)
        options = {"slices": width // expert, "noise": model.upcycle_noise, "seed": seed}
        return Upcycled(config, _with_defaults(moe, config), name, options)
    if others := [key for key in fields if key not in _OF_POSITIONS]:
        raise ValueError(
            f"model.config.{others[0]} cannot change a trained MoE, on which only {' and '.join(_OF_POSITIONS)} may be "
            f"set: edit the config.json of {model.name}, or use moe.*"
        )
    config = with_trained_fields(config, fields)
    return Pretrained(config, _with_defaults(moe, config), name)


def resumed_model(job: Config, checkpoint: Path) -> Source:
    """The model of a resumed run. Its architecture is the checkpoint's, so its base is not read again."""
    manifest = read_manifest(checkpoint)
    implied = {key: value for key, value in manifest["config"]["moe"].items() if f"moe.{key}" not in manifest["fixed"]}
    moe = _inherited(implied) | moe_overrides(job)
    return FromConfig(stock_config(str(checkpoint), None), moe, job.train.seed, checkpoint)


def origin_name(source: Source) -> str | None:
    """The published checkpoint that the weights go back to. An export takes from it what the run does not load."""
    if isinstance(source, Pretrained):
        return source.name
    return None if source.checkpoint is None else recorded_origin(read_manifest(source.checkpoint))


def recorded_origin(manifest: dict[str, Any]) -> str | None:
    """The `origin_name` of the run that saved `manifest`. Format 1 has only the name that was typed."""
    model = manifest.get("config", {}).get("model", {})
    typed = model.get("name") if model.get("pretrained") and not model.get("upcycle") else None
    return manifest.get("origin", None if typed is None or _checkpoint_in(typed) else typed)


def stop_at(model: Any, ids: list[int]) -> None:
    """Adds stop tokens: a model that learns to end its answers with these must stop at them, unlike its base."""
    stops = model.generation_config.eos_token_id
    stops = [] if stops is None else [stops] if isinstance(stops, int) else stops
    if new := [each for each in ids if each not in stops]:
        model.generation_config.eos_token_id = [*stops, *new]
        model.generation_config._from_model_config = False  # or `generate` would derive it from the config again


def check_expert_count(source: Source, ep: int) -> None:
    """Checks `parallel.ep` and `moe.top_k` before the data is tokenised, and in the job's own words."""
    config = source.config.get_text_config()
    held = next((getattr(config, name) for name in _SIZES["num_experts"] if hasattr(config, name)), None)
    if (experts := source.moe.get("num_experts", held)) is None:
        raise ValueError(
            f"{type(config).__name__} has no experts: set model.upcycle=true, moe.num_experts and moe.top_k"
        )
    require(experts % ep == 0, "parallel.ep", f"a divisor of moe.num_experts ({experts})", ep)
    top_k = source.moe.get("top_k", 1)
    require(top_k <= experts, "moe.top_k", f"at most moe.num_experts ({experts})", top_k)


def _inherited(moe: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in moe.items() if value is not None and key not in ("backend", "fp8")}
    return kept | ({"selection_bias": True} if kept.get("bias_update_rate") else {})


def _with_defaults(moe: dict[str, Any], config: Any) -> dict[str, Any]:
    """A config that asks for transformers' load-balancing loss gets ours.

    Theirs is K when balanced, and is counted once for all layers.
    """
    defaults: dict[str, Any] = {"skip_padding": True}
    text = config.get_text_config()
    if getattr(text, "output_router_logits", False) and (weight := getattr(text, "router_aux_loss_coef", 0)):
        defaults["aux_loss_weight"] = weight * moe.get("top_k", text.num_experts_per_tok) / text.num_hidden_layers
    return defaults | moe


def _checkpoint_in(name: str) -> Path | None:
    with suppress(ValueError):
        return find_checkpoint(name)
    return None


def stock_config(name: str | None, architecture: str | None) -> Any:
    if name is None:
        require(architecture in CONFIG_MAPPING, "model.architecture", "a model type of transformers", architecture)
        return CONFIG_MAPPING[architecture]()
    folder = _snapshot(name).folder
    try:
        return read_config(folder)
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(f"cannot read a model from model.name={name}: {error}") from error
