"""Made `f6b884c.json` and `f6b884c.tar.xz`. It runs on that release's code, never on today's:

git worktree add ../release f6b884c && cp -r tests/release ../release/tests/
cd ../release && python -m tests.release.make_fixtures && cp tests/release/f6b884c.* "$OLDPWD/tests/release"
"""

import contextlib
import json
import pydoc_data.topics
import shutil
import tarfile
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch
import transformers
from moe_layer.train.arguments import parse
from moe_layer.train.config import Config
from moe_layer.train.run_name import folder_of

import moe_layer
from moe_layer import cli
from tests.ranks import run_ranks
from tests.release import commands, surface, user_code

HERE, RELEASE = Path(__file__).parent, "f6b884c"
RUNS = commands.RUNS[RELEASE]


def describe_surface():
    kept_commands = [command for command in surface.commands() if command != "bench train-step"]
    return {
        "names": {name: surface.parameters(name) for name in surface.public_names()},
        "config_keys": [f"{section}.{key}" for section, values in asdict(Config()).items() for key in values],
        "presets": sorted(str(file.relative_to("conf")) for file in Path("conf").glob("*/*.yaml")),
        "options": {command: surface.options(command) for command in kept_commands},
        "folders": {command: str(folder_of(parse(command.split()))) for command in commands.NAMED},
        "runs": {name: str(folder_of(parse(arguments.split()))) for name, (_, arguments) in RUNS.items()},
    }


def make_runs(folders):
    Path("text.txt").write_text(pydoc_data.topics.topics["assignment"][:1500], encoding="utf-8")
    turns = [(f"{n} + {n}?", f"It is {2 * n}." + " Yes." * (n % 13)) for n in range(40)]  # some are longer than a row
    chats = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns]
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    commands.train(1, commands.WIDE_BASE)
    assert cli.main(["export", "wide", "exported/wide", "--dtype", "bfloat16"]) == 0
    shutil.rmtree("wide")
    for name, folder in folders.items():
        commands.train(*RUNS[name])
        shutil.rmtree(f"{folder}/checkpoints/step-{commands.STEPS:08d}")
        for output, (run, *options) in commands.EXPORTS[RELEASE].items():
            if run == name:
                assert cli.main(["export", folder, f"exported/{output}", *options]) == 0


def make_trainer_checkpoints():
    for name, (ranks, adapted) in user_code.TRAINER_RUNS.items():
        weights, *_ = run_ranks(user_code.under_trainer, ranks, f"trainer/{name}", adapted)
        shutil.rmtree(f"trainer/{name}/checkpoint-4")
        torch.save(weights, f"trainer/{name}.expected.pt")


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
    packed = moe_layer.hf.from_pretrained("exported/wide", quantize="nf4", lora={"rank": 2})
    models = {
        "layer": (moe_layer.MoELayer(replace(balanced, expert_bias=True)), x),
        "lora": (with_lora(moe_layer.MoELayer(user_code.CONFIG)), x),
        "dispatcher": (dispatched, x),
        "qwen2_moe": (swapped("qwen2_moe", **qwen, shared_expert_intermediate_size=8), batch),
        "qwen3_moe_lora": (with_lora(swapped("qwen3_moe", **qwen)), batch),
        "llama4": (swapped("llama4_text", num_local_experts=4, intermediate_size_mlp=8), batch),
        "nf4": (packed, batch),
    }
    Path("pickles").mkdir()
    for name, (model, inputs) in models.items():
        user_code.train_step(model, inputs)  # so that it holds whatever a used model does
        torch.save(model, f"pickles/{name}.pt")
        torch.save((inputs, user_code.train_step(model, inputs)), f"pickles/{name}.expected.pt")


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
    (HERE / f"{RELEASE}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")  # an entry a line
    # Checkpoints record where their base was, under checksums, so the folder has a name that says nothing.
    with tempfile.TemporaryDirectory(prefix="elsewhere-") as folder, contextlib.chdir(folder):
        make_runs(described["runs"])
        make_pickles()
        make_trainer_checkpoints()
        with tarfile.open(HERE / f"{RELEASE}.tar.xz", "w:xz") as archive:
            archive.add(".", filter=anonymous)
