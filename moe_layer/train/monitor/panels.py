"""The dashboard, as data. The wandb workspace and the report's picture both draw this one table."""

from dataclasses import dataclass
from typing import Literal

from moe_layer.metrics.record import EXPERT_LOAD

SOURCE_EVAL_LOSS, SOURCE_EPOCH = "source_eval_loss", "source_epoch"  # each is followed by /NAME


@dataclass(frozen=True)
class Panel:
    title: str
    metrics: dict[str, str]  # key in metrics.jsonl: label
    # "layers": the metric is a list with a value for each layer. "heat map": a list of lists, layer × expert.
    # "sources": there is a metric KEY/NAME for each source of a mix.
    kind: Literal["lines", "dots", "layers", "heat map", "sources"] = "lines"
    share: bool = False  # the values lie between 0 and 1
    from_zero: bool = True  # False where the changes matter more than the size


SECTIONS = {
    "Training": (
        Panel("Loss", {"loss": "training", "eval_loss": "held out"}, from_zero=False),
        Panel("Learning rate", {"lr": "learning rate"}),
        Panel("Gradient norm", {"grad_norm": "gradient norm"}),
        Panel("Load loss (1 when balanced)", {"routing/load_loss": "load loss"}, from_zero=False),
        Panel("Router z-loss", {"routing/z_loss": "z-loss"}),
    ),
    "Sources of the mix": (
        Panel("Held-out loss by source", {SOURCE_EVAL_LOSS: "held out"}, "sources", from_zero=False),
        Panel("Epochs by source", {SOURCE_EPOCH: "epochs"}, "sources"),
    ),
    "Throughput": (
        Panel("Tokens/s", {"tokens_per_s": "all ranks", "tokens_per_s_per_gpu": "per rank"}),
        Panel("TFLOP/s per rank", {"tflops_per_gpu": "TFLOP/s"}),
        Panel("MFU", {"mfu": "MFU"}, share=True),
        Panel(
            "Step time (ms)",
            {f"time/{part}_ms": part for part in ("step", "data", "forward", "backward", "optimizer")}
            | {"time/forward_backward_ms": "both passes"},
        ),
        Panel("Peak memory (GiB)", {"peak_memory_gib": "peak memory"}),
    ),
    "Routing health": (
        Panel("Imbalance (busiest / mean)", {"layer_imbalance": "imbalance"}, "layers", from_zero=False),
        Panel("Dead experts", {"layer_dead_experts": "dead experts"}, "layers"),
        Panel("Router entropy (nats)", {"layer_entropy": "entropy"}, "layers", from_zero=False),
        Panel("Dropped pairs", {"layer_dropped": "dropped"}, "layers", share=True),
        Panel("Expert load / mean", {EXPERT_LOAD: "load"}, "heat map"),
    ),
    "Communication": (
        Panel("Dispatch time (ms)", {"comm/dispatch_ms": "dispatch", "comm/exposed_ms": "exposed exchange"}),
        Panel("Dispatch bytes per rank", {"comm/dispatch_bytes": "bytes"}),
        Panel("Slowest rank's lag (ms)", {"comm/lag_ms": "lag"}),
        Panel("Slowest rank", {"comm/slowest_rank": "rank"}, "dots"),
    ),
    "Balance of the ranks": (
        Panel(
            "Busiest rank / mean",
            {"comm/rank_imbalance": "layers' mean", "comm/rank_imbalance_max": "worst layer"},
            from_zero=False,
        ),
        Panel("Busiest rank / mean, by layer", {"layer_rank_imbalance": "load"}, "layers", from_zero=False),
        Panel("Experts moved", {"rebalance/experts_moved": "experts"}, "dots"),
        Panel(
            "Moved layers: busiest / mean",
            {"rebalance/before": "before", "rebalance/after": "after"},
            "dots",
            from_zero=False,
        ),
        Panel("Rebalancing time (ms)", {"time/rebalance_ms": "rebalancing"}, "dots"),
    ),
}
