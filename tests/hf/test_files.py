"""`from_pretrained` and `save_pretrained` in one process."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from moe_layer import hf
from moe_layer.core import boxes
from moe_layer.hf.weights import writer
from moe_layer.nn.layer import moe_layers
from tests.hf.tiny import FAMILIES, H, assert_match, batch, build, config_of, step, tokenizer


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(boxes, "CHUNK_ELEMENTS", 1500)  # less than one expert's matrix


def stored(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_we_write_what_transformers_writes_and_read_both_its_layouts(family, tmp_path):
    stock = build(family)
    stock.save_pretrained(tmp_path / "published", max_shard_size="200KB")
    stock.save_pretrained(tmp_path / "stacked", save_original_format=False)
    for layout in ("stacked", "published"):
        model = hf.from_pretrained(tmp_path / layout)
        assert not model.training
        assert len(list(moe_layers(model))) == 2
        assert_match(model.state_dict(), stock.state_dict(), 0)
    assert_match(step(model.train(), batch()), step(stock, batch()))

    hf.save_pretrained(model, tmp_path / "ours", max_shard_size="200KB")
    assert_match(stored(tmp_path / "ours"), stored(tmp_path / "published"), 0)
    sizes = [sum(t.nbytes for t in load_file(path).values()) for path in (tmp_path / "ours").glob("*.safetensors")]
    assert len(sizes) > 1
    assert max(sizes) <= 200_000
    assert_match(AutoModelForCausalLM.from_pretrained(tmp_path / "ours").state_dict(), stock.state_dict(), 0)


_VISION = {
    "llama4": {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    | {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    "qwen3_5_moe": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": H}
    | {"num_position_embeddings": 16},
}


@pytest.mark.parametrize("family", _VISION)
def test_a_multimodal_checkpoint_loads_whole_or_as_its_language_model(family, tmp_path, recwarn):
    text_config = config_of(f"{family}_text").to_dict()
    config = AutoConfig.for_model(family, text_config=text_config, vision_config=_VISION[family])
    stock = AutoModelForImageTextToText.from_config(config)
    stock.save_pretrained(tmp_path / "in")

    model = hf.from_pretrained(tmp_path / "in").train()
    assert_match(step(model, batch()), step(stock, batch()))
    hf.save_pretrained(model, tmp_path / "out")
    assert_match(stored(tmp_path / "out"), stored(tmp_path / "in"), 0)

    text = hf.from_pretrained(tmp_path / "in", model_class=AutoModelForCausalLM)
    assert_match({0: text(**batch()).logits}, {0: stock(**batch()).logits})

    balanced = hf.from_pretrained(tmp_path / "in", aux_loss_weight=0.1).train()
    assert_match(step(balanced, batch(), output_router_logits=True), step(balanced, batch()), 0)


def test_ties_dtype_tokenizer_and_generation_settings_survive(tmp_path):
    stock = build("deepseek_v3", tie_word_embeddings=True)
    stock.generation_config.max_new_tokens = 7
    stock.save_pretrained(tmp_path / "in")
    tokenizer().save_pretrained(tmp_path / "in")
    model = hf.from_pretrained(tmp_path / "in")
    assert model.lm_head.weight is model.model.embed_tokens.weight

    hf.save_pretrained(model, tmp_path / "out", dtype=torch.bfloat16)
    dtypes = {key: tensor.dtype for key, tensor in stored(tmp_path / "out").items()}
    assert "lm_head.weight" not in dtypes
    kept_in_fp32 = tuple(stock._keep_in_fp32_modules_strict)
    assert dtypes == {key: torch.float32 if key.endswith(kept_in_fp32) else torch.bfloat16 for key in dtypes}
    for reloaded in (AutoModelForCausalLM.from_pretrained(tmp_path / "out"), hf.from_pretrained(tmp_path / "out")):
        assert reloaded.dtype == torch.bfloat16
        assert reloaded.generation_config.max_new_tokens == 7
        assert torch.equal(reloaded.lm_head.weight, stock.lm_head.weight.bfloat16())
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("!#").input_ids == [3, 5]


def test_overrides_that_the_family_can_hold_are_exported(tmp_path):
    training_only = {"aux_loss_weight": 0.1, "aux_loss_scope": "global_batch", "jitter": 0.1}
    model = hf.swap(build("qwen3_moe"), top_k=3, renormalize=True, **training_only).eval()
    hf.save_pretrained(model, tmp_path)
    assert_match({0: AutoModelForCausalLM.from_pretrained(tmp_path)(**batch()).logits}, {0: model(**batch()).logits})


def test_a_model_on_our_backend_exports_without_naming_it(tmp_path):
    hf.save_pretrained(build("qwen3_moe", experts_implementation="moe_layer"), tmp_path)
    assert "moe_layer" not in (tmp_path / "config.json").read_text().replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("family", "overrides", "option"),
    [
        ("qwen3_moe", {"bias_update_rate": 0.01}, "selection_bias"),
        ("qwen3_moe", {"capacity_factor": 1.0}, "capacity_factor"),
        ("qwen3_moe", {"score": "sigmoid"}, "score"),
        ("qwen3_moe", {"pre_mul": True}, "pre_mul"),
        ("qwen3_moe", {"routing_scale": 2.0}, "routing_scale"),
        ("qwen3_moe", {"num_groups": 4, "top_groups": 2}, "num_groups"),
        ("mixtral", {"renormalize": False}, "renormalize"),
    ],
)
def test_what_the_family_cannot_hold_is_refused_by_name(family, overrides, option, tmp_path):
    model = hf.swap(build(family), **overrides)
    with pytest.raises(ValueError, match=f"cannot hold {option}="):
        hf.save_pretrained(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    if option in writer.DROPPABLE:
        hf.save_pretrained(model, tmp_path / "out", drop=[option])
        assert_match(hf.from_pretrained(tmp_path / "out").state_dict(), build(family).state_dict(), 0)


def test_a_tensor_that_the_family_lacks_is_refused_by_name(tmp_path):
    model = hf.swap(build("qwen3_moe"))
    model.model.register_buffer("extra", torch.ones(1))
    with pytest.raises(ValueError, match=r"cannot hold model\.extra"):
        hf.save_pretrained(model, tmp_path)


def test_saving_again_replaces_the_old_files_unless_it_fails(tmp_path, monkeypatch):
    model = hf.swap(build("qwen3_moe"))
    (tmp_path / "notes.txt").write_text("mine")
    hf.save_pretrained(model, tmp_path)
    hf.save_pretrained(model, tmp_path, max_shard_size="200KB")
    assert not (tmp_path / "model.safetensors").exists()
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert before["notes.txt"] == b"mine"

    def full_disk(*args):
        write_files(*args)
        raise OSError("No space left on device")

    write_files = writer.write_files
    monkeypatch.setattr(writer, "write_files", full_disk)
    with pytest.raises(OSError, match="No space"):
        hf.save_pretrained(model, tmp_path, max_shard_size="200KB", dtype=torch.bfloat16)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


def edit_weights(change):
    def edit(folder):
        weights = load_file(folder / "model.safetensors")
        change(weights)
        save_file(weights, folder / "edited")
        (folder / "edited").replace(folder / "model.safetensors")

    return edit


def mark_quantised(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": {"quant_method": "gptq"}}))


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (edit_weights(lambda w: w.pop(EXPERT)), r"values for model\.layers\.1\.mlp\.experts\.gate_up_proj"),
        (edit_weights(lambda w: w.update({EXPERT: w[EXPERT].T.contiguous()})), f"{EXPERT} must have shape"),
        (edit_weights(lambda w: w.update({EXPERT.replace(".3.", ".8."): w.pop(EXPERT)})), "only 8 experts"),
        (edit_weights(lambda w: w.update({EXPERT: w[EXPERT].to(torch.float8_e4m3fn)})), "quantised"),
        (mark_quantised, "quantised"),
        (truncate, "damaged"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "found neither"),
    ],
)
def test_a_checkpoint_that_does_not_fill_the_model_is_refused(spoil, message, tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    spoil(tmp_path)
    with pytest.raises(ValueError, match=message):
        hf.from_pretrained(tmp_path)


def test_unused_tensors_and_wrong_options_are_reported(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    for options, message in (({"ep": 2}, "'ep'"), ({"compute_dtype": torch.bfloat16}, "without ep_size")):
        with pytest.raises(ValueError, match=message):
            hf.from_pretrained(tmp_path, **options)
    edit_weights(lambda weights: weights.update(value_head=torch.ones(3)))(tmp_path)
    with pytest.warns(UserWarning, match="value_head"):
        hf.from_pretrained(tmp_path)


def test_a_selection_bias_starts_at_zero_unless_the_checkpoint_has_one(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    model = hf.from_pretrained(tmp_path, bias_update_rate=0.01, aux_loss_weight=0.1, aux_loss_scope="global_batch")
    for _, layer in moe_layers(model):
        assert layer.router.selection_bias.tolist() == layer.router.global_load.tolist() == [0] * 8
        layer.router.selection_bias.normal_()
    model.save_pretrained(tmp_path / "biased")
    reloaded = hf.from_pretrained(
        tmp_path / "biased", bias_update_rate=0.01, aux_loss_weight=0.1, aux_loss_scope="global_batch"
    )
    assert_match(reloaded.state_dict(), model.state_dict(), 0)
