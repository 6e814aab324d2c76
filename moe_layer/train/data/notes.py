"""What the lines about the data say, above all of the parts that do not reach the model as they were written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_MOST_NAMES = 30  # rows may each have a key of their own


@dataclass
class Notes:
    """The line about the data ends with these."""

    counts: dict[str, tuple[int, str]] = field(default_factory=dict)  # by kind: how many, and where the first was
    unread: list[str] = field(default_factory=list)  # columns, and keys of messages

    def count(self, what: str, where: str, times: int = 1) -> None:
        before, first = self.counts.get(what, (0, where))
        self.counts[what] = before + times, first

    def name_unread(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.unread and len(self.unread) <= _MOST_NAMES:
                self.unread.append(name)

    def include(self, later: "Notes") -> None:
        for what, (times, where) in later.counts.items():
            self.count(what, where, times)
        self.name_unread(later.unread)

    def sentences(self) -> list[str]:
        sentences = [f"{what}: {times:,}, from {where}" for what, (times, where) in self.counts.items()]
        if self.unread:
            names = ", ".join(repr(name[:40]) for name in self.unread[:_MOST_NAMES])
            sentences.append(f"Columns that are not read: {names}{' and more' if self.unread[_MOST_NAMES:] else ''}")
        return sentences


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_epochs(by_source: Mapping[str, float], step: int) -> str:
    passes = ", ".join(f"{name} {epochs:,.{2 if epochs >= 0.1 else 5}f}" for name, epochs in by_source.items())
    return f"Epochs of each source by step {step:,}: {passes}"
