"""Sends the metrics to wandb. It never prompts, and a resumed job continues the same run."""

import json
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_layer.train.monitor import heat_map
from moe_layer.train.monitor.config import WandbConfig
from moe_layer.train.monitor.metrics_file import Record
from moe_layer.train.monitor.panels import EXPERT_LOAD

_ID_FILE = "wandb.json"
_SECONDS_TO_CONNECT = 20.0


def logged_in() -> bool:
    """Whether this machine has an account's key. Asks neither the user nor the server."""
    import wandb

    return wandb.setup().settings.mode == "online" and wandb.login(prompt=False, verify=False)


class WandbLog:
    def __init__(
        self, config: WandbConfig, run_dir: Path, run_config: dict[str, Any], resumed: bool, say: Callable[[str], None]
    ) -> None:
        import wandb

        def start(mode: str) -> Any:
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
                # Its console capture would take the terminal from the progress display.
                settings=wandb.Settings(console="off", silent=True, init_timeout=_SECONDS_TO_CONNECT),
            )

        run_id = _run_id(run_dir, resumed)
        self._run = None
        if config.mode == "online":
            try:
                if logged_in():
                    self._run = start("online")
                else:
                    say("wandb: no account is logged in (`wandb login`), or WANDB_MODE forbids going online")
            except (wandb.Error, TimeoutError) as error:
                say(f"wandb: cannot go online: {' '.join(str(error).split())}")
        if self._run is None:
            self._run = start("offline")
            say(f"wandb: logging offline; upload with `wandb sync {Path(self._run.dir).parent}`")
        else:
            say(f"wandb: {self._run.url}")
        self._next_step = self._run.starting_step  # the server has the steps before it, and refuses them again

    def write(self, record: Record) -> None:
        import wandb

        if record["step"] < self._next_step:
            return
        row = {}
        for key, value in record.items():
            if key == EXPERT_LOAD:
                caption = "Layers down, experts across. Blue: a quarter of the mean load or less. Red: four times it."
                row[key] = wandb.Image(heat_map.pixels(value), caption=caption)
            elif isinstance(value, list):
                row.update({f"{key}/{layer:02}": item for layer, item in enumerate(value)})
            elif key != "step":
                row[key] = value
        self._run.log(row, step=record["step"], commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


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
