"""A record holds one step's metrics by name. A value is a number, or a list with an entry for each layer."""

from typing import Any

Record = dict[str, Any]
EXPERT_LOAD = "expert_load"  # a list of lists: the tokens of each expert in each layer


def scalars(record: Record) -> dict[str, float]:
    """Returns the record as loggers take it. A layer's value is named like `layer_imbalance/03`.

    The experts' loads are left out, since they make a picture and not a curve.
    """
    flat = {}
    for name, value in record.items():
        if not isinstance(value, list):
            flat[name] = value
        elif name != EXPERT_LOAD:
            flat |= {f"{name}/{layer:02}": item for layer, item in enumerate(value)}
    return flat
