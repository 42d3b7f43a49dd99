"""The script's process, as its parent sees it.

It is a fresh interpreter that leaves its result in a file, since it must end without unwinding its stack.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from fxlint.cli.process.deaths import ended, timed_out
from fxlint.cli.process.reaper import HAS_GROUPS, Reaper
from fxlint.cli.process.worker import interrupts_deferred
from fxlint.config import Options
from fxlint.report.result import Report

ORDER, RESULT, TRACE = "order", "result", "trace"

_HOLDS_FXLINT = Path(__file__).parents[3]
_TIME_TO_DUMP_THE_STACK = 2.0
_AFTER_A_PROGRESS_BAR = "\x1b[?25h"
"""Shows the cursor, which a script that is stopped short may have left hidden."""
# Nothing in the working directory may shadow a library until the script's own path is set.
_START = """\
import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]
import fxlint
sys.path.pop()
from fxlint.cli.scripts.child import main
main(sys.argv[2])
"""


@dataclass(frozen=True)
class Order:
    name: str
    is_module: bool
    arguments: Sequence[str]
    options: Options
    layers: bool


def carry_out(order: Order, timeout: float) -> Report:
    """Run the script. Nothing that it starts outlives this call."""
    with tempfile.TemporaryDirectory(prefix="fxlint-") as name, closing(Reaper()) as reaper:
        folder = Path(name)
        (folder / ORDER).write_bytes(pickle.dumps(order))
        command = [sys.executable, "-u", "-c", _START, str(_HOLDS_FXLINT), name]
        process = None
        try:
            with interrupts_deferred():
                # In a session of its own, Ctrl-C does not reach a trainer's handler, which would save.
                process = subprocess.Popen(command, stdout=2, start_new_session=HAS_GROUPS)
                reaper.watch(process.pid)
            is_overdue = not _has_ended(process, timeout)
        finally:
            if process is not None:
                with interrupts_deferred():
                    reaper.end(process.pid)
                    process.kill()
                    process.wait()
            if sys.stderr.isatty():
                print(_AFTER_A_PROGRESS_BAR, file=sys.stderr, flush=True)
        with suppress(FileNotFoundError):
            report: Report = pickle.loads((folder / RESULT).read_bytes())
            return report
        trace = (folder / TRACE).read_text(errors="replace") if (folder / TRACE).exists() else ""
    death = timed_out(timeout, trace) if is_overdue else ended(process.returncode, trace)
    lines = (line for line in death.message.splitlines() if not ("FXLINT_DEBUG" in line or "--dim" in line))
    return Report(error="\n".join(lines).replace("the target", "the script"), error_location=death.location)


def _has_ended(process: subprocess.Popen[bytes], timeout: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout or None)
        return True
    if HAS_GROUPS:
        os.kill(process.pid, signal.SIGABRT)  # faulthandler writes the stack as it dies.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_TIME_TO_DUMP_THE_STACK)
    return False
