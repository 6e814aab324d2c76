"""The `wandb.*` settings, and what TensorBoard needs."""

import importlib.util
from dataclasses import dataclass, field

from moe_layer.core.checks import require_one_of

_OFF = ("off", "disabled", "False")  # "disabled" is wandb's word, and YAML reads a bare `off` as False


@dataclass(frozen=True)
class WandbConfig:
    mode: str = "off"  # "off", "offline" or "online"
    project: str = "moe_layer"
    entity: str | None = None
    name: str | None = None  # None: the name of the run's folder
    group: str | None = None
    tags: list[str] = field(default_factory=list)

    @property
    def enabled(self) -> bool:
        return str(self.mode) not in _OFF

    def check(self) -> None:
        if self.enabled:
            require_one_of("wandb.mode", self.mode, ("off", "offline", "online"))
            if importlib.util.find_spec("wandb") is None:
                raise ValueError(f"wandb.mode={self.mode} needs wandb: run `pip install wandb`, or set wandb.mode=off")


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise ValueError("run.tensorboard=true needs TensorBoard: run `pip install tensorboard`")
