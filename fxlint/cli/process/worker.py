"""The parent's end of one worker."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from fxlint.cli.process.child import Done, Exited, Ready, Task, serve
from fxlint.cli.process.deaths import Death, ended, timed_out
from fxlint.cli.process.libraries import Libraries
from fxlint.cli.process.reaper import Reaper

_Outcome = TypeVar("_Outcome")

_TIME_TO_DUMP_THE_STACK = 2.0
_TIME_TO_START = 120.0


class Worker:
    """A process that runs one task, or that holds a file's libraries and forks for each of its tasks."""

    def __init__(
        self,
        method: str,
        reaper: Reaper,
        source: Hashable,
        libraries: Libraries | None,
        *,
        is_one_of_many: bool,
        others: Sequence[Worker],
    ) -> None:
        self.source, self.is_warm = source, libraries is not None
        self.task: Task[Any] | None = None
        self.has_started = False
        """Whether the task has reached the user's code."""
        self.is_spent = False
        self.was_killed = False
        """Whether its last task got a SIGKILL from outside."""
        self.learnt: Libraries | None = None
        self._reaper, self._is_scout, self._is_overdue = reaper, False, False
        self._pid: int | None = None
        """The process that runs the task, or waits for one."""
        self._since = time.monotonic()

        context: Any = multiprocessing.get_context(method)
        self.connection, theirs = context.Pipe()
        self._trace, their_trace = context.Pipe(duplex=False)
        let_go: list[Callable[[], None]] = []
        if method == "fork":
            let_go = [reaper.disown, *(each._close_pipes for each in (self, *others))]
        arguments = (theirs, their_trace, libraries, is_one_of_many, let_go)
        self._process = context.Process(target=serve, args=arguments, name="MainProcess")
        self._process.start()
        reaper.watch(self._process.pid)
        theirs.close()
        their_trace.close()

    def assign(self, task: Task[Any], *, is_scout: bool) -> None:
        self.task, self._is_scout, self._since = task, is_scout, time.monotonic()
        self.has_started = self._is_overdue = self.was_killed = False

    def poll(self) -> Done | Death | None:
        """Attend to the process. Returns the task's outcome once there is one."""
        while self.task is not None:
            if self._pid is not None and not self.has_started:
                self.has_started, self._since = True, time.monotonic()
                with suppress(OSError):  # Its death will show below.
                    self.connection.send((self.task, self._is_scout))
            match self._receive():
                case Ready(pid):
                    self._pid = pid
                    self._reaper.watch(pid)
                case Libraries() as libraries:
                    self.learnt = libraries
                case Done() as done:
                    return self._finish(done)
                case Exited(code) if self.has_started or self.is_spent:
                    self.was_killed = code == -9 and not self._is_overdue
                    return self._finish(self._death(code))
                case None:
                    return self._enforce_timeout()
        return None

    def close(self) -> None:
        if self._pid is not None:
            self._reaper.end(self._pid)
        self._reaper.end(self._process.pid)
        self._process.kill()  # It may not have made its group yet.
        self._process.join()
        self._close_pipes()

    def _receive(self) -> object:
        code = self._process.exitcode  # First, so that nothing sent before the end is missed.
        with suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        if code is None:
            return None
        self.is_spent = True
        return Exited(code)

    def _enforce_timeout(self) -> Death | None:
        assert self.task is not None
        limit = self.task.timeout if self.has_started else max(self.task.timeout, _TIME_TO_START)
        late = time.monotonic() - self._since - limit
        if not self.task.timeout or late < 0:
            return None
        if not self._is_overdue and self._pid is not None and sys.platform != "win32":
            self._is_overdue, self._since = True, time.monotonic() - limit
            with suppress(OSError):
                os.kill(self._pid, signal.SIGABRT)  # faulthandler writes the stack as it dies.
        elif late > _TIME_TO_DUMP_THE_STACK or not self._is_overdue:
            self._is_overdue = self.is_spent = True
            return self._finish(self._death(0))
        return None

    def _death(self, code: int) -> Death:
        assert self.task is not None
        trace = b""
        while (
            sys.platform != "win32"
            and self._trace.poll()
            and (more := os.read(self._trace.fileno(), 1 << 16))
        ):
            trace += more
        text = trace.decode(errors="replace")
        if self._is_overdue:
            return timed_out(self.task.timeout, text)
        if not self.has_started:
            return Death("the worker process did not start\nhelp: FXLINT_DEBUG=1 shows why")
        return ended(code, text)

    def _finish(self, outcome: _Outcome) -> _Outcome:
        if self._pid is not None:
            self._reaper.end(self._pid)  # With whatever the model started.
        self.is_spent |= self._pid == self._process.pid
        self.task = self._pid = None
        return outcome

    def _close_pipes(self) -> None:
        self.connection.close()
        self._trace.close()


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
