"""Creates a wandb workspace with the throughput, routing and communication panels."""

import argparse

import wandb
from wandb_workspaces.reports.v2 import LinePlot, MediaBrowser
from wandb_workspaces.workspaces import Section, Workspace

from moe_layer.train.console import one_line
from moe_layer.train.monitor.config import WandbConfig
from moe_layer.train.monitor.panels import SECTIONS, Panel
from moe_layer.train.monitor.wandb_log import logged_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--project", default=WandbConfig.project, help="the runs' wandb.project (default: %(default)s)")
    parser.add_argument("--entity", help="the user or team that owns the project (default: your account's)")
    parser.add_argument("--name", default="MoE training", help="the workspace's name (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    try:
        if not logged_in():
            raise ValueError(
                "a workspace lives on a wandb server: run `wandb login`, and unset WANDB_MODE. "
                "`moe-layer report RUN` draws the same panels with no account"
            )
        if not (entity := args.entity or wandb.Api().default_entity):
            raise ValueError("your wandb account has no default entity: pass --entity")
        print(workspace(entity, args.project, args.name).save().url)
    except wandb.Error as error:
        raise ValueError(f"wandb did not save the workspace: {one_line(error)}") from None


def workspace(entity: str, project: str, name: str) -> Workspace:
    sections = [
        Section(name=title, panels=[_panel(panel) for panel in panels], is_open=True)
        for title, panels in SECTIONS.items()
    ]
    return Workspace(entity=entity, project=project, name=name, sections=sections)


def _panel(panel: Panel) -> LinePlot | MediaBrowser:
    keys = list(panel.metrics)
    if panel.kind == "heat map":
        return MediaBrowser(title=panel.title, media_keys=keys)
    if panel.kind == "layers":  # a pattern, so that one workspace fits models of any depth
        return LinePlot(title=panel.title, metric_regex=rf"^{keys[0]}/\d+$")
    if panel.kind == "sources":
        return LinePlot(title=panel.title, metric_regex=rf"^{keys[0]}/.+$")
    return LinePlot(title=panel.title, y=keys)
