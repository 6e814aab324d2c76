"""Every way of saving gives back what trained, for every kind of model."""

import json
import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from moe_layer import MoEConfig, MoELayer, add_lora, hf, parallelize
from moe_layer.lora import load_adapter, save_adapter
from tests.hf.tiny import VOCAB, H, batch, build
from tests.lora.adapted import as_if_trained
from tests.oracle import relative_error
from tests.quantised.published import edit_config
from tests.ranks import run_ranks
from tests.tiers import slow_but

peft = pytest.importorskip("peft")
pytest.importorskip("accelerate")

IDS = batch()["input_ids"]
ATTENTION = {"rank": 2, "modules": ["self_attn"]}


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def train(model, folder, resume=None, *, steps=1, **settings):
    settings = {"learning_rate": 1e-4, "save_steps": 1, "lr_scheduler_type": "constant", "logging_steps": 1} | settings
    attributes = {key: settings.pop(key) for key in list(settings) if key.startswith("moe_")}
    args = TrainingArguments(str(folder), max_steps=steps, use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    rows = [{"input_ids": row, "labels": row} for row in batch(16)["input_ids"]]
    trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows[:2])
    vars(trainer).update(attributes)
    trainer.train(resume and str(resume))
    return trainer


def grown(model):
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    return model


def with_a_new_norm(model):
    model.model.norm.weight.data.mul_(1.5)
    return model


def by_hand(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    config = MoEConfig(hidden_size=H, intermediate_size=16, num_experts=4, top_k=2, bias_update_rate=0.05, init_std=0.1)
    model.model.layers[1].mlp = MoELayer(config)
    return model


def loaded(**options):
    return lambda base: hf.from_pretrained(base, **options)


# The family, the base's dtype, the number of ranks, and how the model is made of the base's folder.
KINDS = {
    "swapped": ("mixtral", "float32", 1, lambda base: hf.swap(AutoModelForCausalLM.from_pretrained(base), top_k=3)),
    "adapted in bf16": ("qwen3_moe", "bfloat16", 1, loaded(lora=ATTENTION)),
    "attention alone": ("qwen3_moe", "bfloat16", 1, loaded(lora=ATTENTION | {"experts": False})),
    "nf4": ("qwen3_moe", "float32", 1, loaded(lora=ATTENTION, quantize="nf4")),
    "resized": ("qwen3_moe", "float32", 1, lambda base: add_lora(with_a_new_norm(grown(hf.from_pretrained(base))), 2)),
    "selection bias": ("glm4_moe", "float32", 1, loaded(bias_update_rate=0.05)),
    "sharded": ("gpt_oss", "float32", 2, loaded(ep_size=2)),
    "sharded and adapted": ("mixtral", "float32", 2, loaded(ep_size=2, lora=ATTENTION)),
    "adapted once sharded": ("qwen3_moe", "float32", 2, lambda base: add_lora(loaded(ep_size=2)(base), **ATTENTION)),
    "sharded nf4": ("qwen3_moe", "float32", 2, loaded(ep_size=2, lora=ATTENTION, quantize="nf4")),
    "own router": ("qwen3_moe", "float32", 1, loaded(score="sigmoid", bias_update_rate=0.05)),
    "placed by hand": ("llama", "float32", 1, by_hand),
    "placed by hand and sharded": ("qwen3", "float32", 2, lambda base: parallelize(by_hand(base), ep_size=2)),
}
ONLY_WE_RUN = ("own router", "placed by hand", "placed by hand and sharded")


def train_and_save_every_way(kind, folder):
    """The logits before and after training, in fp32, and the ways that refused."""
    before, refused = (
        logits(KINDS[kind][3](folder / "base").float() if KINDS[kind][2] == 1 else KINDS[kind][3](folder / "base")),
        {},
    )
    model = KINDS[kind][3](folder / "base")
    trainer = train(model, folder / "trainer")
    ways = {
        "hf.save_pretrained": lambda path: hf.save_pretrained(model, path),
        "model.save_pretrained": model.save_pretrained,
        "save_model": lambda path: trainer.save_model(str(path)),
        "save_adapter": lambda path: save_adapter(model, path),
    }
    for name, save in ways.items():
        try:
            save(folder / name)
        except ValueError as error:
            refused[name] = str(error)
    return before, logits(model.float() if KINDS[kind][2] == 1 else model), refused


def reloaded(kind, folder, base):
    """In plain transformers or PEFT, wherever they can run the model."""
    is_adapter = (folder / "adapter_config.json").exists()
    if kind in ONLY_WE_RUN or (is_adapter and "nf4" in kind):
        return hf.from_pretrained(folder, dtype=torch.float32)
    if not is_adapter:
        return AutoModelForCausalLM.from_pretrained(folder).float()  # first in the dtype that its config names
    stock = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(grown(stock) if kind == "resized" else stock, folder)


@pytest.mark.filterwarnings("ignore:this model is saved in moe_layer's own layout")
@pytest.mark.parametrize("kind", slow_but(KINDS, "adapted in bf16", "sharded nf4", "placed by hand"))
def test_every_way_of_saving_gives_back_what_trained(kind, tmp_path):
    family, dtype, ranks, _ = KINDS[kind]
    build(family).to(getattr(torch, dtype)).save_pretrained(tmp_path / "base")
    (tmp_path / "base/LICENSE").write_text("free")
    before, after, refused = run_ranks(train_and_save_every_way, ranks, kind, tmp_path)[0]
    assert relative_error(before, after) > 1e-4

    has_adapters = any(word in kind for word in ("adapted", "attention", "nf4", "resized"))
    assert refused.keys() == ({"save_adapter"} - {has_adapters and "save_adapter"}) | (
        {"hf.save_pretrained"} if kind == "own router" else set()
    )
    for way in {
        "hf.save_pretrained",
        "model.save_pretrained",
        "save_model",
        "save_adapter",
        "trainer/checkpoint-1",
    } - refused.keys():
        assert relative_error(logits(reloaded(kind, tmp_path / way, tmp_path / "base")), after) < 2e-5, way
        assert any((tmp_path / way / name).exists() for name in ("LICENSE", "adapter_config.json")), way
        if kind in ONLY_WE_RUN:
            with pytest.raises(ValueError, match="moe_layer"):
                AutoModelForCausalLM.from_pretrained(tmp_path / way)
    assert (tmp_path / "trainer/checkpoint-1/model.safetensors").exists() != has_adapters
    if kind == "adapted in bf16":  # nothing of the fast path, or of Trainer's own settings, reaches the config
        base, saved = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("base", "save_model"))
        assert saved == base | {"dtype": "float32"}


