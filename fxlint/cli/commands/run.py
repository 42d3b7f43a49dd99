"""`fxlint run`."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fxlint.cli import flags
from fxlint.cli.arguments import Parser
from fxlint.cli.streams import show
from fxlint.config import DEFAULT_SECONDS, DEFAULT_STEPS, make_options
from fxlint.errors import TargetError, UsageError
from fxlint.report.result import Report
from fxlint.report.source import project_path
from fxlint.report.text import render_error
from fxlint.rules import all_rules
from fxlint.settings.tables import seconds
from fxlint.spelling import excerpt
from fxlint.targets.address import Address, locate

_HELP = f"""\
The script runs as `python SCRIPT ARGS` would run it, for up to {DEFAULT_STEPS} iterations or
{DEFAULT_SECONDS:g} s of training, and ends before it saves anything. What it prints goes to standard error.
fxlint's own options come before the script; all that follows it is the script's.
"""
_OWN_FLAGS = (
    "--format",
    "--select",
    "--ignore",
    "--strict",
    "--exit-zero",
    "--baseline",
    "--write-baseline",
    "--confirm",
    "--fix",
    "--unsafe-fixes",
    "--diff",
)
_LAUNCHERS = ("python", "python3", "accelerate", "deepspeed")


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [ARGS...]\n       %(prog)s [options] -m MODULE [ARGS...]"
    parser.epilog = _HELP + flags.EXIT_STATUS_HELP
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.section(
        "analysis",
        {
            "--steps": {
                "type": int,
                "metavar": "N",
                "help": "run this many iterations, however long they take",
            },
            "--scale": flags.SCALE,
            "--no-overflow-assumption": flags.NO_OVERFLOW_ASSUMPTION,
            "--confirm": flags.switch("search for a batch on which each warning in a pass happens"),
            "--confirm-seconds": flags.CONFIRM_SECONDS,
        },
    )
    flags.add_rule_flags(parser)
    flags.add_fix_flags(parser)
    flags.add_report_flags(parser)
    flags.add_settings_flags(parser)
    flags.add_worker_flags(parser, with_jobs=False)


def run(arguments: argparse.Namespace) -> int:
    # Reading specs takes sympy, which --help should not wait for.
    from fxlint.cli import ranks
    from fxlint.cli.baselines import BaselineUse
    from fxlint.cli.delivery import Delivery
    from fxlint.cli.execution import Checked
    from fxlint.cli.fixing.fixer import Fixer
    from fxlint.cli.fixing.targets import Script
    from fxlint.cli.job import Job
    from fxlint.cli.script_job import run_script
    from fxlint.cli.script_request import ScriptRequest
    from fxlint.targets.request import InitRequest, InputRequest

    is_module = arguments.module is not None
    words = [*(arguments.module or ()), *arguments.words]
    name, *script_arguments = (words[1:] if words[:1] == ["--"] else words) or [""]
    if not name:
        raise UsageError("name a script, as in `fxlint run train.py --epochs 1`, or a module after -m")
    if arguments.steps is not None and arguments.steps < 1:
        raise UsageError(f"--steps takes a whole number from 1 up, not {excerpt(arguments.steps)}")
    arguments.targets = [name]
    project = flags.project_of(arguments)
    options = make_options(
        flags.option_flags(arguments), all_rules(), replace(project.options, dims={}, baseline=None)
    )
    timeout = project.timeout if arguments.timeout is None else seconds(arguments.timeout)
    baseline = BaselineUse(arguments, project)
    delivery = Delivery(arguments, project.root, keep=[project.file, baseline.file, project.options.baseline])

    fixer, job = Fixer(arguments, delivery, baseline), None
    is_fixing = bool(fixer.request and fixer.request.is_asked_for)
    if is_fixing and "LOCAL_RANK" in os.environ:
        raise UsageError("repairs are tried by running the script again, so run it in one process for that")
    try:
        file = None if is_module else _script_file(name)
    except TargetError as error:
        report = Report(error=str(error))
    else:
        key = name if file is None else project_path(str(file), project.root) or file.name
        job = Job(
            name, f"run {key}", Address(name, "", file), options, InputRequest(), InitRequest(), timeout
        )
        request = ScriptRequest(
            name, script_arguments, is_module, options, delivery.uses("html"), arguments.steps
        )
        if is_fixing:
            script = Script(job, request, project.root)
            report = fixer.fixed(script.checked_with({}, ()), script)[0].report
        else:
            report = run_script(request, timeout)
    if ranks.rank():
        ranks.hand_in(report)
        if report.error is None:
            return 0
        # It fails, so that the launcher ends the ranks that would wait for it.
        show(render_error(f"rank {ranks.rank()}: {report.error}", report.error_location), sys.stderr)
        return 2
    report = ranks.with_other_ranks(report)
    report = replace(_with_advice(report, name, script_arguments), target=name, strict=options.strict)
    if report.error is not None:
        show(render_error(report.error, report.error_location), sys.stderr)
    reports = baseline.apply([Checked(job, report)], judged_comments=False)
    try:
        return delivery.deliver(reports)
    finally:
        fixer.show_remarks()
        baseline.show_remark()


def _script_file(name: str) -> Path:
    file = Path(os.path.abspath(name))
    if os.path.isfile(file) or os.path.isfile(file / "__main__.py"):
        return file
    if name == "torchrun":
        raise TargetError("torchrun comes first, as in `torchrun --nproc-per-node 2 -m fxlint run train.py`")
    if name in _LAUNCHERS:
        raise TargetError(f"leave out `{name}`: fxlint starts the script itself, as in `fxlint run train.py`")
    if os.path.isdir(file):
        raise TargetError(f"`{name}` is a directory; name the script in it")
    if ".py:" in name:
        raise TargetError(f"`run` takes a whole script; did you mean `fxlint check {name}`?")
    if name.endswith(".py"):
        locate(name)  # It suggests the nearest name.
    is_dotted = all(part.isidentifier() for part in name.split("."))
    raise TargetError(
        f"there is no file `{name}`" + (f"; for a module, write `-m {name}`" if is_dotted else "")
    )


def _with_advice(report: Report, name: str, script_arguments: Sequence[str]) -> Report:
    misplaced = next((word for word in script_arguments if word.partition("=")[0] in _OWN_FLAGS), None)
    if report.error is None or misplaced is None:
        return report
    advice = f"help: {shlex.quote(misplaced)} went to the script; fxlint's options come before `{name}`"
    return replace(report, error=f"{report.error}\n{advice}")
