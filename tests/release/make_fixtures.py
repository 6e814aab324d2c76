"""Made `surface.json` and `stored.tar.xz`. It runs on the release's code, never on today's:

git worktree add ../release 085fb3f && cp -r tests/release ../release/tests/
cd ../release && python -m tests.release.make_fixtures && cp tests/release/{*.json,*.xz} "$OLDPWD/tests/release"
"""

import contextlib
import io
import json
import os
import pkgutil
import pydoc_data.topics
import shutil
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from moe_layer.kernels.launch import Card
from moe_layer.kernels.tuning import store

import moe_layer
from moe_layer import cli
from moe_layer.kernels.gemm import Shape, Tile
from moe_layer.train.run.folder import folder_of
from moe_layer.train.settings.arguments import parse
from tests.release import commands, surface, user_code

HERE = Path(__file__).parent


def describe_surface():
    modules = [module.name for module in pkgutil.walk_packages(moe_layer.__path__, "moe_layer.")]
    return {
        "modules": [module for module in modules if not module.endswith("__main__")],
        "names": {name: surface.parameters(name) for name in surface.public_names()},
        "config_keys": surface.config_keys(),
        "presets": sorted(str(file.relative_to("conf")) for file in Path("conf").glob("*/*.yaml")),
        "options": {command: surface.options(command) for command in surface.commands()},
        "folders": {command: str(folder_of(parse(command.split()))) for command in commands.NAMED},
        "runs": {name: str(folder_of(parse(arguments.split()))) for name, (_, arguments) in commands.RUNS.items()},
    }


def make_runs(folders):
    Path("text.txt").write_text(pydoc_data.topics.topics["assignment"][:1500], encoding="utf-8")
    for name, folder in folders.items():
        commands.train(name)
        shutil.rmtree(f"{folder}/checkpoints/step-{commands.STEPS:08d}")
        for output, (run, *options) in commands.EXPORTS.items():
            if run == name:
                assert cli.main(["export", folder, f"exported/{output}", *options]) == 0
    for file in Path().rglob("*.json"):  # a LoRA run and its adapter record where their base was
        file.write_text(file.read_text("utf-8").replace(str(Path.cwd()), "/elsewhere"), "utf-8")


def make_pickles():
    def with_lora(model, **options):
        moe_layer.add_lora(model, 2, alpha=4, **options)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.3)  # B starts at zero, which would hide the adapter
        return model

    def swapped(family, **sizes):
        sizes |= {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 16, "num_hidden_layers": 1, "head_dim": 4}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
        sizes |= {"initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
        return moe_layer.hf.swap(model, aux_loss_weight=0.1)

    torch.manual_seed(0)
    x, ids = torch.randn(2, 5, 8), torch.randint(16, (2, 5))
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])}
    balanced = replace(user_code.CONFIG, aux_loss_weight=0.1, bias_update_rate=0.1, shared_intermediate_size=8)
    dispatched = moe_layer.MoELayer(user_code.CONFIG)
    dispatched.dispatcher = user_code.Doubling()
    qwen = {"num_experts": 4, "moe_intermediate_size": 8}
    models = {
        "layer": (moe_layer.MoELayer(replace(balanced, expert_bias=True)), x),
        "lora": (with_lora(moe_layer.MoELayer(user_code.CONFIG)), x),
        "dispatcher": (dispatched, x),
        "qwen2_moe": (swapped("qwen2_moe", **qwen, shared_expert_intermediate_size=8), batch),
        "qwen3_moe_lora": (with_lora(swapped("qwen3_moe", **qwen)), batch),
        "llama4": (swapped("llama4_text", num_local_experts=4, intermediate_size_mlp=8), batch),
    }
    Path("pickles").mkdir()
    for name, (model, inputs) in models.items():
        user_code.train_step(model, inputs)  # so that it holds whatever a used model does
        torch.save(model, f"pickles/{name}.pt")
        torch.save((inputs, user_code.train_step(model, inputs)), f"pickles/{name}.expected.pt")

    shapes = ((4, 16, 8), (4, 8, 8), (4, 2, 8), (4, 16, 2), (4, 2, 8), (4, 8, 2))
    up, down, *factors = (torch.randn(shape) for shape in shapes)
    weights, expert_ids = torch.rand(5, 4).topk(2)
    operands = (x[0], up, down, expert_ids, weights, *factors)
    torch.save((operands, user_code.adapted_experts(*operands)), "adapted_experts.pt")


def make_tuning_file():
    os.environ["MOE_LAYER_TUNING_DIR"] = "tuning"
    shape = Shape("linear", torch.bfloat16, 768, 2048, False, 0)
    winners = {
        ("triton", shape): Tile(64, 128, 64, 4, 3, "persistent", False, 2),
        ("hopper", shape): Tile(128, 128, 64, 4, 5, "pingpong", False, 16),
    }
    store.save(Card("H100", "cuda", 90, 132, 227 * 1024), winners)


def make_benchmark():
    arguments = "bench --contenders torch --rounds 2 --steps 1 --jobs 1 --json bench.json --csv bench.csv"
    with contextlib.redirect_stdout(io.StringIO()) as table:
        assert cli.main(arguments.split()) == 0
    Path("bench.txt").write_text(table.getvalue(), encoding="utf-8")


def anonymous(member):
    return None if member.name.endswith(".lock") else member.replace(uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    described = describe_surface()
    sections = [
        f" {json.dumps(name)}: {json.dumps(section)}"
        if isinstance(section, list)
        else f" {json.dumps(name)}: {{\n"
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        + "\n }"
        for name, section in described.items()
    ]
    (HERE / "surface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")  # an entry a line
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make_runs(described["runs"])
        make_pickles()
        make_tuning_file()
        make_benchmark()
        with tarfile.open(HERE / "stored.tar.xz", "w:xz") as archive:
            archive.add(".", filter=anonymous)
