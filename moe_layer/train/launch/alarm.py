"""Tells every rank which one has failed or gone silent, and ends those that would wait for it.

All of this goes through the launcher's store and runs beside the main thread, which may be stuck in a collective.
Each rank keeps writing where its main thread is, listens for the next rank's heartbeat, and looks for a failure.
"""

import hashlib
import itertools
import json
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch.distributed as dist

import moe_layer
from moe_layer.parallel.startup.devices import host_name
from moe_layer.parallel.watchdog import tick_seconds, wait_for_stall
from moe_layer.train.launch.restarting import RESTARTING, start_again

_GRACE_SECONDS = 2  # how long a failing rank waits for the others to fail alike
_UNWINDING_SECONDS = 10  # how long a rank may go on after another has failed, to end in good order
_STORE_SECONDS = 8  # how long a rank that is ending waits for the store
_SILENCE_AT_START = 600.0  # seconds; loading a library holds Python's lock, and so stops the heartbeat
_SHARE_OF_TIMEOUT = 0.8  # silence is reported before NCCL's own timeout, which aborts without a name
_PLACES_SHOWN = 3
_PACKAGE = Path(moe_layer.__file__).parent
_RESUME = "Run the same command to resume"


class _Beat(NamedTuple):
    number: int
    host: str
    place: str  # of the main thread
    is_reporting: bool = False


