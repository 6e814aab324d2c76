"""What does not reach the model, counted for the line about the data."""


class Omissions(dict[str, tuple[int, str]]):
    """By kind: how many, and where the first was."""

    def add(self, what: str, where: str, count: int = 1) -> None:
        before, first = self.get(what, (0, where))
        self[what] = before + count, first

    def sentences(self) -> list[str]:
        return [f"{what} left out: {count:,}, from {where}" for what, (count, where) in self.items()]
