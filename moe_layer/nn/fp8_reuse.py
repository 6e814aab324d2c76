"""`reuse_fp8_weights`: quantising once for all micro-batches of a step."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from moe_layer.core.checks import require
from moe_layer.nn.experts import Experts
from moe_layer.ops.fp8_cache import WeightCache


@contextmanager
def reuse_fp8_weights(model: nn.Module) -> Iterator[None]:
    """Within the block, FP8 experts quantise their weights once instead of at every forward.

    The copies end with the block, and sooner at any optimizer's step, a load or an in-place change. Only writes that
    torch does not track, as through `.data`, must wait until the block is over.
    """
    require(isinstance(model, nn.Module), "model", "a torch.nn.Module", type(model))
    stacks = (module for module in model.modules() if isinstance(module, Experts))
    caches = {experts: WeightCache(experts) for experts in stacks if experts.config.fp8 and experts.fp8_cache is None}

    def clear(*_: object) -> None:
        for cache in caches.values():
            cache.clear()

    hook = register_optimizer_step_post_hook(clear)  # fused optimizers and DeepSpeed leave no trace on a parameter
    try:
        for experts, cache in caches.items():
            experts.fp8_cache = cache
        yield
    finally:
        hook.remove()
        for experts in caches:
            del experts.fp8_cache