class Alarm:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._server = store  # on rank 0 the store may live only as long as this object
        self._store = store.clone()  # type: ignore[attr-defined]  # a connection that the main thread never blocks
        self._rank, self._size, self._timeout = rank, size, timeout
        self._next, self._tick = (rank + 1) % size, tick_seconds(timeout)
        self.is_starting = True
        self._heard: bytes | None = b""  # the next rank's latest beat
        self._is_reporting = False
        self._left_to_print: str | None = None  # empty if another rank of this host prints; None until that is known
        self._heard_failure: str | None = None  # another rank's line, empty if this host has printed it
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._beat, self._listen)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(_STORE_SECONDS)

    def report(self, message: str) -> None:
        """Prints the job's first failure, once on each host. It names its rank, unless all ranks have failed alike."""
        self._is_reporting = True
        self._in_time(lambda: self._print_first_failure(message), otherwise=self._with_rank(message))
        self.close()

    def stalled(self, message: str) -> None:
        """Ends the job, from any thread."""
        self._is_reporting = True
        self._end(lambda: f"error: {self.whereabouts()}{message}. {_RESUME}", otherwise=f"error: {message}")

    def restart(self, ceilings: str) -> None:
        """Makes every rank start again. It returns only if that is impossible, as when another rank has failed."""
        with suppress(RuntimeError):
            if self._store.compare_set("restart", "", f"{self._rank}\n{ceilings}").startswith(
                f"{self._rank}\n".encode()
            ):
                print(f"Rank {self._rank} on {host_name()} {RESTARTING}", flush=True)
        self._threads[0].join()

    def whereabouts(self) -> str:
        """Sentences about the ranks that the others may be waiting for: the silent ones, or else the rarest places."""
        self._is_reporting = True
        with suppress(RuntimeError):  # the rank that held the store may be gone
            if self._store.check(["failure"]):
                return ""
            before = self._beats()
            time.sleep(max(3 * self._tick, 1))
            ranks_at = defaultdict(list)
            after = self._beats()
            all_report = all(beat.is_reporting for beat in after)  # as when the late rank is itself inside a replay
            for rank, (earlier, beat) in enumerate(zip(before, after, strict=True)):
                if all_report or not beat.is_reporting:
                    is_silent = beat == earlier and not beat.is_reporting
                    ranks_at[None if is_silent else beat.place].append(f"{rank} on {beat.host}")
            if None in ranks_at:
                return f"{_listed(ranks_at[None])} stopped answering: "
            rarest = sorted(ranks_at.items(), key=lambda item: len(item[1]))[:_PLACES_SHOWN]
            return "".join(f"{_listed(ranks)} at {place}: " for place, ranks in rarest)
        return ""

    def _beat(self) -> None:
        try:
            for number in itertools.count():
                beat = _Beat(number, host_name(), _place_of_main_thread(), self._is_reporting)
                self._store.set(f"beat/{self._rank}", json.dumps(beat))
                self._heard = self._store.compare_set(f"beat/{self._next}", "", "")
                if self._store.check(["restart"]):
                    self._restart_with_the_others()
                if not self._is_reporting and self._store.check(["failure"]):
                    return self._follow_failure()
                if self._closed.wait(self._tick):
                    return
        except RuntimeError:  # without a store, the collectives' own timeouts remain
            self._heard = None

    def _restart_with_the_others(self) -> NoReturn:
        """All go at once, since NCCL ends a process whose peer has gone."""
        ceilings = self._store.get("restart").decode().partition("\n")[2]
        self._store.add("restarting", 1)
        deadline = time.monotonic() + _STORE_SECONDS
        with suppress(RuntimeError):  # rank 0 may hold the store, and has seen the full count
            while self._store.add("restarting", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.02)
            time.sleep(0.1)
        start_again(ceilings)

    def _follow_failure(self) -> None:
        message = self._store.get("failure").decode().partition("\n")[2]
        self._heard_failure = "" if self._store.check([f"printed/{host_name()}"]) else message
        self._heard = None
        if not self._closed.wait(min(_UNWINDING_SECONDS, self._timeout)) and not self._is_reporting:
            self._end(lambda: message, otherwise=message)

    def _listen(self) -> None:
        def longest_silence() -> float:
            return max(self._timeout, _SILENCE_AT_START) if self.is_starting else _SHARE_OF_TIMEOUT * self._timeout

        if wait_for_stall(lambda: self._heard, longest_silence, self._closed) and not self._is_reporting:
            host = f" on {_Beat(*json.loads(self._heard)).host}" if self._heard else ""
            silent = f"error: rank {self._next}{host} has not answered within parallel.timeout. {_RESUME}"
            store = f"error: the launcher of rank 0 has not answered within parallel.timeout. {_RESUME}"
            self._end(lambda: silent, otherwise=store)

    def _end(self, message: Callable[[], str], otherwise: str) -> None:
        self._in_time(lambda: self._print_first_failure(message(), names_a_rank=True), otherwise)
        os._exit(1)

    def _print_first_failure(self, message: str, *, names_a_rank: bool = False) -> None:
        alike = "alike/" + hashlib.sha256(message.encode(errors="replace")).hexdigest()
        named = message if names_a_rank else self._with_rank(message)
        prints = self._store.add(f"printed/{host_name()}", 1) == 1
        self._store.add(alike, 1)
        first = self._store.compare_set("failure", "", f"{alike}\n{named}".encode(errors="replace"))
        first_alike, _, first_named = first.decode().partition("\n")
        self._left_to_print = first_named if prints else ""
        if names_a_rank:
            self._print_what_is_left()
        deadline = time.monotonic() + _GRACE_SECONDS  # in which the others also hear of it, before the store may go
        while self._store.add(first_alike, 0) < self._size:
            if time.monotonic() > deadline:
                return
            time.sleep(0.05)
        self._left_to_print = self._left_to_print and message
        time.sleep(0.2)  # so that the others see the full count before the store goes

    def _print_what_is_left(self) -> None:
        line, self._left_to_print = self._left_to_print, ""
        if line:
            print(line, file=sys.stderr, flush=True)

    def _in_time(self, action: Callable[[], None], otherwise: str) -> None:
        """Runs `action` and prints. `otherwise` is the line if the store is gone, or does not answer."""

        def attempt() -> None:
            with suppress(RuntimeError):
                action()

        (thread := threading.Thread(target=attempt, daemon=True)).start()
        thread.join(_STORE_SECONDS)
        if self._left_to_print is None:
            self._left_to_print = otherwise if self._heard_failure is None else self._heard_failure
        self._print_what_is_left()

    def _beats(self) -> list[_Beat]:
        texts = [self._store.compare_set(f"beat/{rank}", "", "") for rank in range(self._size)]
        return [_Beat(*json.loads(text)) if text else _Beat(0, "an unknown host", "") for text in texts]

    def _with_rank(self, message: str) -> str:
        return f"error: rank {self._rank} on {host_name()}: {message.removeprefix('error: ')}"


def _place_of_main_thread() -> str:
    """Its innermost line in this package."""
    for frame, line in traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0)):
        if (path := Path(frame.f_code.co_filename)).is_relative_to(_PACKAGE):
            return f"{path.relative_to(_PACKAGE.parent)}:{line} ({frame.f_code.co_name})"
    return "no line of moe_layer"


def _listed(ranks: list[str]) -> str:
    return f"rank {ranks[0]}" + (f" and {len(ranks) - 1} more" if len(ranks) > 1 else "")
