"""Running a script through some iterations of its training, and no further."""

from __future__ import annotations

import builtins
import importlib
import os
import re
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, wraps
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

import torch

from fxlint.analysis.result import Analysis
from fxlint.capture.live.observed import Fault, Raised
from fxlint.capture.live.session import current_session
from fxlint.capture.live.stopping import StoppingSession
from fxlint.cli.process.interpreter import Finish
from fxlint.cli.ranks import PEER_ENDED, rank
from fxlint.cli.script_request import ScriptRequest
from fxlint.config import DEFAULT_SECONDS, DEFAULT_STEPS
from fxlint.errors import TargetError
from fxlint.finding import Unchecked
from fxlint.fixes.offer import untried_in
from fxlint.fixes.scripts import ScriptReport
from fxlint.linter import selected
from fxlint.live_confirm import confirmed_on_replay
from fxlint.live_report import report_on_session
from fxlint.ops.table import has_model
from fxlint.report.result import Report
from fxlint.report.source import display_path
from fxlint.rules._faults import with_fault
from fxlint.sandbox.effects import DELETES, Effect, refusing_effects
from fxlint.sandbox.environment import environment
from fxlint.sandbox.isolation import seed_generators
from fxlint.sandbox.saving import is_saving
from fxlint.source.frames import entries_of, file_of, location_of, user_location
from fxlint.source.overlay import source_of
from fxlint.source.sites import Site, innermost_user_frame, is_internal
from fxlint.spelling import excerpt
from fxlint.targets.failure import describe, running_user_code
from fxlint.torch_compat.patches import replaced

_TIME_FOR_THE_TRAINING_THREAD = 5.0
_PEER_IS_GONE = r"Connection (closed|reset) by peer|Broken pipe"
_stopping = threading.Lock()
_ALONE = "help: run it with one process and one device, or put `fxlint.watch()` around the step"


def lint_script(request: ScriptRequest, finish: Finish) -> NoReturn:
    def stop(why: str) -> NoReturn:
        _stopping.acquire()  # For good: one thread ends the process.
        session.is_training = False
        session.close_step()
        finish(partial(_report, session, request, why))

    def before_effect(effect: Effect) -> None:
        if not session.is_training or os.getpid() != session.process or not is_saving(effect):
            return
        verb = "delete" if effect.kind == DELETES else "write"
        why = f"the script would {verb} {display_path(effect.path or '')}"
        if (
            current_session() is None
        ):  # The training thread stops at its next op, unless it waits for this one.
            session.stop_reason = why
            time.sleep(_TIME_FOR_THE_TRAINING_THREAD)
        stop(why)

    # Were each rank to keep its own time, one would be left waiting for another.
    seconds = DEFAULT_SECONDS if request.steps is None and not rank() else None
    steps = request.steps or DEFAULT_STEPS
    session = StoppingSession(has_model, sys._getframe(), stop, steps, seconds)
    if request.fixing:  # Runs are compared, and the script may set no seed of its own.
        seed_generators(0)
    with (
        environment(weightless=False),
        _refusing_to_train_unseen(finish),
        refusing_effects(on_all_threads=True, instead=before_effect),
        session.watching(),
    ):
        try:
            _execute(request.name, request.arguments, request.is_module)
        except BaseException as error:
            if os.getpid() != session.process:  # The script has forked.
                raise
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                if not session.is_training:
                    finish(partial(_failure, error, request))
                _note_failure(session, error)
                stop("the script failed")
        stop("")


def _note_failure(session: StoppingSession, error: BaseException) -> None:
    """What was analysed still counts. The error may follow from a NaN, or be a fault of its own."""
    session.is_training = False
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and re.search(_PEER_IS_GONE, str(error))
    ):
        session.gaps[Unchecked("branch", PEER_ENDED)] = None
        return
    session.monitor.on_error(error, site := _site_of(error))
    _print_traceback(error)
    what = (
        f"exited with {error.code!r}"
        if isinstance(error, SystemExit)
        else f"raised {excerpt(describe(error))}"
    )
    gap = Unchecked.at(site.location, "branch", f"everything after this line, where the script {what}")
    session.close_step(gap)
    session.gaps[gap] = None


def _site_of(error: BaseException) -> Site:
    entries = (each for each in entries_of(error.__traceback__) if not is_internal(file_of(each.tb_frame)))
    return Site(tuple((each.tb_frame.f_code, each.tb_lasti) for each in entries)[::-1])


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
        exec(compile(source_of(path), path, "exec", dont_inherit=True), vars(script))


def _report(session: StoppingSession, request: ScriptRequest, why: str) -> Report:
    name, monitor = request.name, session.monitor
    if not session.training:
        detail = "the loss and the backward pass: the script " + (
            "updates its weights without `backward`" if session.would_update else "ran only inference"
        )
        session.gaps[Unchecked("branch", detail)] = None
    elif not monitor.observed.fault:  # After a fault, the rest waits for its repair.
        session.gaps |= dict.fromkeys([*monitor.optimizers.gaps(), *session.last_batches.gaps()])
    confirm = partial(confirmed_on_replay, options=request.options) if request.options.confirm else None
    analyses: list[Analysis] = []
    report = report_on_session(
        session, request.options, layers=request.layers, confirm=confirm, on_analysed=analyses.extend
    )
    if report is not None:
        *others, scope = report.assumptions
        report = replace(report, assumptions=(*others, f"{scope}, until {why}" if why else scope))
        if request.fixing is None:
            return report
        return ScriptReport(**vars(report), losses=tuple(monitor.losses), untried=untried_in(analyses))
    if monitor.passes:
        return Report(error="the script's backward passes follow no forward pass that fxlint could see")
    return Report(
        error=f"`{name}` ended without calling a module or `backward`, so nothing was checked\n"
        "help: pass the arguments that make it train; to check a model that it only defines, "
        f"use `fxlint check {name}`"
    )


def _print_traceback(error: BaseException) -> None:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_internal(frame.filename)]
    if frames and not isinstance(error, SystemExit):
        print(
            "Traceback (most recent call last):",
            "".join(traceback.format_list(frames)),
            sep="\n",
            file=sys.stderr,
        )


def _failure(error: BaseException, request: ScriptRequest) -> Report:
    before = "before its first training step was complete"
    if isinstance(error, SystemExit):
        message = f"the script exited with {error.code!r} {before}"
        return Report(error=message, error_location=user_location(error))
    site = _site_of(error)
    if not site.frames and isinstance(error, ImportError):
        return Report(error=f"cannot run `-m {request.name}`: {error}")
    _print_traceback(error)
    # A schedule computes its first rate as it is made.
    is_scheduling = any("lr_scheduler" in file_of(each.tb_frame) for each in entries_of(error.__traceback__))
    if is_scheduling and (
        found := selected(with_fault([], Fault(Raised(site, error), 1, None)), request.options)
    ):
        gap = Unchecked.at(site.location, "branch", "all of the training, which did not start")
        return Report(findings=tuple(found), unchecked=(gap,))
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
