"""From flags and settings to the jobs of a run."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fxlint.cli.flags import option_flags
from fxlint.cli.job import Job
from fxlint.config import Options, make_options, writable_directory
from fxlint.errors import TargetError, UsageError
from fxlint.finding import Location
from fxlint.report.result import Report
from fxlint.report.source import display_path, project_path
from fxlint.rules import all_rules
from fxlint.settings import Entry, Project
from fxlint.settings.project import merged_inputs, with_used_dims
from fxlint.settings.reading import place_of_text
from fxlint.settings.tables import seconds
from fxlint.targets.address import Address, locate
from fxlint.targets.request import Dialect, InputRequest, make_request
from fxlint.targets.specs import assignments, parse_specs, parse_value

Planned = Job | Report
"""A report stands for a target that has failed already."""


class Planner:
    """Checks the flags at once. Each overrides a target's own settings, as those override the project's."""

    def __init__(self, arguments: argparse.Namespace, project: Project) -> None:
        self._project = project
        self._dims = assignments(arguments.dims or (), "size", "N=1..4096")
        self._flags = option_flags(arguments) | {"dims": self._dims}
        self._inputs: list[str] = arguments.inputs or []
        self._init = _init_values(arguments.init or ())
        self._timeout = None if arguments.timeout is None else seconds(arguments.timeout)
        self._tests = None
        if (tests := getattr(arguments, "write_tests", None)) is not None:
            if self._flags["confirm"] is False:
                raise UsageError("--write-tests needs the failing inputs that --confirm finds")
            self._tests, self._flags["confirm"] = writable_directory(tests, "write tests"), True
        self.options = self._over(project.options)
        """The options of a target that has no settings of its own."""
        parse_specs(self._inputs, self.options.dims)

    @property
    def describes_inputs(self) -> bool:
        return bool(self._inputs or self._init)

    def configured(self) -> list[Planned]:
        """The project's targets."""
        if not self._project.entries:
            raise UsageError(
                "name a target, as in `fxlint check model.py`\n"
                "help: or list the project's targets in pyproject.toml:\n"
                '      [[tool.fxlint.targets]]\n      target = "model.py:Model"'
            )
        return [self._planned(self._written(entry), entry) for entry in self._project.entries]

    def named(self, target: str) -> list[Planned]:
        """A target of the command line, once for each of its entries in the settings."""
        try:
            address = locate(target)
        except TargetError as error:
            return [Report(target, error=str(error))]
        entries = self._entries_in(address, [address.name]) or self._entries_in(address, [""])
        return [self._planned(target, entry) for entry in entries] or [self._planned(target, None)]

    def found_in(self, whole: Job, names: Sequence[str]) -> list[Planned]:
        """The jobs for the models of a file, and for whatever else the settings name in it."""
        address, entries = whole.address, self._project.entries
        listed = [each.name for each in entries if each.name and each.is_in(address.container, address.file)]
        jobs: list[Planned] = []
        for name in dict.fromkeys([*names, *listed]):
            target = f"{address.container}:{name}"
            if name in listed:
                jobs += self.named(target)
            else:
                label, key = (_with_name(text, name) for text in (whole.label, whole.key))
                jobs.append(replace(whole, label=label, key=key, address=locate(target), is_discovered=True))
        return [replace(each, is_from_file=True) if isinstance(each, Job) else each for each in jobs]

    def covers_project(self, jobs: Iterable[Job]) -> bool:
        """Whether these jobs, before any file's models are listed, include each of the project's targets."""
        addresses = [job.address for job in jobs]
        return all(
            any(
                entry.is_in(each.container, each.file) and each.name in ("", entry.name) for each in addresses
            )
            for entry in self._project.entries
        )

    def _entries_in(self, address: Address, names: Sequence[str]) -> list[Entry]:
        entries = self._project.entries
        return [
            each for each in entries if each.name in names and each.is_in(address.container, address.file)
        ]

    def _written(self, entry: Entry) -> str:
        """An entry's target as one would type it in the working directory."""
        container = os.path.relpath(entry.file) if entry.file else entry.container
        return f"{container}:{entry.name}" if entry.name else container

    def _planned(self, target: str, entry: Entry | None) -> Planned:
        variant = f" ({entry.variant})" if entry and entry.variant else ""
        try:
            address = locate(target)
        except TargetError as error:
            place = self._place_of(entry.container) if entry else None
            return Report(target + variant, error=str(error), error_location=place)
        if entry is None:
            options, request = self._request(self.options, ())
            init, timeout = self._init, self._project.timeout
        else:
            init, timeout = self._checked_init(entry), entry.timeout
            options, request = self._request(self._over(entry.options), entry.inputs)
        return Job(
            label=target + variant,
            key=_key(address, self._project.root) + variant,
            address=address,
            options=replace(options, baseline=None),  # The run subtracts it, once it has every finding.
            request=request,
            init=init,
            timeout=timeout if self._timeout is None else self._timeout,
            directory=self._project.root if entry else None,
            tests=self._tests,
        )

    def _over(self, base: Options) -> Options:
        return make_options(self._flags, all_rules(), base)

    def _request(self, options: Options, configured: Sequence[str]) -> tuple[Options, InputRequest]:
        specs = merged_inputs(configured, self._inputs)
        # A --dim that is meant for another of the project's targets is no mistake.
        meant = with_used_dims(options, (spec for each in self._project.entries for spec in each.inputs)).dims
        options = with_used_dims(options, specs, keep=self._dims.keys() - meant.keys())
        return options, make_request(specs, options, Dialect.COMMAND_LINE)

    def _checked_init(self, entry: Entry) -> dict[str, Any]:
        """The entry's constructor arguments under those of the flags. A mistake in it names its file."""
        try:
            make_request(entry.inputs, entry.options, Dialect.COMMAND_LINE)
            own = {name: _from_toml(value) for name, value in entry.init.items()}
        except UsageError as error:
            problem = str(error).partition("\nhelp: ")[0]
            quoted = re.search(r"`([^`]+)`", problem)
            place = self._place_of(quoted[1]) if quoted and quoted[1] in entry.inputs else None
            file = display_path(str(self._project.file))
            raise UsageError(f"{file}: for the target {self._written(entry)}: {problem}", place) from None
        kept = {name: value for name, value in own.items() if not _is_within(name, self._init)}
        return kept | self._init

    def _place_of(self, text: str) -> Location | None:
        return place_of_text(self._project.file, text) if self._project.file else None


