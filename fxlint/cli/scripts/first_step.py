"""Running a script up to the end of its first backward pass."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NoReturn

import torch

from fxlint.capture.live.session import current_session
from fxlint.capture.live.stopping import StoppingSession
from fxlint.cli.scripts.process import Order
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

Finish = Callable[[Callable[[], Report]], NoReturn]
"""Ends the process with the report that a function makes."""

_ALONE = "help: run it with one process and one device, or put `fxlint.watch()` around the step"


def lint_first_step(execute: Callable[[], None], order: Order, finish: Finish) -> NoReturn:
    def stop() -> NoReturn:
        session.close_step()
        finish(partial(_report, session, order))

    session = StoppingSession(has_model, sys._getframe(), stop)
    with environment(weightless=False), _refusing_to_train_unseen(finish), session.watching():
        try:
            execute()
        except BaseException as error:
            if os.getpid() != session.process:  # The script has forked.
                raise
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                finish(partial(_failure, error, order))
        stop()


def _report(session: StoppingSession, order: Order) -> Report:
    if not session.training:
        detail = "the loss and the backward pass: the script " + (
            "updates its weights without `backward`" if session.would_update else "ran only inference"
        )
        session.gaps[Unchecked("branch", detail)] = None
    if (report := report_on_session(session, order.options, layers=order.layers)) is not None:
        return report
    if session.backward_passes:
        return Report(error="the script's first backward pass follows no forward pass that fxlint could see")
    return Report(
        error=f"`{order.name}` ended without calling a module or `backward`, so nothing was checked\n"
        "help: pass the arguments that make it train; to check a model that it only defines, "
        f"use `fxlint check {order.name}`"
    )


def _failure(error: BaseException, order: Order) -> Report:
    before = "before its first training step was complete"
    if isinstance(error, SystemExit):
        message = f"the script exited with {error.code!r} {before}"
        return Report(error=message, error_location=user_location(error))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_internal(frame.filename)]
    if not frames and isinstance(error, ImportError):
        return Report(error=f"cannot run `-m {order.name}`: {error}")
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
