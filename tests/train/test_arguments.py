"""The command line and the schema."""

import dataclasses
import re
from pathlib import Path

import pytest

from moe_layer import MoEConfig
from moe_layer.train.cli import main
from moe_layer.train.data import DataConfig, load_tokenizer
from moe_layer.train.errors import JobError
from moe_layer.train.migrations import without_activation_checkpointing
from moe_layer.train.models.source import check_expert_count, new_model
from moe_layer.train.settings import arguments
from moe_layer.train.settings.checks import check
from moe_layer.train.settings.config import Config, LoraConfig, changed, flatten
from moe_layer.train.settings.files import presets

KEYS = flatten(dataclasses.asdict(Config()))


def parse(words):
    return arguments.parse(words).for_a_new_run()


def test_moe_has_every_field_of_the_layer_and_defaults_to_the_models():
    names = [field.name for field in dataclasses.fields(MoEConfig)]
    assert dataclasses.asdict(parse(["moe=none"]).moe) == dict.fromkeys(names)


def test_overrides_and_the_flags_of_deepspeeds_launcher(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = "données (2024), final/*.{txt}"
    overrides = ["engine=deepspeed", "moe=loss_free", "moe.top_k=4", "model.config.rms_norm_eps=1e-5", "wandb.mode=off"]
    config = parse(["--local_rank=1", *overrides, f"data.path={path}", "--local-rank", "1", "run.dir=007"])
    assert (config.engine.name, config.engine.zero_stage) == ("deepspeed", 1)
    assert (config.moe.top_k, config.moe.bias_update_rate, config.model.config["rms_norm_eps"]) == (4, 0.001, 1e-5)
    assert (config.data.path, config.run.dir, config.wandb.enabled) == (path, "007", False)
    assert not list(tmp_path.iterdir())  # Hydra leaves no folder and no log


@pytest.mark.parametrize("text", ["1e-4", "3.10", "1_000", "true", "a,b (é) {c}: d=e"])
def test_text_stays_as_it_was_typed(text):
    keys = ["wandb.name", "wandb.project", "wandb.group", "data.subset", "data.split", "data.column", "data.path"]
    settings = flatten(dataclasses.asdict(parse([*(f"{key}={text}" for key in keys), f"++run.dir={text}"])))
    assert {settings[key] for key in (*keys, "run.dir")} == {text}


def test_so_does_text_in_a_list():
    config = parse(["wandb.tags=[1e-4, 3.10,'a,b', é f ]", "lora.modules=[]", "wandb.mode=false", "wandb.name=null"])
    assert (config.wandb.tags, config.lora.modules) == (["1e-4", "3.10", "a,b", "é f"], [])
    assert (config.wandb.enabled, config.wandb.name) == (False, None)


def test_the_config_of_a_run_leaves_no_folder_of_hydras_either(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text("train: {steps: 7}\n")
    assert parse(["--config-path", str(tmp_path)]).train.steps == 7
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_a_lora_preset_sets_the_learning_rate_over_the_models():
    config = parse(["lora=experts_and_attention", "model=owner/name", "lora.adapter=a,b [é]"])
    assert config.lora == LoraConfig(rank=16, alpha=32, modules=["self_attn"], adapter="a,b [é]")
    assert config.optimizer.lr == 2e-4


def test_a_model_is_a_hub_name_or_a_preset_of_the_users(tmp_path):
    assert parse(["model=owner/name-1.5B"]).model.name == "owner/name-1.5B"
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text("architecture: olmoe\n")
    assert parse(["--config-dir", str(tmp_path), "model=mine"]).model.architecture == "olmoe"


@pytest.mark.parametrize("suffix", [".yaml", ".YAML", ".yml"])
def test_a_users_files_are_read_as_people_save_them_and_count_as_typed(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine/model").mkdir(parents=True)
    preset = "# @package _global_\r\nmodel: {architecture: olmoe}\r\ncheckpoint: {keep: 2}\r\n"
    Path(f"mine/model/own{suffix}").write_text(preset, encoding="utf-8-sig")
    Path(f"mine/job{suffix}").write_text("defaults: [config, _self_]\ntrain: {steps: 7}\n")
    command = arguments.parse(["--config-dir", "mine", "-cn", f"job{suffix}", "model=own", "lora=experts"])
    assert command.typed_values() == {"model.architecture": "olmoe", "checkpoint.keep": 2, "train.steps": 7}
    assert command.presets["lora"].name == "experts"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("+trian.steps=1", "there is no setting trian"),
        ("+train.stepz=1", "there is no setting train.stepz; did you mean train.steps?"),
        ("steps=1", "there is no setting steps; did you mean train.steps?"),
        ("train.steps=many", "train.steps: Value 'many'"),
        ("train.steps=null", "train.steps: "),
        ("engine=zero", "Could not find 'engine/zero'"),
        ("model=smal", "gpt-oss-120b, gpt-oss-20b, "),
        ("model=pretrained", "set exactly one of model.name and"),
        ("train.seed=(", "cannot read 'train.seed=('"),
        ("train.steps=5 train.epochs=2", "train.steps and train.epochs both"),
        ("checkpoint.allow_changes=[data,optimiser.lr]", "no setting optimiser.lr; did you mean optimizer.lr?"),
        ("parallel.dispatch=counted parallel.rebalance_every=5", "needs parallel.ep above 1"),
        ("fast", "cannot read 'fast'"),
        ("train.steps=1,2", "train.steps=1,2"),
        ("--multirun", "--multirun needs a setting with several values"),
        ("data.weights=2", "did you mean data.mix.NAME.weight?"),
        ("data.nonsense=2", "--cfg job lists them"),
        ("lr=2", "did you mean optimizer.lr?"),
    ],
)
def test_a_bad_argument_is_one_line(capsys, monkeypatch, tmp_path, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_hydra_full_error_gives_the_traceback(monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(JobError):
        main(["--multirun"])


def configured(**settings):
    return changed(Config(), {"model.architecture": "qwen3_moe"} | settings)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("train.steps", -1),
        ("train.epochs", 0),
        ("train.recompute", "some"),
        ("train.fallback_micro_batch_size", 0),
        ("optimizer.precision", "bf16"),
        ("model.quantize", "awq"),
        ("parallel.dispatch", "static"),
        ("parallel.rebalance_every", -1),
        ("moe.num_experts", 0),
        ("train.global_batch_size", 7),
        ("train.micro_batch_size", 3),
        ("train.precision", "fp16"),
        ("train.seed", -1),
        ("optimizer.lr", float("nan")),
        ("optimizer.betas", [0.9]),
        ("optimizer.schedule", "linear"),
        ("optimizer.max_grad_norm", 0),
        ("parallel.timeout", 0),
        ("parallel.max_rows", 10),
        ("checkpoint.keep", 0),
        ("engine.zero_stage", 2),
        ("model.name", "a/b"),
        ("model.upcycle", True),
        ("lora.rank", 0),
        ("lora.alpha", 0.0),
        ("lora.dropout", 1.0),
        ("lora.adapter", ""),
        ("run.dir", ""),
        ("wandb.mode", "on"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(key, value):
    check(configured(), 2)
    with pytest.raises(ValueError, match=key):
        check(configured(**{key: value}), 2)


def test_activation_checkpointing_is_another_word_for_recompute():
    for flag, meant in ((True, "all"), (False, "none"), (None, None)):
        for level in (None, meant):
            config = configured(**{"train.activation_checkpointing": flag, "train.recompute": level})
            assert without_activation_checkpointing(config).train.recompute == meant
    with pytest.raises(ValueError, match=r"train\.recompute is all, not experts"):
        without_activation_checkpointing(parse(["train.activation_checkpointing=true", "train.recompute=experts"]))


def test_fixed_dispatch_takes_no_bound_on_rows():
    bounded = {"parallel.ep": 2, "parallel.max_rows": 10}
    check(configured(**bounded, **{"parallel.dispatch": "counted"}), 2)
    with pytest.raises(ValueError, match=r"parallel\.max_rows add parallel\.dispatch=counted"):
        check(configured(**bounded, **{"parallel.dispatch": "fixed"}), 2)


def test_help_teaches_only_settings_that_exist(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(["--help"])
    text = capsys.readouterr().out
    taught = set(re.findall(r"\b([a-z]+\.[a-z_]+)=", text))
    assert (
        {"data.path", "parallel.ep", "lora.rank", "run.dir"}
        <= taught
        <= KEYS.keys() | {"config.num_hidden_layers", "code.path", "code.weight"}
    )
    assert all(preset in text for preset in presets())


def test_the_manual_describes_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in manual and not key.startswith(("moe.", "data.", "wandb."))] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.config": {"hiden_size": 8}}, "there is no setting model.config.hiden_size"),
        ({"model.config": {"hidden_size": "wide"}}, "hidden_size"),
        ({"model.architecture": "qwen9"}, "model.architecture must be"),
        ({"model.architecture": "llama"}, "has no experts: set model.upcycle=true"),
        ({"model.architecture": None, "model.name": "/no/such/folder"}, "model.name=/no/such/folder"),
    ],
)
def test_a_bad_model_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        check_expert_count(new_model(configured(**settings), load_tokenizer(DataConfig())), 1)


def test_a_config_that_asks_for_transformers_load_loss_gets_ours():
    fields = {
        "output_router_logits": True,
        "router_aux_loss_coef": 0.03,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 3,
    }
    source = new_model(configured(**{"model.config": fields}), load_tokenizer(DataConfig()))
    assert source.moe["aux_loss_weight"] == pytest.approx(0.02)
