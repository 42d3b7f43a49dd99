"""Why a worker gave no result, and where it was."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass
from pathlib import Path

from fxlint.finding import Location
from fxlint.source.frames import FXLINT, is_users_file
from fxlint.source.syntax import is_dependency
from fxlint.spelling import number

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_CRASHES = {"SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP"}
OUT_OF_MEMORY_HELP = (
    "help: use smaller example inputs or a smaller model; --dim proves larger sizes without them"
)


@dataclass(frozen=True)
class Death:
    message: str
    location: Location | None = None


def timed_out(seconds: float, trace: str) -> Death:
    frames = _frames(trace)
    location = _own(frames)
    is_ours = location is None and any(Path(each.file).is_relative_to(FXLINT + "analysis") for each in frames)
    doing = ", while fxlint was analysing it" if is_ours else ""
    advice = "help: if it is only slow, allow it longer with --timeout SECONDS"
    return Death(f"timed out after {number(seconds)} s{doing}\n{advice}", location)


def ended(code: int, trace: str) -> Death:
    """`code` is an exit status, or minus the number of a signal."""
    debug = "help: FXLINT_DEBUG=1 shows what it printed"
    if code >= 0:
        return Death(f"the target ended its process with exit status {code}\n{debug}")
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    if name == "SIGKILL":
        return Death(
            f"the target was killed (SIGKILL), most likely for running out of memory\n{OUT_OF_MEMORY_HELP}"
        )
    if name in _CRASHES:
        cause = f"{name} ({(signal.strsignal(-code) or 'unknown').lower()})"
        return Death(f"the target crashed the interpreter with {cause}\n{debug}", _own(_frames(trace)))
    return Death(f"the target was ended by {name}")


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
