"""Notes and progress bars on the standard error stream. No text is ever read as markup."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

SECONDS_BETWEEN_LINES = 10.0  # of progress, where the output is not a terminal


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives a function of the amount done and a remark."""
    console = Console(stderr=True)
    if console.is_interactive:
        columns = (
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=40)),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[remark]}", markup=False),
            TimeRemainingColumn(),
        )
        with Progress(*columns, console=console, transient=True) as progress:
            task = progress.add_task(title, total=total, remark="")
            yield lambda done, remark: progress.update(task, completed=done, remark=remark)
        return
    note(title)
    printed = time.monotonic()

    def show(done: int, remark: str) -> None:
        nonlocal printed
        if time.monotonic() - printed >= SECONDS_BETWEEN_LINES:
            note(f"{title}: {done / max(total, 1):.0%}, {remark}")
            printed = time.monotonic()

    yield show
