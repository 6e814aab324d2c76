"""Expert parallelism under the DeepSpeed engine."""

from moe_layer.deepspeed.engine import initialize

__all__ = ["initialize"]
