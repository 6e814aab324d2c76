"""The `moe-layer` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moe_layer import __version__


class Command(NamedTuple):
    module: str  # imported only when the command runs
    summary: str


SUITES = {
    "block": Command("moe_layer.bench.suites.block", "the experts or the whole layer, beside the floor and the peers"),
    "loss": Command("moe_layer.bench.suites.loss", "linear_cross_entropy, beside its three GEMMs and the peers"),
    "dispatch": Command(
        "moe_layer.bench.suites.dispatch", "rows and bytes on the wire, and one rank's share of the work"
    ),
    "swap": Command("moe_layer.bench.suites.swap", "swapped transformers blocks beside the stock ones"),
    "lora": Command("moe_layer.bench.suites.lora", "a LoRA step of the experts, beside full training and PEFT"),
    "fp8": Command("moe_layer.bench.suites.fp8", "the block in FP8 beside bf16, over several micro-batches"),
    "host-memory": Command("moe_layer.bench.suites.host_memory", "host memory per rank while loading and exporting"),
    "job": Command("moe_layer.bench.suites.job", "one rank of a whole training job, through the trainer's own loop"),
}
COMMANDS = {
    "bench": Command(SUITES["block"].module, "measure speed, memory and accuracy"),
    "plan": Command("moe_layer.train.commands.plan", "say how a job would use its GPUs, and whether it fits"),
    "preview": Command("moe_layer.train.commands.preview", "print a job's data as the model will get it"),
    "tune": Command("moe_layer.bench.tune", "search for this GPU's best tiles, and save them"),
    "export": Command(
        "moe_layer.train.commands.export", "turn a training checkpoint into a transformers model or a PEFT adapter"
    ),
    "report": Command("moe_layer.train.commands.report", "draw the metrics of runs to a picture"),
    "dashboard": Command("moe_layer.train.monitor.dashboard", "create a wandb workspace for the trainer's metrics"),
}
_EXTRA_PACKAGES = (
    "transformers",
    "safetensors",
    "peft",
    "hydra",
    "omegaconf",
    "matplotlib",
    "rich",
    "wandb",
    "wandb_workspaces",
)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser, command, arguments = _choose(words)
    try:
        module = importlib.import_module(command.module)
        module.add_arguments(parser)
        status = module.run(parser.parse_intermixed_args(arguments))
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_PACKAGES:
            raise
        parser.exit(2, f"{parser.prog}: error: {error.name} is missing: pip install 'moe_layer[train]'\n")
    except (ValueError, OSError) as error:  # how the package reports bad input
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        return 130
    return status or 0


def _choose(words: list[str]) -> tuple[argparse.ArgumentParser, Command, list[str]]:
    """The command that the first words name, an empty parser for it, and the words left."""
    top = _parser("moe-layer", "Tools of the moe_layer package.", _listing("commands", COMMANDS))
    top.add_argument("--version", action="version", version=f"moe-layer {__version__}")
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="add --help to see its options")
    name, rest = top.parse_args(words[:1]).command, words[1:]
    if name != "bench":
        return _parser(f"moe-layer {name}", COMMANDS[name].summary), COMMANDS[name], rest
    if not rest or rest[0].startswith("-"):
        epilog = _listing("suites, as in `moe-layer bench SUITE --help` (block is the default)", SUITES)
        return _parser("moe-layer bench", SUITES["block"].summary, epilog), COMMANDS[name], rest
    if rest[0] not in SUITES:
        top.error(f"the suite must be one of {', '.join(SUITES)}, got {rest[0]!r}")
    return _parser(f"moe-layer bench {rest[0]}", SUITES[rest[0]].summary), SUITES[rest[0]], rest[1:]


def _parser(prog: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog, description=description, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def _listing(title: str, commands: Mapping[str, Command]) -> str:
    return "\n".join([f"{title}:", *(f"  {name:13}{command.summary}" for name, command in commands.items())])


if __name__ == "__main__":
    sys.exit(main())
