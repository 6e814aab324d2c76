"""Draws the dashboard's panels for one run to a picture, or compares several in a picture and a table."""

import argparse
import os
from pathlib import Path

from moe_layer.train.commands.comparison import differing_settings, table
from moe_layer.train.console import note
from moe_layer.train.monitor.history import read_run
from moe_layer.train.monitor.metrics_file import FILE_NAME
from moe_layer.train.monitor.plots import save_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    described = f"a run's folder, its {FILE_NAME}, or a folder of runs such as a sweep's"
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=described)
    parser.add_argument(
        "-o", "--output", type=Path, help="a .png, .svg or .pdf file (default: report.png, in RUN if there is only one)"
    )


def run(args: argparse.Namespace) -> None:
    files = [file for path in args.runs for file in _metrics_files(path)]
    folder = args.runs[0] if args.runs[0].is_dir() else args.runs[0].parent
    output = args.output or (folder if len(args.runs) == 1 else Path()) / "report.png"
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--output must end in .png, .svg or .pdf, got {str(output)!r}")
    runs = [read_run(file, name) for file, name in zip(files, _names(files), strict=True)]
    if len(runs) > 1:
        print(*table(runs, differing_settings([file.parent for file in files])), sep="\n")
    output.parent.mkdir(parents=True, exist_ok=True)
    save_report(runs, output)
    print(output)


def _metrics_files(path: Path) -> list[Path]:
    """In a folder of runs, one that has not yet ended a step is named and left out."""
    if not path.is_dir():
        return [path]
    inside = [] if (path / FILE_NAME).exists() else sorted(path.glob(f"*/{FILE_NAME}"))
    started = [file for file in inside if file.stat().st_size]
    for file in sorted(set(inside) - set(started)):
        note(f"{file.parent} holds no steps yet, and is left out")
    return started or [path / FILE_NAME]


def _names(files: list[Path]) -> list[str]:
    """Returns as much of each path as tells the runs apart."""
    paths = [file.absolute().parent if file.name == FILE_NAME else file.absolute() for file in files]
    shared = os.path.commonpath([os.path.dirname(os.path.normpath(path)) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]
