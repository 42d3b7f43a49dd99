"""The parent's end of one worker."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from fxlint.cli.process.child import Done, Exited, Ready, Task, serve
from fxlint.cli.process.libraries import Libraries
from fxlint.cli.process.reaper import Reaper
from fxlint.cli.process.supervision import Death, Watchdog

_Outcome = TypeVar("_Outcome")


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
        self._reaper, self._is_scout, self._watchdog = reaper, False, Watchdog(0)
        self._pid: int | None = None
        """The process that runs the task, or waits for one."""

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
        self.task, self._is_scout, self._watchdog = task, is_scout, Watchdog(task.timeout)
        self.has_started = self.was_killed = False

    def poll(self) -> Done | Death | None:
        """Attend to the process. Returns the task's outcome once there is one."""
        while self.task is not None:
            if self._pid is not None and not self.has_started:
                self.has_started, self._watchdog = True, Watchdog(self.task.timeout)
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
                    self.was_killed = code == -9 and not self._watchdog.is_overdue
                    return self._finish(self._death(code))
                case None if self._watchdog.gives_up(self._pid):
                    self.is_spent = True
                    return self._finish(self._death(0))
                case None:
                    break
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

    def _death(self, code: int) -> Death:
        trace = b""
        while (
            sys.platform != "win32"
            and self._trace.poll()
            and (more := os.read(self._trace.fileno(), 1 << 16))
        ):
            trace += more
        if not (self.has_started or self._watchdog.is_overdue):
            return Death("the worker process did not start\nhelp: FXLINT_DEBUG=1 shows why")
        return self._watchdog.death(code, trace.decode(errors="replace"))

    def _finish(self, outcome: _Outcome) -> _Outcome:
        if self._pid is not None:
            self._reaper.end(self._pid)  # With whatever the model started.
        self.is_spent |= self._pid == self._process.pid
        self.task = self._pid = None
        return outcome

    def _close_pipes(self) -> None:
        self.connection.close()
        self._trace.close()
