"""Running a script up to the end of its first backward pass."""

from __future__ import annotations

import builtins
import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, wraps
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from fxlint.capture.live.session import current_session
from fxlint.capture.live.stopping import StoppingSession
from fxlint.cli.process.interpreter import Finish
from fxlint.config import Options
from fxlint.errors import TargetError
from fxlint.finding import Unchecked
from fxlint.live_report import report_on_session
from fxlint.ops.table import has_model
from fxlint.report.result import Report
from fxlint.sandbox.environment import environment
from fxlint.source.frames import location_of, user_location
from fxlint.source.sites import innermost_user_frame, is_internal
from fxlint.targets.failure import describe, running_user_code
from fxlint.torch_compat.patches import replaced

_ALONE = "help: run it with one process and one device, or put `fxlint.watch()` around the step"


def lint_first_step(
    name: str, arguments: Sequence[str], is_module: bool, options: Options, layers: bool, finish: Finish
) -> NoReturn:
    def stop() -> NoReturn:
        session.close_step()
        finish(partial(_report, session, name, options, layers))

    session = StoppingSession(has_model, sys._getframe(), stop)
    with environment(weightless=False), _refusing_to_train_unseen(finish), session.watching():
        try:
            _execute(name, arguments, is_module)
        except BaseException as error:
            if os.getpid() != session.process:  # The script has forked.
                raise
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                finish(partial(_failure, error, name))
        stop()


def _execute(name: str, arguments: Sequence[str], is_module: bool) -> None:
    """Do as `python SCRIPT ARGS` or `python -m MODULE ARGS` does."""
    sys.argv = [name, *arguments]
    path = os.path.abspath(name)
    if is_module:
        sys.path.insert(0, os.getcwd())
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    elif os.path.isdir(path):
        runpy.run_path(path, run_name="__main__")
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        script = sys.modules["__main__"] = ModuleType("__main__")
        loader = SourceFileLoader("__main__", path)
        vars(script).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(script))


def _report(session: StoppingSession, name: str, options: Options, layers: bool) -> Report:
    if not session.training:
        detail = "the loss and the backward pass: the script " + (
            "updates its weights without `backward`" if session.would_update else "ran only inference"
        )
        session.gaps[Unchecked("branch", detail)] = None
    if (report := report_on_session(session, options, layers=layers)) is not None:
        return report
    if session.backward_passes:
        return Report(error="the script's first backward pass follows no forward pass that fxlint could see")
    return Report(
        error=f"`{name}` ended without calling a module or `backward`, so nothing was checked\n"
        "help: pass the arguments that make it train; to check a model that it only defines, "
        f"use `fxlint check {name}`"
    )


def _failure(error: BaseException, name: str) -> Report:
    before = "before its first training step was complete"
    if isinstance(error, SystemExit):
        message = f"the script exited with {error.code!r} {before}"
        return Report(error=message, error_location=user_location(error))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_internal(frame.filename)]
    if not frames and isinstance(error, ImportError):
        return Report(error=f"cannot run `-m {name}`: {error}")
    if frames:
        print(
            "Traceback (most recent call last):",
            "".join(traceback.format_list(frames)),
            sep="\n",
            file=sys.stderr,
        )
    try:
        with running_user_code("the script"):
            raise error
    except TargetError as failure:
        report = Report(error=str(failure), error_location=failure.location)
    except BaseException:
        report = Report(error=f"the script raised {describe(error)}", error_location=user_location(error))
    return replace(report, error=f"{report.error}\nnote: this happened {before}")


def _refusing_to_train_unseen(finish: Finish) -> AbstractContextManager[None]:
    """Other threads and processes are not watched, so nothing would keep them from updating weights."""

    def refuse(what: str) -> NoReturn:
        frame = innermost_user_frame()
        message = f"the script {what}, where fxlint cannot follow it\n{_ALONE}"
        finish(partial(Report, error=message, error_location=frame and location_of(frame)))

    backward = torch.autograd.backward

    @wraps(backward)
    def watched_only(*args: Any, **kwargs: Any) -> None:
        if current_session() is None:
            refuse("trains in another thread or process")
        backward(*args, **kwargs)

    def no_processes(*_: Any, **__: Any) -> NoReturn:
        refuse("starts processes to train in")

    return replaced(
        (torch.autograd, "backward", watched_only),
        (importlib.import_module("torch.multiprocessing.spawn"), "start_processes", no_processes),
        (torch.multiprocessing, "start_processes", no_processes),
    )
