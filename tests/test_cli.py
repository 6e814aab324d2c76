import argparse
import importlib
import subprocess
import sys
import types

import pytest

from moe_layer import __version__, cli


@pytest.fixture
def command(monkeypatch):
    """A module that stands in for `tune` and for every suite, and notes how it was called."""
    module = types.ModuleType("stand_in")
    module.calls = []
    module.add_arguments = lambda parser: (parser.add_argument("--size", type=int), module.calls.append(parser.prog))
    module.run = lambda args: module.calls.append(args.size)
    monkeypatch.setitem(sys.modules, "stand_in", module)
    for table in (cli.COMMANDS, cli.SUITES):
        for name in table:
            monkeypatch.setitem(table, name, cli.Command("stand_in", "a stand-in"))
    return module


def exit_of(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments)
    return stop.value.code, "".join(capsys.readouterr())


@pytest.mark.parametrize("words", ["tune", "bench", "bench block", "bench host-memory"])
def test_the_options_reach_the_command(command, words):
    assert cli.main([*words.split(), "--size", "3"]) == 0
    assert command.calls == [f"moe-layer {words}", 3]


def test_the_commands_status_is_the_exit_status(command):
    command.run = lambda args: 1
    assert cli.main(["bench"]) == 1


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("size must be 100%"), "size must be 100%"),
        (FileNotFoundError(2, "No such file", "x.json"), "[Errno 2] No such file: 'x.json'"),
        (ModuleNotFoundError(name="matplotlib"), "matplotlib is missing: pip install 'moe_layer[train]'"),
    ],
)
def test_bad_input_is_one_line(command, capsys, error, message):
    def fail(args):
        raise error

    command.run = fail
    assert exit_of(["tune"], capsys) == (2, f"moe-layer tune: error: {message}\n")


def test_a_fault_keeps_its_traceback(command):
    command.run = lambda args: importlib.import_module("moe_layer.no_such_module")
    with pytest.raises(ModuleNotFoundError):
        cli.main(["tune"])


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--help"], 0, cli.COMMANDS),
        (["bench", "--help"], 0, [*cli.SUITES, "--size"]),
        (["--version"], 0, [__version__]),
        ([], 2, ["COMMAND"]),
        (["bnech"], 2, ["bnech", *cli.COMMANDS]),
        (["bench", "blok"], 2, ["blok", *cli.SUITES]),
    ],
)
def test_help_and_mistakes_list_the_choices(command, capsys, arguments, status, words):
    code, text = exit_of(arguments, capsys)
    assert code == status
    assert [word for word in words if word not in text] == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sorted({command.module for command in (*cli.COMMANDS.values(), *cli.SUITES.values())}))
def test_every_command_has_help_and_a_body(name):
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name.startswith("moe_layer"):
            raise
        pytest.skip(f"needs {error.name}")
    parser = argparse.ArgumentParser()
    module.add_arguments(parser)
    assert parser.format_help().count("--") > 1
    assert callable(module.run)


@pytest.mark.slow
def test_runs_as_a_module_and_loads_no_command_for_its_help():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "moe_layer.cli", "--help"], capture_output=True, text=True
    )
    assert (run.returncode, "bench" in run.stdout) == (0, True)
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert loaded & {"torch", "transformers", "hydra", "wandb", "matplotlib", "moe_layer.bench"} == {"torch"}
