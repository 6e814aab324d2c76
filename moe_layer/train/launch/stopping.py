"""What would end the process, turned into a request to save and stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

# Schedulers warn of a time limit with SIGUSR1 or SIGUSR2, and a terminal that closes sends SIGHUP.
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that is set by one of those signals, or when the output can no longer be written."""
    requested = threading.Event()
    with ExitStack() as stack:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # which is what nohup asks for
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: requested.set()))
        if sys.stdout is not None:
            stack.enter_context(redirect_stdout(_Output(sys.stdout, requested)))  # type: ignore[type-var]
        if sys.stderr is not None:
            stack.enter_context(redirect_stderr(_Output(sys.stderr, requested)))  # type: ignore[type-var]
        yield requested


class _Output:
    """A standard stream that outlives its pipe, its terminal or the room on its disk."""

    def __init__(self, stream: TextIO, lost: threading.Event) -> None:
        self._stream, self._lost = stream, lost

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            with open(os.devnull, "w") as nowhere:  # also for what Python flushes as it exits
                os.dup2(nowhere.fileno(), self._stream.fileno())
            self._lost.set()
            print(f"Cannot write to {self._stream.name} ({error}): saving and stopping.", file=sys.stderr, flush=True)
