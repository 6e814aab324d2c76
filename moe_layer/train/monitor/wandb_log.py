"""Sends the metrics to wandb. It never prompts, and a resumed job continues the same run."""

import html
import json
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import wandb

from moe_layer.metrics.record import EXPERT_LOAD, Record, scalars
from moe_layer.train.console import note, one_line
from moe_layer.train.monitor import heat_map
from moe_layer.train.monitor.config import WandbConfig
from moe_layer.train.monitor.metrics_file import FILE_NAME, Sample

_ID_FILE = "wandb.json"
_SECONDS_TO_CONNECT = 20.0
_SECONDS_TO_FINISH = 120.0


def logged_in() -> bool:
    """Whether this machine has an account's key. Asks neither the user nor the server."""
    return wandb.setup().settings.mode == "online" and wandb.login(prompt=False, verify=False)


class WandbLog:
    """A fault of wandb's is reported and ends the logging, not the job."""

    def __init__(self, config: WandbConfig, run_dir: Path, run_config: dict[str, Any], *, resumed: bool) -> None:
        def start(mode: Literal["online", "offline"]) -> Any:
            return wandb.init(
                mode=mode,
                id=run_id,
                resume="allow" if mode == "online" else None,
                dir=run_dir,
                project=config.project,
                entity=config.entity,
                name=config.name or run_dir.resolve().name,
                group=config.group,
                tags=list(config.tags) or None,
                config=run_config,
                allow_val_change=True,  # a resumed job may have more steps, or other ranks
                reinit="create_new",
                settings=wandb.Settings(
                    console="off",  # its capture would take the terminal from the progress display
                    silent=True,
                    init_timeout=_SECONDS_TO_CONNECT,
                    finish_timeout=_SECONDS_TO_FINISH,
                ),
            )

        run_id = _run_id(run_dir, resumed)
        self._run = None
        if config.mode == "online":
            try:
                if logged_in():
                    self._run = start("online")
                    note(f"wandb: {self._run.url}")
                    return
                note("wandb: no account is logged in (`wandb login`), or WANDB_MODE forbids going online")
            except (wandb.Error, TimeoutError) as error:
                note(f"wandb: cannot go online: {one_line(error)}")
                _abandon_attempt()
        try:
            self._run = start("offline")
        except wandb.Error as error:
            raise ValueError(f"wandb refuses the wandb.* settings: {one_line(error)}") from None
        note(f"wandb: logging offline; upload with `wandb sync {Path(self._run.dir).parent}`")

    def write(self, record: Record, samples: list[Sample]) -> None:
        """After a resume, wandb ignores the steps that it already has."""
        if self._run is not None:
            with self._giving_up_on_faults():
                self._run.log(_row(record, samples), step=record["step"], commit=True)

    def close(self, failed: bool) -> None:
        if self._run is not None:
            with self._giving_up_on_faults():
                self._run.finish(exit_code=int(failed))

    @contextmanager
    def _giving_up_on_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # when its service process dies, the kinds are private
            note(f"wandb: stopped working ({one_line(error)}); {FILE_NAME} has every step")
            self._run = None


def _abandon_attempt() -> None:
    """A failed start still holds the run's id. wandb then waits for its service process, which may never end."""
    teardown = threading.Thread(target=wandb.teardown, daemon=True)
    teardown.start()
    teardown.join(_SECONDS_TO_CONNECT)


def _row(record: Record, samples: list[Sample]) -> Record:
    row: Record = scalars(record)
    del row["step"]
    if EXPERT_LOAD in record:
        caption = "Layers down, experts across. Blue: a quarter of the mean load or less. Red: four times it."
        row[EXPERT_LOAD] = wandb.Image(heat_map.pixels(record[EXPERT_LOAD]), caption=caption)
    if samples:  # not as a wandb.Table, which would wait for the server and make an artifact each time
        texts = (
            f"<pre><b>{html.escape(prompt)}</b>\n{html.escape(completion)}</pre>" for prompt, completion in samples
        )
        row["samples"] = wandb.Html("<hr>".join(texts), data_is_not_path=True)
    return row


def _run_id(run_dir: Path, resumed: bool) -> str:
    path = run_dir / _ID_FILE
    if resumed and path.exists():
        try:
            return json.loads(path.read_text())["id"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is damaged; delete it to go on in a new wandb run") from None
    run_id = secrets.token_hex(4)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"format_version": 1, "id": run_id}))
    partial.replace(path)
    return run_id
