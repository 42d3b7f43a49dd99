"""Runs a comparison in a worker, and prints it."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from fxlint.cli import flags
from fxlint.cli.job import Job, failed_report
from fxlint.cli.plan import Planner
from fxlint.cli.process.deaths import Death
from fxlint.cli.process.pool import Pool
from fxlint.cli.streams import show
from fxlint.equivalence.json_format import format_comparison, format_failure
from fxlint.equivalence.result import Comparison
from fxlint.equivalence.text import render_comparison
from fxlint.errors import UsageError
from fxlint.report.result import Report
from fxlint.report.text import render_error
from fxlint.targets.request import Dialect


@dataclass(frozen=True)
class _Task:
    first: Job
    second: Job
    strict: bool
    share_weights: bool
    edges: bool

    @property
    def label(self) -> str:
        return f"{self.first.label} and {self.second.label}"

    @property
    def timeout(self) -> float:
        return self.first.timeout

    @property
    def source(self) -> Hashable:
        return self.first.source

    def run(self, on_loaded: Callable[[], None]) -> Comparison | Report:
        # These import torch, which a mistyped flag or path should not have to wait for.
        from fxlint.equivalence.comparison import Request, compare_programs
        from fxlint.equivalence.loading import open_pair

        # The settings may describe either target.
        lead = self.second if self.second.directory and not self.first.directory else self.first
        options = replace(lead.options, strict=self.strict)
        request = Request(self._names(), options, Dialect.COMMAND_LINE, self.share_weights, self.edges)
        try:
            os.chdir(lead.directory or os.curdir)
            with open_pair((self.first.address, self.second.address), lead.request, lead.init) as programs:
                on_loaded()
                return compare_programs(*programs, request)
        except BaseException as error:
            return failed_report(error)

    def _names(self) -> tuple[str, str]:
        """The shortest that tell the two apart."""
        first, second = (job.address.name or job.label for job in (self.first, self.second))
        return (first, second) if first != second else (self.first.label, self.second.label)


def compare(arguments: argparse.Namespace) -> int:
    if len(arguments.targets) != 2:
        raise UsageError("name two targets, as in `fxlint compare old.py:attention new.py:attention`")
    targets = arguments.targets[0], arguments.targets[1]
    result = _result(arguments)
    if isinstance(result, Comparison):
        is_json = arguments.format == "json"
        show(format_comparison(targets, result) if is_json else render_comparison(result), sys.stdout)
        return 0 if result.equivalent else 1
    show(render_error(result.error or "", result.error_location), sys.stderr)
    if arguments.format == "json":
        show(format_failure(targets, result.error or ""), sys.stdout)
    return 2


def _result(arguments: argparse.Namespace) -> Comparison | Report:
    """A report stands for a failure."""
    pool = Pool()  # Before the flags are read: --init can import torch, after which no worker is forked.
    planner = Planner(arguments, flags.project_of(arguments))
    first, second = (planner.named(target)[0] for target in arguments.targets)
    if isinstance(first, Report):
        return first
    if isinstance(second, Report):
        return second
    task = _Task(first, second, arguments.strict, not arguments.no_share_weights, not arguments.no_edges)
    with pool:
        (result,) = pool.run([task])
    return (
        Report(error=result.message, error_location=result.location) if isinstance(result, Death) else result
    )
