"""An export is its base, changed only by training. The base's own files are the oracle."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from moe_layer import hf, routing_stats, update_balance
from moe_layer.hf.weights.stored import tensor_files
from moe_layer.parallel.unrounded import unrounded_keys
from tests.hf.architectures import installed, tiny
from tests.hf.test_architectures import UNSUPPORTED
from tests.hf.tiny import batch, build, tokenizer
from tests.oracle import relative_error
from tests.quantised.published import edit_config
from tests.ranks import run_ranks
from tests.tiers import slow_but

OTHER_FILES = {
    "LICENSE": "free",
    "modeling_own.py": "raise SystemExit",
    "tokenizer.model": "pieces",
    "images/a.svg": "<>",
}
NOT_CARRIED = (
    "pytorch_model.bin",
    "original/model.safetensors",
    "optimizer.pt",
    "checkpoint-5/config.json",
    ".git/HEAD",
)
OLD_TOKENIZER = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "chat_template": "{{ messages }}"}


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def publish(folder, model, **options):
    """In bf16 but for what transformers keeps in fp32, and with files as their makers write them."""
    exact = unrounded_keys(model)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not (key in exact and "bias" in key) and not key.endswith("A_log"):
            tensor.data = tensor.data.bfloat16()
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(OLD_TOKENIZER))
    for name, text in (OTHER_FILES | dict.fromkeys(NOT_CARRIED, "no")).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    edit_config(folder)  # which respells it on one line


def transpose_experts(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {key: t.mT.contiguous() if ".experts." in key else t for key, t in weights.items()},
        folder / "model.safetensors",
    )


ARCHITECTURES = [name for name in installed() if name not in UNSUPPORTED]
CASES = [*ARCHITECTURES, "qwen3_vl_moe transposed", "qwen3_5_moe stacked"]


@pytest.mark.parametrize("case", slow_but(CASES, "ernie4_5_moe", "qwen3_vl_moe transposed", "qwen3_5_moe stacked"))
def test_a_model_that_has_not_trained_is_exported_as_its_base(case, tmp_path):
    (architecture, _, layout), base = case.partition(" "), tmp_path / "base"
    changes = {"moe_intermediate_size": 24} if layout == "transposed" else {}
    publish(base, stock := tiny(architecture, **changes), save_original_format=layout != "stacked")
    if layout == "transposed":
        transpose_experts(base)
    model = hf.from_pretrained(base, attn_implementation="eager")
    for key, tensor in stock.state_dict().items():
        if layout or "bias" in key:
            assert torch.equal(model.state_dict()[key].to(tensor.dtype), tensor) or key.endswith("A_log"), key
    hf.save_pretrained(model, tmp_path / "out", tokenizer=AutoTokenizer.from_pretrained(base))

    want, got = files_in(base), files_in(tmp_path / "out")
    assert got.keys() == want.keys() - set(NOT_CARRIED)
    assert json.loads(got["config.json"]) == json.loads(want["config.json"])
    assert [name for name in got if got[name] != want[name] and name != "model.safetensors"] == []
    want, got = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "out"))
    torch.testing.assert_close(got, want, rtol=0, atol=0)  # which compares names, shapes and dtypes too


def test_a_tokenizer_changes_only_where_it_was_changed(tmp_path):
    publish(base := tmp_path / "base", build("qwen3_moe"))
    (base / "special_tokens_map.json").write_text('{"eos_token": "<eos>"}')
    model, changed = hf.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    changed.eos_token, changed.chat_template = "<pad>", "new"
    hf.save_pretrained(model, out := tmp_path / "out", tokenizer=changed)
    assert json.loads((out / "tokenizer_config.json").read_text()) == OLD_TOKENIZER | {
        "eos_token": "<pad>",
        "chat_template": "new",
    }
    assert json.loads((out / "special_tokens_map.json").read_text()) == {"eos_token": "<pad>"}
    assert (out / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()

    changed.add_tokens(["<tool>"])
    hf.save_pretrained(model, out := tmp_path / "grown", tokenizer=changed)
    assert AutoTokenizer.from_pretrained(out)("<tool>").input_ids == changed("<tool>").input_ids
    assert not (out / "tokenizer.model").exists()  # it lacks the new token


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}])
def test_a_longer_rope_changes_in_every_spelling(tmp_path, scaling):
    build("qwen3_moe").save_pretrained(base := tmp_path / "base")
    written = {key: value for key, value in json.loads((base / "config.json").read_text()).items() if "rope" not in key}
    (base / "config.json").write_text(json.dumps(written | {"rope_theta": 1e4, "rope_scaling": scaling}))
    config = AutoConfig.from_pretrained(base)
    config.rope_parameters = YARN | {"rope_theta": 5e4}
    hf.save_pretrained(model := hf.from_pretrained(base, config=config), tmp_path / "out")
    out, ids = json.loads((tmp_path / "out/config.json").read_text()), batch(length=60)["input_ids"]
    assert (out["rope_theta"], out["rope_scaling"]) == (5e4, YARN | ({"type": "yarn"} if scaling else {}))
    assert relative_error(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, model(ids).logits) < 1e-5


BIAS = 7 + 0.0005 * torch.tensor([0, 1, 2, 7, 3, 6, 4, 5])  # one value in bf16


def loads_in_bf16(folder, options):
    model = hf.from_pretrained(folder, ep_size=2, **options).train()
    model(**batch()).loss.backward()
    update_balance(model)
    return [stats.load.nonzero().flatten().tolist() for stats in routing_stats(model).values()]


@pytest.mark.parametrize("architecture", slow_but(["ernie4_5_moe", "minimax_m2", "glm4_moe", "afmoe"], "ernie4_5_moe"))
def test_a_selection_bias_chooses_in_fp32_in_a_bf16_model(architecture, tmp_path):
    stock = tiny(architecture, **({"n_group": 1} if architecture == "glm4_moe" else {}))
    for key, tensor in stock.state_dict().items():
        if key.endswith(("correction_bias", "expert_bias", "gate.weight")):
            tensor.copy_(BIAS if key.endswith("bias") else 0)
    stock.save_pretrained(tmp_path)
    for options in ({"dtype": torch.bfloat16}, {"dtype": torch.float32, "compute_dtype": torch.bfloat16}):
        chosen = run_ranks(loads_in_bf16, 2, tmp_path, options)[0]
        assert chosen == [[3, 5]] * max(len(chosen), 1)


def test_a_files_header_is_parsed_once_however_many_tensors_it_has(tmp_path, monkeypatch):
    build("qwen3_moe").save_pretrained(tmp_path)
    opened, safe_open = [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "safe_open", lambda path, *args: opened.append(path) or safe_open(path, *args))
    hf.from_pretrained(tmp_path)
    assert len(opened) == 1
