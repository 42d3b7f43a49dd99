"""From the targets of `fxlint check` to their reports."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fxlint.cli.cache import Cache
from fxlint.cli.execution import Checked, execute
from fxlint.cli.job import Job
from fxlint.cli.plan import Planned, Planner
from fxlint.cli.process.pool import Pool
from fxlint.cli.sweep.groups import Group, Swept
from fxlint.cli.sweep.paths import SourceFile, files_of
from fxlint.cli.sweep.skipping import left_to_callers, settled, skipped
from fxlint.errors import TargetError, UsageError
from fxlint.fixes.request import Fixing
from fxlint.report.result import Report
from fxlint.report.source import display_path
from fxlint.settings import Entry, Project
from fxlint.settings.tables import file_pattern
from fxlint.source.frames import is_installed
from fxlint.targets.discovery.definitions import Definition, definitions_in
from fxlint.targets.discovery.files import FileFilter
from fxlint.targets.discovery.index import Index
from fxlint.targets.discovery.precedents import Precedents


class Sweep:
    """Use it in a `with` block, which removes the directory for the targets' temporary files."""

    def __init__(self, arguments: argparse.Namespace, project: Project, planner: Planner) -> None:
        if not (arguments.targets or project.entries):
            raise UsageError(
                "name a target, as in `fxlint check .` or `fxlint check model.py`\n"
                "help: or list the project's targets in pyproject.toml:\n"
                '      [[tool.fxlint.targets]]\n      target = "model.py:Model"'
            )
        self._targets: list[str] = arguments.targets
        self._project, self._planner = project, planner
        excluded = [(pattern, project.root) for pattern in project.exclude]
        excluded += [(file_pattern(pattern), Path.cwd()) for pattern in arguments.exclude or ()]
        self._filter = FileFilter(excluded)
        self._cache = None if arguments.no_cache else Cache(project.root)
        self._index = self._cache.index if self._cache else Index()
        self._precedents = Precedents(self._index)
        self._scratch = tempfile.TemporaryDirectory(prefix="fxlint-", ignore_cleanup_errors=True)
        self._files: set[Path] = set()
        self._definitions: list[Definition] = []
        self.ran: list[Checked] = []
        """Each job with its own result, before those that are skipped or ran inside others are settled."""
        self.covers_project = False
        """Whether each of the project's targets was checked."""
        self.is_whole_project = not self._targets or any(
            os.path.realpath(each) == os.path.realpath(project.root) for each in self._targets
        )

    def __enter__(self) -> Sweep:
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def check(self, pool: Pool, *, layers: bool, fixing: Fixing | None = None) -> list[Checked]:
        plan = [
            replace(each, layers=layers, fixing=fixing) if isinstance(each, Job) else each
            for each in self._plan()
        ]
        self.covers_project = all(self._covers(entry, plan) for entry in self._project.entries)
        if self._cache:
            self._cache.consider(self._files)
        checked = execute([each for each in plan if not _is_helper(each)], pool, self._cache)
        self._refuse_unused_flags(checked)
        checked += [left_to_callers(each) for each in plan if isinstance(each, Job) and _is_helper(each)]
        self.ran = checked
        return settled(checked, self._definitions)

    def again(self, checked: Sequence[Checked]) -> list[Checked]:
        """As `check` gives them, with the new results of some of its jobs."""
        new = {each.job.key: each for each in checked if each.job}
        self.ran = [new.get(each.job.key, each) if each.job else each for each in self.ran]
        return settled(self.ran, self._definitions)

    def may_edit(self, file: Path) -> bool:
        """Whether a file is checked, or would be in a sweep of the whole project."""
        named = (each.job.address.file for each in self.ran if each.job and each.job.address.file)
        own = {each.resolve() for each in (*self._files, *named)}
        is_own = file in own or self._filter.includes(file, self._project.root.resolve())
        return is_own and not is_installed(file)

    def _plan(self) -> list[Planned]:
        plan = [each for target in self._targets for each in self._planned(target, None)]
        for entry in self._project.entries:
            if self.is_whole_project or self._is_in_a_target(entry):
                is_new = not (self._targets and self._covers(entry, plan))
                plan += self._planned(self._planner.written(entry), entry) if is_new else []
        # What a sweep finds again, as through a link or a second target, is checked once.
        seen = {_identity(each) for each in plan if isinstance(each, Job) and not each.sweep}
        distinct = []
        for each in plan:
            if isinstance(each, Job) and each.sweep:
                if _identity(each) in seen:
                    continue
                seen.add(_identity(each))
            distinct.append(each)
        return distinct

    def _planned(self, target: str, entry: Entry | None) -> list[Planned]:
        try:
            files = files_of(target, self._filter)
        except TargetError as error:
            return [Report(target, error=str(error))]
        if files is None:
            return [self._planner.planned(target, entry)] if entry else self._planner.named(target)
        self._files.update(file.path for file in files)
        return [each for file in files for each in self._in_file(file)]

    def _in_file(self, file: SourceFile) -> Iterator[Planned]:
        if error := self._index.outline(file.path).error:
            yield from self._unreadable(file, error)
            return
        found = {each.name: each for each in definitions_in(file.path, self._index, is_named=file.is_named)}
        self._definitions += found.values()
        entries = self._project.entries
        listed = [each.name for each in entries if each.name and each.is_in(file.container, file.path)]
        group = Group.of(file.path, Path(self._scratch.name))
        for name in dict.fromkeys([*found, *listed]):
            definition = None if name in listed else found[name]
            if definition is None:
                jobs = self._planner.named(f"{file.container}:{name}")
            else:
                jobs = self._planner.found(file.container, file.path, name)
            for job in jobs:
                if isinstance(job, Job):
                    precedents = (
                        self._precedents.of(file.path, name) if name in found and found[name].is_class else ()
                    )
                    sweep = Swept(file.path, group, file.is_named, definition)
                    job = replace(job, sweep=sweep, init=replace(job.init, precedents=precedents))
                yield job

    def _unreadable(self, file: SourceFile, error: str) -> list[Planned]:
        if not file.is_named:
            report = Report(file.container, error=error, strict=self._planner.options.strict)
            name = display_path(str(file.path))
            return [skipped(replace(report, definition=name), name, "the file cannot be parsed", file.path)]
        if "Error: " in error:  # The import fails before it runs anything, and shows the line.
            return self._planner.named(file.container)
        return [Report(file.container, error=f"cannot read `{file.container}`: {error}")]

    def _is_in_a_target(self, entry: Entry) -> bool:
        """The settings may name a target in a file that a sweep of its directory passes over."""
        directories = (Path(os.path.abspath(each)) for each in self._targets if os.path.isdir(each))
        return entry.file is not None and any(map(entry.file.is_relative_to, directories))

    def _covers(self, entry: Entry, plan: Sequence[Planned]) -> bool:
        if not entry.name:
            try:
                files = files_of(self._planner.written(entry), self._filter)
            except TargetError:
                return False
            if files is not None:
                return self._files.issuperset(each.path for each in files)
        addresses = (each.address for each in plan if isinstance(each, Job))
        return any(each.name == entry.name and entry.is_in(each.container, each.file) for each in addresses)

    def _refuse_unused_flags(self, checked: Sequence[Checked]) -> None:
        """A target that failed may have had a use for any of them."""
        tried = [each for each in checked if not (each.obstacle and each.obstacle.kind == "no target")]
        if tried and all(each.report.error is None for each in tried):
            for name, flag in self._planner.flag_names.items():
                if not any(name in each.taken for each in tried):
                    raise UsageError(f"{flag} gives `{name}`, and no target has a parameter of that name")


def _is_helper(planned: Planned) -> bool:
    definition = planned.sweep.definition if isinstance(planned, Job) and planned.sweep else None
    return definition is not None and definition.is_helper


def _identity(job: Job) -> Hashable:
    file = job.sweep.file if job.sweep else job.address.file
    variant = job.label.rpartition(job.address.name)[2]
    return os.path.realpath(file) if file else job.address.container, job.address.name, variant
