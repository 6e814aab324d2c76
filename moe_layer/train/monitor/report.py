"""Draws the dashboard's panels for one run, or for several side by side, to a picture."""

import argparse
import os
from pathlib import Path

from moe_layer.train.monitor.history import read_run
from moe_layer.train.monitor.metrics_file import FILE_NAME
from moe_layer.train.monitor.plots import save_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=f"a run's folder, or its {FILE_NAME}")
    parser.add_argument(
        "-o", "--output", type=Path, help="a .png, .svg or .pdf file (default: report.png, in the folder of a lone run)"
    )


def run(args: argparse.Namespace) -> None:
    files = [path / FILE_NAME if path.is_dir() else path for path in args.runs]
    output = args.output or (files[0].parent if len(files) == 1 else Path()) / "report.png"
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--output must end in .png, .svg or .pdf, got {str(output)!r}")
    runs = [read_run(file, name) for file, name in zip(files, _names(files), strict=True)]
    output.parent.mkdir(parents=True, exist_ok=True)
    save_report(runs, output)
    print(output)


def _names(files: list[Path]) -> list[str]:
    """As much of each path as tells the runs apart."""
    paths = [file.absolute().parent if file.name == FILE_NAME else file.absolute() for file in files]
    shared = os.path.commonpath([os.path.dirname(os.path.normpath(path)) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]