def test_an_adapter_is_refused_where_it_would_not_give_back_the_model(tmp_path):
    build("qwen3_moe").save_pretrained(base := tmp_path / "base")
    longer = hf.from_pretrained(base).config
    longer.rope_parameters = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    retrained = hf.from_pretrained(base)
    retrained.model.layers[1].mlp.experts.down_proj.data[5] *= 1.01
    for model, cause in (
        (hf.from_pretrained(base, top_k=3), "top_k=3"),
        (hf.from_pretrained(base, config=longer), "rope_parameters is"),
        (retrained, "would lose model.layers.1.mlp.experts.down_proj"),
    ):
        with pytest.raises(ValueError, match=cause):
            save_adapter(add_lora(model, 2), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    save_adapter(hf.from_pretrained(base, top_k=3, lora={}), tmp_path / "out", drop=["config"])
    assert {path.stat().st_mode for path in (tmp_path / "out").iterdir()} == {(base / "config.json").stat().st_mode}

    hf.save_pretrained(model := as_if_trained(hf.from_pretrained(tmp_path / "out")), tmp_path / "out")
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(model)) < 1e-5
    assert (tmp_path / "out/adapter/adapter_model.safetensors").exists()


def test_frozen_weights_that_an_adapter_holds_are_loaded_with_it(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path / "base")
    model = as_if_trained(add_lora(grown(hf.from_pretrained(tmp_path / "base")), 2, modules=["embed_tokens"]))
    save_adapter(model, tmp_path)
    with pytest.raises(ValueError, match=f"of shape \\[{VOCAB + 3}, "):
        load_adapter(hf.from_pretrained(tmp_path / "base"), tmp_path)
    assert torch.equal(logits(load_adapter(grown(hf.from_pretrained(tmp_path / "base")), tmp_path)), logits(model))


