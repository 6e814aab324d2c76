"""What a message tells the user to add works when it is pasted, and `plan` refuses whatever the job refuses."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import moe_layer
from moe_layer.cli import main
from moe_layer.core.constraints import check_fields
from moe_layer.train.settings.command import setting_of
from moe_layer.train.settings.config import DEFAULTS, Config, changed
from moe_layer.train.settings.files import CONF
from tests.train.jobs import Job, needs_deepspeed

slow = pytest.mark.slow
_ARGUMENT = r"(?:'[a-z_.]+=[^']*'|[a-z_.]+=\S*[^\s.,;:])"
_REMEDY = re.compile(rf"(?:add|add for example|go on with|with|preset:|as in|set) ({_ARGUMENT}(?: {_ARGUMENT})*)")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A working directory with one finished run, in the folder that its settings name."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        unnamed_job().run()
    return folder


@pytest.fixture
def job(home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    return unnamed_job()


def unnamed_job():
    job = Job(Path("unused"), "model.config.num_hidden_layers=1")
    job.settings = tuple(setting for setting in job.settings if not setting.startswith("run.dir="))
    return job


def first_run():
    return min(Path("runs").iterdir(), key=lambda path: len(path.name))


def edit_the_text():
    Path("text.txt").write_text(Path("text.txt").read_text() + "\nOne more line.")


def rename_the_run():
    first_run().rename("my run [é]")


def put_a_file_in_the_way():
    Path("notes").mkdir()
    Path("notes/config.yaml").write_text("mine")


def pretrain_its_architecture():
    unnamed_job().run(f"model={first_run()}", "model.pretrained=false", "run.dir=again")


def write_in_another_encoding():
    Path("text.txt").write_bytes(Path("text.txt").read_text().encode("ascii", "replace") + b"caf\xe9 au lait")


GOES_ON, BRANCHES, STARTS, TAKES_WEIGHTS = "Resuming from", "Branching from", "Writing to", "Only the weights"
# What is typed, what else has happened, and what each remedy of the message must lead to.
TROUBLES = [
    ("", None, [GOES_ON]),
    pytest.param("run.dir=RUN train.epochs=0.01 train.steps=", None, [GOES_ON], marks=slow),
    ("run.dir=RUN train.steps=4 train.seq_len=16 optimizer.lr=0.1", edit_the_text, [BRANCHES, GOES_ON]),
    pytest.param("'run.dir=my run [é]' train.steps=4 train.seed=1", rename_the_run, [BRANCHES, GOES_ON], marks=slow),
    ("run.dir=RUN optimizer.precision=lean", None, [TAKES_WEIGHTS]),
    pytest.param("run.dir=RUN engine=deepspeed", None, [TAKES_WEIGHTS], marks=[slow, needs_deepspeed]),
    pytest.param("run.dir=RUN moe.num_experts=8", None, [STARTS], marks=slow),
    pytest.param("run.dir=RUN model=tiny-llama4", None, [STARTS], marks=slow),
    pytest.param("run.dir=RUN lora=experts", None, [STARTS], marks=slow),
    pytest.param("run.dir=RUN run.branch_from=RUN train.steps=4", None, [BRANCHES], marks=slow),
    pytest.param("run.branch_from=RUN", None, [BRANCHES], marks=slow),
    pytest.param("run.branch_from=RUN train.steps=4", edit_the_text, [BRANCHES], marks=slow),
    pytest.param("run.branch_from=RUN optimizer.precision=lean", None, [TAKES_WEIGHTS], marks=slow),
    pytest.param("run.branch_from=RUN moe.num_experts=8", None, [STARTS], marks=slow),
    pytest.param(
        "run.dir=again model=RUN model.pretrained=false optimizer.name=muon",
        pretrain_its_architecture,
        [TAKES_WEIGHTS],
        marks=slow,
    ),
    pytest.param("train.seed=1", write_in_another_encoding, [STARTS], marks=slow),
    pytest.param("train.seed=1 data.mix.a.path=text.txt", None, [STARTS], marks=slow),
    pytest.param(
        "train.seed=1 model.quantize=nf4 model.config.hidden_size=64 moe.intermediate_size=64",
        None,
        [STARTS],
        marks=slow,
    ),
    pytest.param("run.dir=notes", put_a_file_in_the_way, [STARTS], marks=slow),
    pytest.param("model.config.vocab_size=2000", None, [STARTS], marks=slow),
    pytest.param("train.seed=1 train.recompute=most train.activation_checkpointing=true", None, [STARTS], marks=slow),
    pytest.param("train.seed=1 train.epochs=1", None, [STARTS], marks=slow),
    pytest.param("train.steps=0 data.eval_fraction=0", None, ["Held-out loss"], marks=slow),
    pytest.param("train.seed=1 train.samples=[a] train.sample_tokens=2", None, [STARTS], marks=slow),
    pytest.param("train.seed=1 lora.alpha=4", None, [STARTS], marks=slow),
    pytest.param("train.seed=1 engine.zero_stage=2", None, [STARTS], marks=[slow, needs_deepspeed]),
    pytest.param("train.seed=1 engine=deepspeed optimizer.precision=lean", None, [STARTS], marks=slow),
]


@pytest.mark.parametrize(("typed", "event", "outcomes"), TROUBLES)
def test_every_remedy_works_when_it_is_pasted(job, typed, event, outcomes):
    words = shlex.split(typed.replace("RUN", str(first_run())))
    dropped = tuple(word for word in words if word.endswith("="))  # KEY= stands for leaving the key out
    job.settings = tuple(word for word in (*job.settings, *words) if not word.startswith(dropped))
    if event:
        event()
    message = job.launch(hydra="epochs" in typed or "é" in typed)[0].output.splitlines()[-1]
    remedies = _REMEDY.findall(message)
    assert len(remedies) == len(outcomes), message
    for remedy, outcome in zip(remedies, outcomes, strict=True):
        assert outcome in job.run(*shlex.split(remedy), hydra=True)[0].output, remedy
    if "optimizer.lr=0.1" in words:
        assert Job(first_run()).config()["optimizer"]["lr"] == 0.1


def test_keys_that_say_how_to_go_on_find_the_same_run(job):
    how = "checkpoint.allow_changes=[data] checkpoint.keep=9 train.micro_batch_size=1 train.recompute=all"
    assert f"{first_run()} is already at step 3" in job.run(*how.split(), "parallel.ep=2", ranks=2)[0].output
    assert "Name the run that you mean" in job.error("optimizer.lr=1", "checkpoint.allow_changes=[optimizer.lr]")
    assert len(list(Path("runs").iterdir())) == 1


def settings_in_messages():
    """Each KEY=VALUE that is spelt out in a string of the trainer, docstrings included."""
    pattern = re.compile(rf"(?<![\w.`(-])((?:{'|'.join(vars(Config()))})(?:\.[\w.]+)?)=([\w.-]*\w)?")
    for file in Path(moe_layer.__file__).with_name("train").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield from pattern.findall(node.value)


def test_every_setting_that_a_message_names_exists_and_takes_that_value():
    found = set(settings_in_messages())
    assert ("checkpoint.require_room", "false") in found
    for key, value in found:
        is_example = not value or value.isupper()
        if "." not in key:
            assert is_example or (CONF / key / f"{value}.yaml").exists(), key
            continue
        assert setting_of(key) in DEFAULTS, key
        if not is_example and "e-" not in value:  # YAML takes 1e-3 for text
            check_fields(getattr(changed(Config(), {key: yaml.safe_load(value)}), key.split(".")[0]), key)


REFUSED = [
    "lora.alpha=4",
    "data.path=nowhere.txt",
    "run.dir=RUN optimizer.lr=0.5 train.steps=4",
    "moe.score=sigmoid checkpoint.exportable=true",
    *(
        pytest.param(line, marks=slow)
        for line in [
            "train.global_batch_size=0",
            "train.global_batch_size=4000",
            "parallel.rebalance_every=5",
            "moe.top_k=5",
            "moe.num_groups=3",
            "moe.fp8=true lora=experts",
            "moe.backend=nowhere",
            "model.quantize=nf4",
            "model.config.vocab_size=2000",
            "model.config.vocab_size=100",
            "model.config.hiden_size=8",
            "lora=experts lora.modules=[nowhere]",
            "lora.adapter=nowhere",
            "lora=experts lora.experts=false",
            "data.tokenizer=./nowhere",
            "train.steps=0 data.eval_fraction=0",
            "train.freeze=[nowhere]",
            "optimizer.groups.nowhere.lr=1",
            "run.dir=text.txt",
            "run.dir=RUN moe.num_experts=8",
            "run.branch_from=nowhere",
            "run.branch_from=RUN",
        ]
    ),
    pytest.param("engine=deepspeed engine.zero_stage=3", marks=[slow, needs_deepspeed]),
    pytest.param("engine=deepspeed engine.config.gradient_clipping=1", marks=[slow, needs_deepspeed]),
]


@pytest.mark.parametrize("typed", REFUSED)
def test_plan_refuses_what_the_job_refuses_and_in_its_words(job, typed, capsys):
    words = typed.replace("RUN", str(first_run())).split()
    words += [] if "RUN" in typed else ["train.seed=1"]
    reason = job.error(*words).removeprefix("error: ")
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *job.settings, *words])
    assert reason in " ".join(capsys.readouterr().err.split())
