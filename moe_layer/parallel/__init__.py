"""Expert parallelism: dispatch by all-to-all, sharding with FSDP2, the gradient norm, and rebalancing."""

from moe_layer.parallel.clip import clip_grad_norm_
from moe_layer.parallel.dispatch.traffic import DispatchStats, dispatch_stats
from moe_layer.parallel.fsdp import parallelize
from moe_layer.parallel.materialize import materialize
from moe_layer.parallel.placement import global_state_dict, local_part
from moe_layer.parallel.rebalancing.rebalance import rebalance

__all__ = [
    "DispatchStats",
    "clip_grad_norm_",
    "dispatch_stats",
    "global_state_dict",
    "local_part",
    "materialize",
    "parallelize",
    "rebalance",
]