def test_a_head_that_differs_although_the_config_ties_it_is_kept(tmp_path):
    (stock := build("qwen3_moe")).save_pretrained(tmp_path / "base")
    edit_config(tmp_path / "base", tie_word_embeddings=True)
    hf.save_pretrained(model := hf.from_pretrained(tmp_path / "base"), tmp_path / "out")
    for ours in (model, AutoModelForCausalLM.from_pretrained(tmp_path / "out")):
        assert relative_error(logits(ours), logits(stock)) < 1e-5


def losses_through_a_resume(kind, folder):
    options = {"steps": 3, "learning_rate": 0.01}
    runs = [train(KINDS[kind][3](folder / "base"), folder / "whole", **options)]
    torch.manual_seed(5)  # so nothing comes out the same by chance
    runs.append(train(KINDS[kind][3](folder / "base"), folder / "parts", folder / "whole/checkpoint-1", **options))
    return [[entry["loss"] for entry in run.state.log_history if "loss" in entry] for run in runs]


@pytest.mark.filterwarnings("ignore:this model is saved in moe_layer's own layout")
@pytest.mark.parametrize("kind", slow_but([kind for kind in KINDS if kind != "resized"], "placed by hand and sharded"))
def test_trainer_resumes_every_kind(kind, tmp_path):
    family, dtype, ranks, _ = KINDS[kind]
    build(family).to(getattr(torch, dtype)).save_pretrained(tmp_path / "base")
    whole, parts = run_ranks(losses_through_a_resume, ranks, kind, tmp_path)[0]
    assert parts == whole


def flip_a_bit(path, place=-200):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def refusals_to_resume(folder, sharding):
    """Each rank's message for each thing that may be wrong with a checkpoint."""
    checkpoint, found, first = folder / "run/checkpoint-1", {}, int(os.environ["RANK"]) == 0

    def attempt(case, base="base", lora=ATTENTION, options=(), **settings):
        model = hf.from_pretrained(folder / base, lora=lora, **sharding, **dict(options))
        try:
            return train(model, folder / "again", checkpoint, steps=2, save_strategy="no", **settings)
        except (ValueError, RuntimeError) as error:
            found[case] = str(error)

    train(hf.from_pretrained(folder / "base", lora=ATTENTION, **sharding), folder / "run")
    attempt("another base", base="other")
    attempt("another rate", learning_rate=0.5)
    attempt("another alpha", lora=ATTENTION | {"alpha": 7})
    attempt("another routing", options={"renormalize": True})
    allowed = attempt("allowed", learning_rate=0.5, moe_allow_changes=["learning_rate"])
    assert {group["lr"] for group in allowed.optimizer.param_groups} == {0.5}
    attempt("from its own folder", base="run/checkpoint-1")
    shard = sorted(checkpoint.glob("*/*.distcp"))[-1]
    for path, place in ((shard, shard.read_bytes().index(b"data/0") + 80), (checkpoint / "scheduler.pt", -200)):
        torch.distributed.barrier()
        if first:
            flip_a_bit(path, place)
        attempt(path.suffix)
        if first:
            flip_a_bit(path, place)
    return found


@pytest.mark.parametrize("sharding", [{}, pytest.param({"ep_size": 2}, marks=pytest.mark.slow)], ids=str)
def test_a_checkpoint_of_trainer_is_checked_for_its_bytes_its_base_and_its_settings(tmp_path, sharding):
    for name in ("base", "other"):
        build("qwen3_moe").save_pretrained(tmp_path / name)
    weights = load_file(tmp_path / "other/model.safetensors")
    weights["model.layers.0.mlp.experts.7.up_proj.weight"][3, 3] += 0.1
    save_file(weights, tmp_path / "other/model.safetensors")
    want = {
        "another base": "frozen weights are not those",
        "another rate": "learning_rate was 0.0001 and is 0.5. To go on with the new ones, set trainer.moe_allow",
        "another alpha": "lora_scale was",
        "another routing": "renormalize was False and is True",
        ".distcp": "is not what was saved",
        ".pt": "scheduler.pt differs from its checksum",
    }
    for found in run_ranks(refusals_to_resume, sharding.get("ep_size", 1), tmp_path, sharding):
        assert found.keys() == want.keys()
        assert not {case: found[case] for case in want if want[case] not in found[case]}
    assert json.loads((tmp_path / "run/checkpoint-1/moe_layer_state/checkpoint.json").read_text())["format"] == 3


