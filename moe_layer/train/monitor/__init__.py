"""Shows what a run is doing: timers, `metrics.jsonl`, wandb, the terminal, and the dashboards."""

from moe_layer.train.monitor.config import WandbConfig
from moe_layer.train.monitor.monitor import Monitor

__all__ = ["Monitor", "WandbConfig"]
