"""From flags and settings to the jobs of a run."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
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
from fxlint.settings.project import DEFAULT_TIMEOUT, TIMEOUT_IF_FOUND, merged_inputs, with_used_dims
from fxlint.settings.reading import place_of_text
from fxlint.settings.tables import seconds
from fxlint.targets.address import Address, locate
from fxlint.targets.recipes import from_toml, parse_argument
from fxlint.targets.request import Dialect, InitRequest, InputRequest, make_request
from fxlint.targets.specs import assignments, parse_specs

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
        self._shared_init = self._checked_init(None)

    @property
    def flag_names(self) -> dict[str, str]:
        """The flag that gives each input and constructor argument."""
        inputs = parse_specs(self._inputs, self.options.dims)
        return {spec.name: "--input" for spec in inputs} | dict.fromkeys(self._init, "--init")

    def named(self, target: str) -> list[Planned]:
        """A target of the command line, once for each of its entries in the settings."""
        try:
            address = locate(target)
        except TargetError as error:
            return [Report(target, error=str(error))]
        entries = self._entries_in(address, [address.name]) or self._entries_in(address, [""])
        return [self.planned(target, entry) for entry in entries] or [self.planned(target, None)]

    def found(self, container: str, file: Path, name: str) -> list[Planned]:
        """A class or function that a sweep found, once for each entry that stands for its file."""
        whole = locate(container)
        holders = [each for each in self._project.entries if each.holds(file)]
        innermost = max(holders, key=lambda each: len(each.file.parts if each.file else ()), default=None)
        entries = self._entries_in(whole, [""])
        entries = entries or [each for each in holders if innermost and each.container == innermost.container]
        planned = partial(self.planned, f"{container}:{name}", is_found=True)
        return [planned(each) for each in entries] or [planned(None)]

    def _entries_in(self, address: Address, names: Sequence[str]) -> list[Entry]:
        entries = self._project.entries
        return [
            each for each in entries if each.name in names and each.is_in(address.container, address.file)
        ]

    def written(self, entry: Entry) -> str:
        """An entry's target as one would type it in the working directory."""
        container = os.path.relpath(entry.file) if entry.file else entry.container
        return f"{container}:{entry.name}" if entry.name else container

    def planned(self, target: str, entry: Entry | None, *, is_found: bool = False) -> Planned:
        """For a target that `is_found`, no input or constructor argument was meant for it alone."""
        variant = f" ({entry.variant})" if entry and entry.variant else ""
        try:
            address = locate(target)
        except TargetError as error:
            place = self._place_of(entry.container) if entry else None
            return Report(target + variant, error=str(error), error_location=place)
        project = self._project
        own = _over(self._checked_init(entry) if entry else {}, self._init)
        options, request = self._request(entry, is_found)
        values = _over(self._shared_init, own)
        init = InitRequest(values, frozenset(values if is_found else values.keys() - own.keys()))
        timeout = entry.timeout if entry else project.timeout
        if is_found and timeout == DEFAULT_TIMEOUT:
            timeout = TIMEOUT_IF_FOUND
        return Job(
            label=target + variant,
            key=key_of(address, self._project.root) + variant,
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

    def _request(self, entry: Entry | None, is_found: bool) -> tuple[Options, InputRequest]:
        project = self._project
        own = merged_inputs(entry.inputs if entry else (), self._inputs)
        specs = merged_inputs(project.inputs, own)
        options = self._over(entry.options) if entry else self.options
        # A --dim that is meant for another of the project's targets is no mistake.
        meant = with_used_dims(options, (spec for each in project.entries for spec in each.inputs)).dims
        options = with_used_dims(options, specs, keep=self._dims.keys() - meant.keys())
        shared = specs if is_found else [spec for spec in specs if spec not in own]
        return options, make_request(specs, options, Dialect.COMMAND_LINE, shared)

    def _checked_init(self, entry: Entry | None) -> dict[str, Any]:
        """The constructor arguments of an entry, or else the project's. A mistake names its file."""
        table = entry or self._project
        inputs = merged_inputs(self._project.inputs, table.inputs)
        try:
            options = entry.options if entry else with_used_dims(table.options, inputs)
            make_request(inputs, options, Dialect.COMMAND_LINE)
            return {name: from_toml(value) for name, value in table.init.items()}
        except UsageError as error:
            problem = str(error).partition("\nhelp: ")[0]
            quoted = re.search(r"`([^`]+)`", problem)
            place = self._place_of(quoted[1]) if quoted and quoted[1] in table.inputs else None
            file = display_path(str(self._project.file))
            where = f"for the target {self.written(entry)}" if entry else "in [tool.fxlint]"
            raise UsageError(f"{file}: {where}: {problem}", place) from None

    def _place_of(self, text: str) -> Location | None:
        return place_of_text(self._project.file, text) if self._project.file else None


def key_of(address: Address, root: Path) -> str:
    container = address.container
    if address.file is not None:
        container = project_path(str(address.file), root) or address.file.name
    return f"{container}:{address.name}" if address.name else container


def _over(base: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A whole `config` replaces the fields that `base` sets."""
    kept = (name for name in base if not any(f"{name}.".startswith(f"{other}.") for other in values))
    return {**{name: base[name] for name in kept}, **values}


def _init_values(texts: Iterable[str]) -> dict[str, Any]:
    values = {}
    for name, text in assignments(texts, "constructor argument", "width=64", dotted=True).items():
        try:
            values[name] = parse_argument(text)
        except UsageError as error:
            is_call = re.match(r"[\w.]+\(", text)
            advice = f"\nhelp: set a config's fields one by one, as in --init {name}.FIELD=VALUE"
            raise UsageError(f"in --init {name}: {error}{advice if is_call else ''}") from None
    return values
