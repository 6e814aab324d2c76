"""What programs and command lines can rely on, as plain data. It reads the release and today's code alike."""

import argparse
import contextlib
import importlib
import inspect
import json
from pathlib import Path
from unittest import mock

from moe_layer import cli

EXPORTING = ("moe_layer", "moe_layer.hf")  # all of their `__all__` is public
ALSO_DOCUMENTED = {
    "moe_layer.deepspeed": "initialize",
    "moe_layer.dispatcher": "Dispatcher DrivingDispatcher",
    "moe_layer.lora": "load_adapter save_adapter",
    "moe_layer.parallel": "dispatch_stats global_state_dict local_part materialize rebalance",
    "moe_layer.parallel.wire": "Wire",
}


def released(release="f6b884c"):
    return json.loads(Path(__file__).with_name(f"{release}.json").read_text())


def resolve(name):
    module, _, attribute = name.partition(":")
    found = importlib.import_module(module)
    for part in attribute.split("."):
        found = getattr(found, part)
    return found


def public_names():
    """Those that the manual shows, and the public members of those that are classes."""
    names = [f"{module}:{name}" for module in EXPORTING for name in importlib.import_module(module).__all__]
    names += [f"{module}:{name}" for module, listed in ALSO_DOCUMENTED.items() for name in listed.split()]
    classes = [name for name in names if inspect.isclass(resolve(name))]
    members = [f"{name}.{member}" for name in classes for member in vars(resolve(name)) if not member.startswith("_")]
    return sorted([*names, *members])


def parameters(name):
    """[name, kind, default] for each parameter, or None for what cannot be called."""
    if not callable(found := resolve(name)):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(found).parameters.values()
    ]


def commands():
    return [*cli.COMMANDS, *(f"bench {suite}" for suite in cli.SUITES)]


def options(command):
    """For each flag and positional argument: its `nargs`, whether it is required, and its choices."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        cli.main([*command.split(), "--help"])
    return {
        name: {"nargs": action.nargs, "required": action.required, "choices": action.choices and list(action.choices)}
        for action in print_help.call_args.args[0]._actions
        for name in action.option_strings or [action.dest]
    }
