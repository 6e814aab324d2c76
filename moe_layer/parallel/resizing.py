"""transformers' `resize_token_embeddings` on a sharded model, whose new weights no engine would know of."""

import functools
from typing import Any

from torch import nn


def refuse_resizing(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "resize_token_embeddings"):
            vars(module)["resize_token_embeddings"] = functools.partial(_keep_the_size, module)


def _keep_the_size(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *_: Any, **__: Any
) -> Any:
    """Scripts often ask for the size that the model already has."""
    embeddings = model.get_input_embeddings()
    rows = len(embeddings.weight)
    wanted = rows if new_num_tokens is None else new_num_tokens
    wanted += -wanted % (pad_to_multiple_of or 1)
    if wanted != rows:
        raise ValueError(
            f"a sharded model's vocabulary cannot change from {rows} to {wanted}: load the model without ep_size, call "
            "resize_token_embeddings, and then moe_layer.parallelize(model, ep_size=N)"
        )
    return embeddings
