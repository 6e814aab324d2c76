"""What programs and command lines can rely on, as plain data. It reads the release and today's code alike."""

import argparse
import contextlib
import importlib
import inspect
import json
from dataclasses import asdict
from pathlib import Path
from unittest import mock

from moe_layer import cli
from moe_layer.train.settings.config import Config

EXPORTING = ("moe_layer", "moe_layer.hf", "moe_layer.lora", "moe_layer.parallel")  # all of their `__all__` is public
ALSO_PUBLIC = {  # what the docs name, and what the public functions take and return
    "moe_layer.balance": "RoutingStats",
    "moe_layer.deepspeed": "initialize",
    "moe_layer.dispatcher": "Dispatcher LocalDispatcher Transfer",
    "moe_layer.kernels.spec": "Adapter Permutation",
    "moe_layer.parallel.dispatch.all_to_all": "AllToAllDispatcher",
    "moe_layer.parallel.dispatch.traffic": "TrafficMeter",
    "moe_layer.parallel.wire": "GroupWire Wire",
}


def released():
    return json.loads(Path(__file__).with_name("surface.json").read_text())


def resolve(name):
    module, _, attribute = name.partition(":")
    found = importlib.import_module(module)
    for part in attribute.split("."):
        found = getattr(found, part)
    return found


def public_names():
    """Each under the package that exports it and under the module that defines it, and then its methods."""
    names = [f"{module}:{name}" for module in EXPORTING for name in importlib.import_module(module).__all__]
    names += [f"{module}:{name}" for module, listed in ALSO_PUBLIC.items() for name in listed.split()]
    homes = {f"{resolve(name).__module__}:{resolve(name).__name__}" for name in names}
    classes = {home: resolve(home) for home in homes if inspect.isclass(resolve(home))}
    members = {f"{home}.{name}" for home, kind in classes.items() for name in vars(kind) if not name.startswith("_")}
    return sorted({*names, *homes, *members})


def parameters(name):
    """[name, kind, default] for each parameter, or None for what cannot be called."""
    if not callable(found := resolve(name)):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(found).parameters.values()
    ]


def config_keys():
    return [f"{section}.{key}" for section, values in asdict(Config()).items() for key in values]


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
