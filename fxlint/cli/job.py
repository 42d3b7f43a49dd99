"""Runs the linter on one target, and turns any failure into a failed report."""

from __future__ import annotations

import argparse
import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from fxlint.cli.crash import internal_error, print_traceback_if_debugging
from fxlint.cli.streams import silenced
from fxlint.config import Options, make_options
from fxlint.errors import FxlintError, UsageError
from fxlint.report.result import Report
from fxlint.rules import all_rules
from fxlint.targets.address import Address, locate
from fxlint.targets.failure import user_location
from fxlint.targets.request import Dialect, InputRequest, make_request
from fxlint.targets.specs import assignments, parse_value


@dataclass(frozen=True)
class Job:
    """The validated flags of one call, which apply to each of its targets."""

    options: Options
    request: InputRequest
    init: Mapping[str, Any]
    ranges: bool = False

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Job:
        settings = {option.name: getattr(arguments, option.name, None) for option in fields(Options)}
        del settings["dim_examples"]
        settings["dims"] = assignments(arguments.dims or (), "size", "N=1..4096")
        options = make_options(settings, all_rules())
        request = make_request(arguments.inputs or (), options, Dialect.COMMAND_LINE)
        init = _init_values(arguments.init or ())
        return cls(options, request, init, ranges=arguments.command == "ranges")

    def run(self, target: str) -> Report:
        try:
            address = locate(target)
            with silenced():
                report = self._lint(address)
        except (Exception, SystemExit) as error:
            print_traceback_if_debugging(error)
            report = _failed(error)
        return replace(report, target=target, strict=self.options.strict)

    def _lint(self, address: Address) -> Report:
        # These import torch, which a mistyped flag or path should not have to wait for.
        from fxlint.linter import lint
        from fxlint.targets.loader import open_target
        from fxlint.targets.rejections import explaining_rejection

        # A constructor may change a list that it is given, and the next target must not see that.
        init = copy.deepcopy(self.init)
        with open_target(address, self.request, init) as program, explaining_rejection(program, self.request):
            return lint(program, self.options, ranges=self.ranges)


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


def _failed(error: BaseException) -> Report:
    if isinstance(error, FxlintError):
        return Report(error=str(error), error_location=error.location)
    if isinstance(error, SystemExit):
        return Report(error=f"the model called sys.exit({error.code!r})", error_location=user_location(error))
    return Report(error=internal_error(error))
