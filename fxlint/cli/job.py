"""What a worker does for one target. Any failure becomes a failed report."""

from __future__ import annotations

import linecache
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from fxlint.cli.process.interpreter import Finish
from fxlint.cli.process.supervision import OUT_OF_MEMORY_HELP
from fxlint.cli.streams import internal_error, print_traceback_if_debugging
from fxlint.config import Options
from fxlint.equivalence.result import Comparison
from fxlint.errors import FxlintError
from fxlint.finding import Location
from fxlint.report.result import Report
from fxlint.source.frames import user_location
from fxlint.targets.address import Address
from fxlint.targets.failure import NeedsArguments
from fxlint.targets.request import Dialect, InputRequest

if TYPE_CHECKING:
    from fxlint.capture.core.program import Program


@dataclass(frozen=True)
class Outcome:
    report: Report
    needs_arguments: bool = False
    """Whether it failed only for want of `--init` or `--input`."""
    parts: frozenset[str] = frozenset()
    """The classes of the same file that ran inside the model."""
    generated_sources: Mapping[str, list[str]] = field(default_factory=dict)
    """The lines of the code that the report points to and that is in no file."""


@dataclass(frozen=True)
class Job:
    """One target, with the flags and settings that apply to it."""

    label: str
    """What the report calls it."""
    key: str
    """What the baseline calls it, which is the same from any directory."""
    address: Address
    options: Options
    request: InputRequest
    init: Mapping[str, Any]
    timeout: float
    directory: Path | None = None
    """Where it runs, if not in the working directory."""
    is_from_file: bool = False
    """Whether the user asked for its whole file."""
    is_discovered: bool = False
    """Whether, besides, the settings do not name it."""
    ranges: bool = False
    layers: bool = False
    tests: Path | None = None
    """Where to write a test for each confirmed finding."""

    @property
    def source(self) -> Hashable:
        return self.address.file or self.address.container

    def run(self, on_loaded: Callable[[], None]) -> Outcome:
        try:
            return self._lint(on_loaded)
        except BaseException as error:
            return Outcome(failed_report(error), needs_arguments=isinstance(error, NeedsArguments))

    def _lint(self, on_loaded: Callable[[], None]) -> Outcome:
        # These import torch, which a mistyped flag or path should not have to wait for.
        from fxlint.linter import lint
        from fxlint.targets.loader import watch_parts
        from fxlint.targets.rejections import explaining_rejection
        from fxlint.witness.replay.writer import TestWriter

        os.chdir(self.directory or os.curdir)
        with self._opened() as program:
            on_loaded()
            watching = watch_parts(program) if self.is_from_file else nullcontext(set[str]())
            made = program.construction
            writer = TestWriter(self.tests, self.address, made, self.options) if self.tests else None
            with explaining_rejection(program, self.request), watching as parts:
                report = lint(
                    program, self.options, ranges=self.ranges, layers=self.layers, on_confirmed=writer
                )
        files = {location.file for location in _locations(report) if not os.path.isfile(location.file)}
        return Outcome(report, False, frozenset(parts), {file: linecache.getlines(file) for file in files})

    @contextmanager
    def _opened(self) -> Iterator[Program]:
        """Without the values of large tensors, unless they are needed and fit in memory."""
        from fxlint.targets.loader import open_target
        from fxlint.witness.verdicts import is_worth_building_in_full

        opened = partial(open_target, self.address, self.request, self.init, is_from_file=self.is_discovered)
        if self.options.capture != "dynamo":
            with opened(weightless=True) as program:
                if not (self.options.confirm and is_worth_building_in_full(program)):
                    yield program
                    return
        with opened(weightless=False) as program:
            yield program


@dataclass(frozen=True)
class Listing:
    """Finds the models in the file of a job that names none."""

    job: Job

    @property
    def label(self) -> str:
        return self.job.label

    @property
    def timeout(self) -> float:
        return self.job.timeout

    @property
    def source(self) -> Hashable:
        return self.job.source

    def run(self, on_loaded: Callable[[], None]) -> list[str] | Report:
        from fxlint.targets.loader import names_in

        try:
            os.chdir(self.job.directory or os.curdir)
            names = names_in(self.job.address)
        except BaseException as error:
            return failed_report(error)
        on_loaded()
        return names


@dataclass(frozen=True)
class ScriptRequest:
    """What `fxlint run` asks of the script's interpreter."""

    name: str
    arguments: Sequence[str]
    is_module: bool
    options: Options
    layers: bool

    def __call__(self, finish: Finish) -> NoReturn:
        from fxlint.cli.first_step import lint_first_step

        lint_first_step(self.name, self.arguments, self.is_module, self.options, self.layers, finish)


@dataclass(frozen=True)
class CompareJob:
    """The two targets of `fxlint compare`."""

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


def failed_report(error: BaseException) -> Report:
    print_traceback_if_debugging(error)
    for each in (error, error.__cause__):
        if isinstance(each, MemoryError) or (
            isinstance(each, RuntimeError) and "can't allocate memory" in str(each)
        ):
            message = f"the target ran out of memory\n{OUT_OF_MEMORY_HELP}"
            return Report(error=message, error_location=user_location(each))
    if isinstance(error, FxlintError):
        return Report(error=str(error), error_location=error.location)
    if isinstance(error, SystemExit):
        return Report(error=f"the model called sys.exit({error.code!r})", error_location=user_location(error))
    if not isinstance(error, Exception):
        return Report(error=f"the model raised {type(error).__name__}", error_location=user_location(error))
    return Report(error=internal_error(error))


def _locations(report: Report) -> Iterator[Location]:
    for finding in report.findings:
        yield from filter(
            None, [finding.location, *finding.stack, *(step.location for step in finding.steps)]
        )
    yield from filter(None, (row.location for row in report.ranges))
