"""Whether `moe-layer export` will take what a job trains, found out before its first step."""

from collections.abc import Callable, Collection

from moe_layer.hf.weights.writer import DROPPABLE
from moe_layer.train.settings.config import Config


def check_exportable(prepare_export: Callable[[Collection[str]], object], config: Config, *, is_new: bool) -> list[str]:
    """Refuses a job of which no export could be made, or returns a warning of what an export would have to drop.

    `prepare_export` takes what may be dropped, and raises a ValueError if the rest cannot be exported.
    """
    required = config.checkpoint.exportable
    required = config.model.is_trained() and is_new if required is None else required
    warnings = []
    for drop in ((), DROPPABLE):
        try:
            prepare_export(drop)
            break
        except ValueError as error:
            if drop and required:
                remedy = "To train all the same, add checkpoint.exportable=false"
                raise ValueError(f"this job could not be exported: {error}. {remedy}") from error
            warnings = [f"Warning: `moe-layer export` will refuse this run as it is: {error}"]
    return warnings
