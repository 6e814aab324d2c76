"""Measures what a model does between its last hidden state and its logits, so that no family needs an entry for it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_layer.core.assignments import assigned
from moe_layer.core.types import LogitTransform
from moe_layer.hf.internals import LOSS_ATTRIBUTE

_SMALL, _LARGE = 2.0**-20, 2.0**20  # a soft cap does not touch the first, and flattens the second
_PROBES = (_SMALL, _LARGE, -40.0, -3.0, 0.5, 11.0)


class HeadForm(NamedTuple):
    hidden_scale: float  # before the head
    transform: LogitTransform  # after it


class _AnyOutputs:
    """Stands for the outputs of any family's layers."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor | None:
        return self.last_hidden_state if index == 0 else None

    def __getattr__(self, name: str) -> None:
        return None


@torch.no_grad()
def measure_head(model: Any, decoder: nn.Module, head: nn.Module) -> HeadForm | None:
    """Runs the model's own `forward` on stand-ins for its layers and its head, so no weight is read.

    None unless its loss comes from `loss_function`, on logits that a scale and a soft cap describe.
    """
    vocabulary, width = head.weight.shape  # type: ignore[misc]
    probes = torch.tensor(_PROBES, dtype=torch.float64, device="cpu").repeat(-(-vocabulary // len(_PROBES)))[
        :vocabulary
    ]
    seen: dict[str, Tensor] = {}

    def through_head(hidden: Tensor) -> Tensor:
        seen["hidden"] = hidden
        return probes.clone()[None, None]

    def loss_function(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        seen["logits"] = logits
        return logits.new_zeros(())

    outputs = _AnyOutputs(torch.ones(1, 1, width, dtype=torch.float64, device="cpu"))
    stand_ins = [(decoder, "forward", lambda *_, **__: outputs), (head, "forward", through_head)]
    token = torch.zeros(1, 1, dtype=torch.long, device="cpu")
    try:
        with assigned([*stand_ins, (model, LOSS_ATTRIBUTE, loss_function)]):
            type(model).forward(model, input_ids=token, labels=token, output_router_logits=False)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # it needs more than the stand-ins have
        return None
    if seen.keys() != {"hidden", "logits"} or seen["logits"].shape != (1, 1, vocabulary) or seen["hidden"].std() != 0:
        return None
    logits = seen["logits"][0, 0].double()
    scale, at_large = float(logits[0]) / _SMALL, float(logits[1])
    transform = LogitTransform(
        _tidy(scale), None if math.isclose(at_large, scale * _LARGE, rel_tol=1e-5) else _tidy(at_large)
    )
    if scale <= 0 or not torch.allclose(transform(probes), logits, rtol=1e-5, atol=0):
        return None
    return HeadForm(float(seen["hidden"].flatten()[0]), transform)


def _tidy(value: float) -> float:
    """Without the error of the measurement, so that a scale of 1 is exactly that."""
    return float(f"{value:.12g}")
