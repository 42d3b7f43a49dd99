"""Ends the workers' process groups if the parent dies without doing so, as under `kill -9`."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress

HAS_GROUPS = hasattr(os, "killpg")

# A thread in each worker would not do: it could not run while a kernel holds the interpreter's lock.
_SCRIPT = """\
import os, signal, sys
groups = set()
for line in sys.stdin:
    (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
for group in groups:
    for kill in (os.killpg, os.kill):
        try:
            kill(group, signal.SIGKILL)
        except OSError:
            pass
"""


class Reaper:
    """A small process that waits for the end of a pipe, which only the parent holds open."""

    def __init__(self) -> None:
        self._process = None
        if HAS_GROUPS:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SCRIPT],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def watch(self, group: int) -> None:
        self._tell(f"+{group}\n")

    def end(self, group: int) -> None:
        """Kill a group now, and forget its number, which the system may give to another."""
        if HAS_GROUPS:
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        self._tell(f"-{group}\n")

    def disown(self) -> None:
        """Let go of the pipe. A forked worker must, or the reaper would wait for it too."""
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def close(self) -> None:
        self.disown()
        if self._process:
            self._process.wait()

    def _tell(self, line: str) -> None:
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.write(line.encode())
