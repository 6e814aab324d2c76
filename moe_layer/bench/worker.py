"""An object that lives in a process of its own, so that a call that hangs or crashes can be ended."""

import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Self

import torch


class Failure(Exception):
    """A call raised, or its process died."""


class OutOfTime(Failure):
    pass


class Worker:
    def __init__(
        self, factory: Callable[[], object], timeout: float, environment: Mapping[str, str] | None = None
    ) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._timeout = timeout
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, factory, dict(environment or {})), daemon=True)
        self._process.start()
        theirs.close()
        self._ready = False

    @property
    def alive(self) -> bool:
        return not self._pipe.closed

    def call(self, method: str, *args: object) -> Any:
        if not self._ready:
            self._receive(max(self._timeout, 300))  # starting up is no call's fault
            self._ready = True
        try:
            self._pipe.send((method, args))
        except OSError:
            raise self._died() from None
        return self._receive(self._timeout)

    def close(self) -> None:
        self._process.kill()
        self._process.join(30)
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self, timeout: float) -> Any:
        try:
            if not self._pipe.poll(timeout):
                self.close()
                raise OutOfTime(f"no answer within {timeout:g} s")
            outcome, value = self._pipe.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if outcome == "fatal":
            self.close()
        if outcome != "done":
            raise Failure(value)
        return value

    def _died(self) -> Failure:
        self._process.join(5)
        self.close()
        return Failure(f"its process died with status {self._process.exitcode}")


def _serve(pipe: Connection, factory: Callable[[], object], environment: dict[str, str]) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(environment)
    os.dup2(2, 1)  # whatever a peer prints stays out of the table
    target = factory()
    pipe.send(("done", None))
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(("done", getattr(target, method)(*args)))
        except Exception as error:
            print(traceback.format_exc(limit=-4)[-1500:], file=sys.stderr, flush=True)
            summary = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            pipe.send(("raised" if _device_works() else "fatal", summary))


def _device_works() -> bool:
    """After an illegal access, every later CUDA call in the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
