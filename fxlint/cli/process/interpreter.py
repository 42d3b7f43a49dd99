"""Running a script's job in a new interpreter, under the same supervision as a worker.

A worker would not do: a script must find the process as `python` leaves it. The result comes back in a file,
since the script ends without unwinding its stack, perhaps in a process that it has forked.
"""

from __future__ import annotations

import multiprocessing.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from fxlint.cli.process.child import preload
from fxlint.cli.process.reaper import HAS_GROUPS, Reaper
from fxlint.cli.process.supervision import Watchdog, interrupts_deferred, report_crashes_to
from fxlint.cli.streams import internal_error, print_traceback_if_debugging
from fxlint.errors import FxlintError
from fxlint.releases import take_notice
from fxlint.report.result import Report

_JOB, _RESULT, _TRACE = "job", "result", "trace"
_TICK = 0.05

_HOLDS_FXLINT = Path(__file__).parents[3]
_AFTER_A_PROGRESS_BAR = "\x1b[?25h"
"""Shows the cursor, which a script that is stopped short may have left hidden."""
# Nothing in the working directory may shadow a library until the script's own path is set.
_START = """\
import sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]
import fxlint
sys.path.pop()
from fxlint.cli.process.interpreter import serve
serve(sys.argv[2])
"""


Finish = Callable[[Callable[[], Report]], NoReturn]
"""Ends the process with the report that a function makes."""


def run_in_interpreter(job: Callable[[Finish], NoReturn], timeout: float) -> Report:
    """`job` must pickle. Nothing that it starts outlives this call."""
    with tempfile.TemporaryDirectory(prefix="fxlint-") as name, closing(Reaper()) as reaper:
        folder = Path(name)
        (folder / _JOB).write_bytes(pickle.dumps(job))
        (folder / _TRACE).touch()
        command = [sys.executable, "-u", "-c", _START, str(_HOLDS_FXLINT), name]
        process, watchdog = None, Watchdog(timeout, is_script=True)
        try:
            with interrupts_deferred():
                # In a session of its own, Ctrl-C does not reach a trainer's handler, which would save.
                process = subprocess.Popen(command, stdout=2, start_new_session=HAS_GROUPS)
                reaper.watch(process.pid)
            while process.poll() is None and not watchdog.gives_up(process.pid):
                time.sleep(_TICK)
        finally:
            if process is not None:
                with interrupts_deferred():
                    reaper.end(process.pid)
                    process.kill()
                    process.wait()
            if sys.stderr.isatty():
                print(_AFTER_A_PROGRESS_BAR, file=sys.stderr, flush=True)
        with suppress(FileNotFoundError):
            report: Report = pickle.loads((folder / _RESULT).read_bytes())
            return report
        return watchdog.death(process.returncode, (folder / _TRACE).read_text(errors="replace")).report


def serve(folder: str) -> None:
    """What the new interpreter runs."""
    finish = partial(_finish, Path(folder), os.getpid(), os.getcwd())
    report_crashes_to(os.open(Path(folder, _TRACE), os.O_WRONLY))
    # Killed workers would leave multiprocessing's own folder behind. Here it goes with fxlint's.
    tempfile.tempdir = folder
    multiprocessing.util.get_temp_dir()
    tempfile.tempdir = None
    try:
        preload()
    except FxlintError as error:
        finish(partial(Report, error=str(error)))
    take_notice()  # The parent has given it.
    pickle.loads(Path(folder, _JOB).read_bytes())(finish)


def _finish(folder: Path, process: int, directory: str, conclude: Callable[[], Report]) -> NoReturn:
    """Hand in the report and end on the spot: no `finally`, `__exit__` or exit handler of the script runs."""
    try:
        try:
            os.chdir(directory)
            result = pickle.dumps(conclude())
        except Exception as error:
            print_traceback_if_debugging(error)
            result = pickle.dumps(Report(error=internal_error(error)))
        draft = folder / f"{_RESULT}-{os.getpid()}"
        draft.write_bytes(result)
        draft.replace(folder / _RESULT)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # The script may have closed or replaced it.
                stream.flush()
        if os.getpid() != process:
            os.kill(process, signal.SIGKILL)
    finally:
        os._exit(0)
