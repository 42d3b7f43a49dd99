"""Supervising a process that runs the user's code: its time limit, its end, and why it gave no result."""

from __future__ import annotations

import faulthandler
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fxlint.cli.process.reaper import HAS_GROUPS
from fxlint.finding import Location
from fxlint.report.result import Report
from fxlint.source.frames import FXLINT, is_users_file
from fxlint.source.syntax import is_dependency
from fxlint.spelling import number

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_CRASHES = {"SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP"}
_TIME_TO_DUMP_THE_STACK = 2.0
_TIME_TO_START = 120.0
_DEBUG_HELP = "help: FXLINT_DEBUG=1 shows what it printed"
OUT_OF_MEMORY_HELP = (
    "help: use smaller example inputs or a smaller model; --dim proves larger sizes without them"
)


@dataclass(frozen=True)
class Death:
    message: str
    location: Location | None = None
    is_timeout: bool = False

    @property
    def report(self) -> Report:
        return Report(error=self.message, error_location=self.location)


class Watchdog:
    """The time limit of one target or script, and the diagnosis if its process ends without a result."""

    def __init__(self, timeout: float, *, is_script: bool = False) -> None:
        """A `timeout` of 0 sets no limit."""
        self.is_overdue = False
        self._timeout, self._is_script, self._since = timeout, is_script, time.monotonic()

    def gives_up(self, pid: int | None) -> bool:
        """Abort an overdue process, and say when to stop waiting for it. `pid` is None until it starts."""
        waited = time.monotonic() - self._since
        if self.is_overdue:
            return waited > _TIME_TO_DUMP_THE_STACK
        if not self._timeout or waited < (self._timeout if pid else max(self._timeout, _TIME_TO_START)):
            return False
        self.is_overdue, self._since = True, time.monotonic()
        if pid is None or not HAS_GROUPS:
            return True
        with suppress(OSError):
            os.kill(pid, signal.SIGABRT)  # faulthandler writes the stack as it dies.
        return False

    def death(self, code: int, trace: str) -> Death:
        """`code` is an exit status, or minus the number of a signal. `trace` is what faulthandler wrote."""
        frames = _frames(trace)
        if self.is_overdue:
            is_analysing = any(Path(each.file).is_relative_to(FXLINT + "analysis") for each in frames)
            doing = ", while fxlint was analysing it" if is_analysing and _own(frames) is None else ""
            advice = "help: if it is only slow, allow it longer with --timeout SECONDS"
            return Death(
                f"timed out after {number(self._timeout)} s{doing}\n{advice}", _own(frames), is_timeout=True
            )
        # A script's output is shown anyway, and it takes no --dim.
        subject, debug, memory = (
            ("the script", "", "")
            if self._is_script
            else ("the target", f"\n{_DEBUG_HELP}", f"\n{OUT_OF_MEMORY_HELP}")
        )
        if code >= 0:
            return Death(f"{subject} ended its process with exit status {code}{debug}")
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        if name == "SIGKILL":
            return Death(f"{subject} was killed (SIGKILL), most likely for running out of memory{memory}")
        if name in _CRASHES:
            cause = f"{name} ({(signal.strsignal(-code) or 'unknown').lower()})"
            return Death(f"{subject} crashed the interpreter with {cause}{debug}", _own(frames))
        return Death(f"{subject} was ended by {name}")


def report_crashes_to(descriptor: int) -> None:
    """Call in the child: a crash, or the watchdog's abort, then writes the stack there and no core."""
    faulthandler.enable(descriptor)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _frames(trace: str) -> list[Location]:
    """The frames in faulthandler's dump, innermost first: of the thread at fault, then of the others."""
    threads = trace.split("\n\n")[::-1]  # The main thread is listed last.
    threads.sort(key=lambda block: "Current thread" not in block)
    return [
        Location(_unescaped(file), int(line), function=_unescaped(function))
        for block in threads
        for file, line, function in _FRAME.findall(block)
    ]


def _own(frames: list[Location]) -> Location | None:
    for frame in frames:
        if Path(frame.file).is_relative_to(FXLINT + "cli"):
            break  # Whatever is further out started fxlint.
        if is_users_file(frame.file) and not is_dependency(frame.file):
            return frame
    return None


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), text)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back while a process is half started or half stopped."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if caught:
            signal.raise_signal(signal.SIGINT)
