"""The job's entry point."""

import gc
import os
import shlex
import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch

from moe_layer.train.errors import DivergedError, JobError, blaming_input
from moe_layer.train.launch.allocator import grow_in_place
from moe_layer.train.launch.world import Launch, World
from moe_layer.train.run.name import folder_of
from moe_layer.train.run.request import find_start, request_of
from moe_layer.train.settings.arguments import parse
from moe_layer.train.settings.command import Command
from moe_layer.train.settings.config import changed
from moe_layer.train.settings.sweep import sweep_in


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the job that `arguments` describe, and returns the exit status."""
    launch = Launch(may_restart=arguments is None)
    grow_in_place()
    try:
        commands = _commands(sys.argv[1:] if arguments is None else arguments)
        if not commands:
            return 0
        # Each job reads its folder again once it holds the lock. This finds mistakes before anything slow has begun.
        with blaming_input():
            first, *_ = (request_of(command, find_start(command), launch.size).config for command in commands)
        timeouts = timedelta(seconds=first.parallel.timeout), timedelta(seconds=first.parallel.start_timeout)
        with launch.join(first.train.device, *timeouts) as world:
            _run_in_turn(commands, world)
    except JobError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        launch.print_once("error: " + " ".join(str(error).split()))
        return 1
    return 0


def _commands(arguments: Sequence[str]) -> list[Command]:
    """One for each run of a sweep, with a folder inside the sweep's. None if the arguments only print something."""
    sweep = sweep_in(arguments)
    if (shared := parse(arguments if sweep is None else sweep.shared)) is None:
        return []
    if sweep is None:
        return [shared]
    commands = []
    for name, own in sweep.runs.items():
        command = parse([*sweep.shared, *own])
        assert command is not None
        folder = Path(command.config.run.dir or f"{folder_of(shared)}-sweep", name)
        commands.append(Command(changed(command.config, {"run.dir": str(folder)}), command.typed, command.presets))
    return commands


def _run_in_turn(commands: list[Command], world: World) -> None:
    """A run of a sweep that diverges is a result like any other, so the rest go on."""
    from moe_layer.train.job import run  # This takes seconds, so it waits until the settings are known to be right.

    if len(commands) == 1:
        run(commands[0], world)
        return
    folders, diverged = [str(command.config.run.dir) for command in commands], []
    for number, (command, folder) in enumerate(zip(commands, folders, strict=True), 1):
        _say(f"Run {number} of {len(commands)}: {folder}", world)
        with world.one_run():
            try:
                if not run(command, world):
                    return
            except DivergedError as error:
                _say(f"{folder} has diverged: {error}", world)
                diverged.append(folder)
        torch.compiler.reset()
        gc.collect()  # FSDP2's cycles would keep the last model's memory.
        torch.cuda.empty_cache()
    sweep_folders = {str(Path(folder).parent) for folder in folders}
    _say(f"To compare the runs: moe-layer report {shlex.join(sorted(sweep_folders))}", world)
    if diverged:
        raise JobError(f"{len(diverged)} of {len(commands)} runs diverged: {', '.join(diverged)}")


def _say(line: str, world: World) -> None:
    if world.rank == 0:
        print(line, flush=True)
