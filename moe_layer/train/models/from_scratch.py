"""The parts of some families that only their published checkpoints fill, for a model that starts at random."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def without_prediction_layers(config: Any, typed: dict[str, Any]) -> None:
    """transformers builds no layer for multi-token prediction, so the config of a new model must not promise any."""
    text = config.get_text_config()
    for name in _PREDICTION_LAYERS:
        if typed.get(name):
            raise ValueError(
                f"model.config.{name}={typed[name]} would add nothing, since transformers builds no layers for "
                "multi-token prediction: leave it out"
            )
        if getattr(text, name, None):
            setattr(text, name, 0)


def draw_hash_tables(model: nn.Module, seed: int) -> None:
    """DeepSeek-V4's first layers route by a table from token to experts, which transformers fills with zeros.

    Here each token gets distinct experts, and each expert the same number of tokens, to within one.
    """
    generator = torch.Generator().manual_seed(seed)
    routers: list[Any] = [module for module in model.modules() if hasattr(module, "tid2eid")]
    for router in routers:
        (tokens, top_k), experts = router.tid2eid.shape, len(router.weight)
        # Consecutive places in a cycle through the experts are distinct.
        places = torch.arange(tokens * top_k).view(tokens, top_k) % experts
        table = torch.randperm(experts, generator=generator)[places]
        # Each round of as many tokens as experts gets its own order, so that experts meet in different company.
        for part in table.split(experts):
            part.copy_(torch.randperm(experts, generator=generator)[part])
        router.tid2eid = table[torch.randperm(tokens, generator=generator)].to(router.tid2eid.dtype)


def mend_initialisers(model: Any) -> None:
    """For a model on the meta device, whose `materialize` takes each module's nearest `_init_weights`."""
    for module in model.modules():
        if type(module).__name__ == "Ernie4_5_MoeTopKRouter":  # which transformers 5.17 leaves unset
            vars(module)["_init_weights"] = functools.partial(_draw_router, model._init_weights, model.config, module)
        elif type(module).__name__ == "Gemma4TextAttention":
            vars(module.q_norm)["_init_weights"] = _scale_queries


def _draw_router(stock: Callable[[nn.Module], None], config: Any, router: Any, module: Any) -> None:
    stock(module)
    if module is router:
        nn.init.normal_(module.weight, std=config.initializer_range)


def _scale_queries(norm: Any) -> None:
    """Gemma's attention leaves 1 / √D to its norms. From ones, softmax saturates and bf16's gradients are noise."""
    nn.init.constant_(norm.weight, len(norm.weight) ** -0.5)