def _key(address: Address, root: Path) -> str:
    container = address.container
    if address.file is not None:
        container = project_path(str(address.file), root) or address.file.name
    return f"{container}:{address.name}" if address.name else container


def _with_name(text: str, name: str) -> str:
    """Put a name after a file or module, and before any variant."""
    target, variant = re.fullmatch(r"(.*?):?( \([^()]*\))?", text, re.S).groups("")  # type: ignore[union-attr]
    return f"{target}:{name}{variant}"


def _is_within(name: str, others: Mapping[str, Any]) -> bool:
    return any(f"{name}.".startswith(f"{other}.") for other in others)


def _from_toml(value: Any) -> Any:
    """TOML has no None, tuple or dtype, so these are written as strings."""
    if isinstance(value, list):
        return [_from_toml(item) for item in value]
    is_python = isinstance(value, str) and re.fullmatch(r"None|torch\.[a-z]+\d*|\(.*\)|\{.*\}", value)
    return parse_value(value) if is_python else value


def _init_values(texts: Iterable[str]) -> dict[str, Any]:
    values = {}
    for name, text in assignments(texts, "constructor argument", "width=64", dotted=True).items():
        try:
            values[name] = parse_value(text)
        except UsageError as error:
            is_call = re.match(r"[\w.]+\(", text)
            advice = f"\nhelp: set a config's fields one by one, as in --init {name}.FIELD=VALUE"
            raise UsageError(f"in --init {name}: {error}{advice if is_call else ''}") from None
    return values
