"""A run's place in its data, as its checkpoints store it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from moe_layer.train.data.config import ONLY_SOURCE, DataError
from moe_layer.train.data.held_out import BY_POSITION, HoldOut

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SourceState:
    fingerprint: str  # of its training sequences
    digest: str | None  # of its documents
    hold_out: HoldOut
    drawn: int  # sequences
    since: int = 0  # the step after which these sequences came into the run


@dataclass(frozen=True)
class DataState:
    step: int = 0
    fingerprint: str | None = None  # of the sources and their weights
    drawn: int = 0  # sequences, since that last changed
    sources: dict[str, SourceState] = field(default_factory=dict)  # also those that have left the mix

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DataState":
        """A state with no version has only a step, a fingerprint and a count. Its run holds out by position."""
        if stored.get("format_version", 0) > FORMAT_VERSION:
            raise DataError("the checkpoint's place in the data was written by a newer moe_layer; upgrade to read it")
        step, fingerprint, drawn = stored["step"], stored["fingerprint"], stored["drawn"]
        if "format_version" not in stored:
            return cls(
                step, fingerprint, drawn, {ONLY_SOURCE: SourceState(fingerprint, None, HoldOut(BY_POSITION, 0), drawn)}
            )
        sources = {
            name: SourceState(**source | {"hold_out": HoldOut(**source["hold_out"])})
            for name, source in stored["sources"].items()
        }
        return cls(step, fingerprint, drawn, sources)
