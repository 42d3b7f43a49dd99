"""Lints what the tests called. That waits until they have all run, so that none can notice."""

from __future__ import annotations

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from fxlint.api import lint_call
from fxlint.cli.execution import Checked
from fxlint.cli.job import Job, failed_report
from fxlint.cli.plan import key_of
from fxlint.cli.streams import silenced
from fxlint.cli.sweep.obstacles import Obstacle
from fxlint.cli.sweep.skipping import skipped
from fxlint.config import make_options
from fxlint.report.result import Report
from fxlint.report.source import display_path
from fxlint.rules import all_rules
from fxlint.sandbox.effects import Refused, refusing_effects
from fxlint.settings import Project
from fxlint.targets.address import Address
from fxlint.targets.request import InitRequest, InputRequest
from fxlint.testing.calls import Example


def lint_example(example: Example, project: Project, *, strict: bool | None) -> Checked:
    file = Path(os.path.abspath(example.file))
    address = Address(display_path(str(file)), example.name, file)
    entry = project.entry_of(getattr(example.function, "__self__", example.function))
    own = {"strict": strict, "autocast": example.autocast}
    options = replace(
        make_options(own, all_rules(), entry.options if entry else project.options), baseline=None
    )
    report, reason = Report(error=example.problem), "it cannot be copied"
    if example.function and example.call:
        try:
            # It runs again, also on other inputs, and must not repeat what it did for the test.
            with tempfile.TemporaryDirectory() as scratch, silenced(), refusing_effects(Path(scratch)):
                report = lint_call(example.function, example.call, [], options, project, entry)
        except Refused as effect:
            report, reason = Report(error=f"it {effect}"), f"it {effect}"
        except (Exception, SystemExit) as error:
            report, reason = failed_report(error), Obstacle.of(error).reason
    definition = f"{address.container}:{example.name.partition('.')[0]}"
    report = replace(report, target=str(address), definition=definition, called_by=example.test)
    report = replace(report, strict=options.strict, is_swept=True)
    if report.error is not None:
        report = skipped(report, example.name, reason, file)
    job = Job(str(address), key_of(address, project.root), address, options, InputRequest(), InitRequest(), 0)
    return Checked(job, report)