def test_a_checkpoint_of_the_stock_model_resumes_with_its_experts(tmp_path):
    stock = train(build("qwen3_moe"), tmp_path, steps=2, learning_rate=0.01).model
    ours = train(hf.swap(build("qwen3_moe")), tmp_path / "ours", tmp_path / "checkpoint-1", steps=2, learning_rate=0.01)
    assert relative_error(logits(ours.model), logits(stock)) < 1e-3


@pytest.mark.slow
def test_the_files_of_the_base_outlive_the_checkpoint_that_a_run_was_loaded_from(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path / "base")
    (tmp_path / "base/LICENSE").write_text("free")
    train(hf.from_pretrained(tmp_path / "base"), tmp_path / "run")
    first = tmp_path / "run/checkpoint-1"
    train(hf.from_pretrained(first), tmp_path / "run", first, steps=3, save_total_limit=1).save_model()
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-3"]
    assert (tmp_path / "run/LICENSE").read_text() == "free"
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "greater_is_better": True}
    last = tmp_path / "run/checkpoint-3"
    train(hf.from_pretrained(last), tmp_path / "run", last, steps=6, save_total_limit=1, **best).save_model(tmp_path)
    assert (tmp_path / "LICENSE").read_text() == "free"


def test_a_state_dict_that_another_library_has_gathered_is_what_is_saved(tmp_path):
    model = hf.swap(build("mixtral"))
    model.save_pretrained(tmp_path, state_dict=(state := {key: t + 1 for key, t in model.state_dict().items()}))
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), state, rtol=0, atol=0)


def test_without_its_base_every_way_keeps_what_trained_and_then_fails_with_a_remedy(tmp_path):
    build("qwen3_moe").save_pretrained(base := tmp_path / "base")
    (base / "LICENSE").write_text("free")
    trainer, late = train(model := hf.from_pretrained(base, lora={}), tmp_path / "run"), hf.from_pretrained(base)
    base.rename(moved := tmp_path / "moved")
    ways = [model.save_pretrained, trainer.save_model, partial(hf.save_pretrained, model), partial(save_adapter, model)]
    for number, save in enumerate(ways):
        with pytest.raises(OSError, match=rf"{base}, cannot be read.*drop=\['base'\]"):
            save(tmp_path / str(number))
        assert relative_error(logits(reloaded("", tmp_path / str(number), moved)), logits(model)) < 2e-5
    save_adapter(model, tmp_path / "accepted", drop=["base"])
    hf.save_pretrained(hf.from_pretrained(tmp_path / "0"), tmp_path / "0", base=moved)
    assert (tmp_path / "0/LICENSE").read_text() == "free"
    with pytest.raises(ValueError, match=r"trainer.moe_drop = \['base'\]"):
        train(late, tmp_path / "late")
    train(late, tmp_path / "late", moe_drop=["base", "config"]).save_model()


def save_with_a_base_on_one_node(folder):
    model = hf.from_pretrained(own := folder / f"base-{torch.distributed.get_rank()}", ep_size=2)
    if torch.distributed.get_rank() == 1:
        shutil.rmtree(own)
    with pytest.raises(OSError, match="base-1, cannot be read"):
        hf.save_pretrained(model, folder / "out")


def test_ranks_go_without_the_base_together(tmp_path):
    for rank in range(2):  # stacked, which is not how the family is written without a base
        (stock := build("qwen3_moe")).save_pretrained(tmp_path / f"base-{rank}", save_original_format=False)
    run_ranks(save_with_a_base_on_one_node, 2, tmp_path, group_timeout=20, timeout=60)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(stock))


def test_the_base_of_adapters_is_not_rotated_away(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path / "checkpoint-9")
    with pytest.raises(ValueError, match=r"would delete .*checkpoint-9"):
        train(hf.from_pretrained(tmp_path / "checkpoint-9", lora={}), tmp_path, save_total_limit=1)
