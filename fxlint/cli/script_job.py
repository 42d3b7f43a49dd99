"""Runs a script in an interpreter of its own, which alone imports torch."""

from __future__ import annotations

from functools import partial
from typing import NoReturn

from fxlint.cli.process.interpreter import Finish, run_in_interpreter
from fxlint.cli.script_request import ScriptRequest
from fxlint.report.result import Report
from fxlint.source.overlay import overlaid


def run_script(request: ScriptRequest, timeout: float) -> Report:
    return run_in_interpreter(partial(_lint, request), timeout)


def _lint(request: ScriptRequest, finish: Finish) -> NoReturn:
    from fxlint.cli.script import lint_script

    with overlaid(request.fixing.texts if request.fixing else {}):
        lint_script(request, finish)
