"""What happens in the script's process."""

from __future__ import annotations

import builtins
import faulthandler
import multiprocessing.util
import os
import pickle
import runpy
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from fxlint.cli.crash import internal_error, print_traceback_if_debugging
from fxlint.cli.process.child import preload
from fxlint.cli.scripts.process import ORDER, RESULT, TRACE, Order
from fxlint.errors import FxlintError
from fxlint.releases import take_notice
from fxlint.report.result import Report


def main(folder: str) -> NoReturn:
    order: Order = pickle.loads(Path(folder, ORDER).read_bytes())
    finish = partial(_finish, Path(folder), os.getpid(), os.getcwd())
    faulthandler.enable(os.open(Path(folder, TRACE), os.O_WRONLY | os.O_CREAT))
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Killed workers would leave multiprocessing's own folder behind. Here it goes with fxlint's.
    tempfile.tempdir = folder
    multiprocessing.util.get_temp_dir()
    tempfile.tempdir = None
    try:
        preload()
        take_notice()  # The parent has given it.
        from fxlint.cli.scripts.first_step import lint_first_step
    except FxlintError as error:
        finish(partial(Report, error=str(error)))
    lint_first_step(partial(_execute, order), order, finish)


def _execute(order: Order) -> None:
    """Do as `python SCRIPT ARGS` or `python -m MODULE ARGS` does."""
    sys.argv = [order.name, *order.arguments]
    path = os.path.abspath(order.name)
    if order.is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(order.name, run_name="__main__", alter_sys=True)
    elif os.path.isdir(path):
        runpy.run_path(path, run_name="__main__")
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        script = sys.modules["__main__"] = ModuleType("__main__")
        loader = SourceFileLoader("__main__", path)
        vars(script).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(script))


def _finish(folder: Path, process: int, directory: str, conclude: Callable[[], Report]) -> NoReturn:
    """Hand in the report and end on the spot: no `finally`, `__exit__` or exit handler of the script runs."""
    try:
        try:
            os.chdir(directory)
            result = pickle.dumps(conclude())
        except Exception as error:
            print_traceback_if_debugging(error)
            result = pickle.dumps(Report(error=internal_error(error)))
        draft = folder / f"{RESULT}-{os.getpid()}"
        draft.write_bytes(result)
        draft.replace(folder / RESULT)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # The script may have closed or replaced it.
                stream.flush()
        if os.getpid() != process:
            os.kill(process, signal.SIGKILL)
    finally:
        os._exit(0)
