"""What a worker does for one target. Any failure becomes a failed report."""

from __future__ import annotations

import linecache
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fxlint.cli.process.supervision import OUT_OF_MEMORY_HELP
from fxlint.cli.streams import internal_error, print_traceback_if_debugging
from fxlint.cli.sweep.footprint import Footprint, files_behind, watched
from fxlint.cli.sweep.groups import Swept
from fxlint.cli.sweep.obstacles import Obstacle
from fxlint.config import Options, with_sizes
from fxlint.equivalence.result import Comparison
from fxlint.errors import FxlintError
from fxlint.finding import Location
from fxlint.fixes.request import Fixing
from fxlint.report.result import Report
from fxlint.source.frames import user_location
from fxlint.source.overlay import overlaid
from fxlint.targets.address import Address
from fxlint.targets.request import Dialect, InitRequest, InputRequest

if TYPE_CHECKING:
    from fxlint.capture.core.program import Program
    from fxlint.fixes.repairer import Repairer


@dataclass(frozen=True)
class Outcome:
    report: Report
    obstacle: Obstacle | None = None
    """What kind of failure the report tells of."""
    taken: frozenset[str] = frozenset()
    """The names of the inputs and constructor arguments that the target had a use for."""
    files: frozenset[str] = frozenset()
    """The user's files whose functions ran, and those that it read."""
    generated_sources: Mapping[str, list[str]] = field(default_factory=dict)
    """The lines of the code that the report points to and that is in no file."""
    objection: str | None = None
    """Why the edit that the target was asked about does not hold for it."""

    def unless_refused(self, footprint: Footprint) -> Outcome:
        """Code that caught the refusal and went on has not run as it was written either."""
        is_imported = self.obstacle is None or self.obstacle.kind != "import"
        if (refusal := footprint.refusal(is_imported=is_imported)) is None:
            return self
        report = Report(
            error=f"it {refusal.effect}, which a sweep does not allow", error_location=refusal.location
        )
        return Outcome(report, Obstacle.of_effect(refusal.effect), files=self.files)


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
    init: InitRequest
    timeout: float
    directory: Path | None = None
    """Where it runs, if not in the working directory."""
    sweep: Swept | None = None
    """Set if the user asked for its whole file."""
    ranges: bool = False
    layers: bool = False
    tests: Path | None = None
    """Where to write a test for each confirmed finding."""
    fixing: Fixing | None = None
    """Set if repairs are to be tried."""

    @property
    def source(self) -> Hashable:
        return (
            self.sweep.group if self.sweep and self.is_found else self.address.file or self.address.container
        )

    @property
    def is_found(self) -> bool:
        """Whether neither the user nor the settings named it."""
        return self.sweep is not None and self.sweep.definition is not None

    def run(self, on_loaded: Callable[[], None]) -> Outcome:
        with overlaid(self.fixing.texts if self.fixing else {}):
            if self.sweep is None:
                return self._attempt(on_loaded)
            with watched(self.sweep.group.scratch, refuses=self.is_found) as footprint:
                outcome = self._attempt(on_loaded)
        return replace(outcome, files=outcome.files | footprint.files).unless_refused(footprint)

    def _attempt(self, on_loaded: Callable[[], None]) -> Outcome:
        try:
            return self._lint(on_loaded)
        except BaseException as error:
            return Outcome(failed_report(error), Obstacle.of(error), files=files_behind(error))

    def _lint(self, on_loaded: Callable[[], None]) -> Outcome:
        # These import torch, which a mistyped flag or path should not have to wait for.
        from fxlint.guesses import lint_with_guesses
        from fxlint.linter import lint
        from fxlint.targets.assembly import names_taken
        from fxlint.targets.rejections import explaining_rejection
        from fxlint.witness.replay.writer import TestWriter

        os.chdir(self.directory or os.curdir)
        with self._opened() as program:
            on_loaded()
            made, options = program.construction, with_sizes(self.options, program.example_sizes)
            if self.fixing and self.fixing.edited:
                return Outcome(
                    Report(), objection=self._repairer(program, options).objection(self.fixing.edited)
                )
            writer = TestWriter(self.tests, self.address, made, options) if self.tests else None
            with explaining_rejection(program, self.request):
                if self.ranges:
                    report = lint(program, options, ranges=True)
                else:
                    report = lint_with_guesses(program, options, layers=self.layers, on_confirmed=writer)
            if self.fixing and any(each.severity != "note" for each in report.findings):
                report = self._repairer(program, options).with_fixes(report)
            taken = names_taken(program, self.request, self.init)
        files = {location.file for location in _locations(report) if not os.path.isfile(location.file)}
        sources = {file: linecache.getlines(file) for file in files}
        return Outcome(report, None, taken, frozenset(file for file, _ in report.reached), sources)

    def _repairer(self, program: Program, options: Options) -> Repairer:
        from fxlint.fixes.repairer import Repairer
        from fxlint.targets.loader import rebuilt

        assert self.fixing is not None
        rebuild = partial(rebuilt, self.address, self.request, self.init, is_discovered=self.is_found)
        return Repairer(program, rebuild, options, self.fixing)

    @contextmanager
    def _opened(self) -> Iterator[Program]:
        """Without the values of large tensors, unless they are needed and fit in memory."""
        from fxlint.targets.loader import open_target
        from fxlint.witness.verdicts import is_worth_building_in_full

        opened = partial(open_target, self.address, self.request, self.init, is_discovered=self.is_found)
        if self.options.capture != "dynamo":
            with opened(weightless=True) as program:
                needs_values = self.options.confirm or (self.fixing and self.fixing.is_asked_for)
                if not (needs_values and is_worth_building_in_full(program)):
                    yield program
                    return
        with opened(weightless=False) as program:
            yield program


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
        options = with_sizes(replace(lead.options, strict=self.strict), lead.request.for_parameters(()).dims)
        request = Request(self._names(), options, Dialect.COMMAND_LINE, self.share_weights, self.edges)
        try:
            os.chdir(lead.directory or os.curdir)
            with open_pair(
                (self.first.address, self.second.address),
                lead.request.for_parameters(()),
                lead.init.for_parameters(()),
            ) as programs:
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
