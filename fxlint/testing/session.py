"""The hooks of `pytest --fxlint`. Under xdist each worker lints its own calls, and the controller reports."""

from __future__ import annotations

import argparse
import os
import pickle
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from fxlint.cli.baselines import BaselineUse
from fxlint.cli.delivery import Delivery
from fxlint.cli.execution import Checked
from fxlint.errors import FxlintError
from fxlint.report.result import Report
from fxlint.report.text import render_reports
from fxlint.rules import all_rules
from fxlint.settings import find_project
from fxlint.source.frames import is_users_file
from fxlint.targets.discovery.files import FileFilter
from fxlint.testing.calls import CallWatcher
from fxlint.testing.linting import lint_example

_NOTHING = "the tests called no module or function of the project with tensors, so nothing was checked"


class Linting:
    def __init__(self, config: pytest.Config) -> None:
        self._config, option = config, config.getoption
        flags = argparse.Namespace(
            targets=[],
            format=None,
            outputs=option("fxlint_output"),
            exit_zero=False,
            baseline=option("fxlint_baseline"),
            write_baseline=option("fxlint_write_baseline"),
            no_baseline=False,
        )
        try:
            project = find_project(all_rules())
            self._project = (
                project if project.file else replace(project, root=_outer(project.root, config.rootpath))
            )
            self._baseline = BaselineUse(flags, self._project)
            self._delivery = Delivery(flags, self._project.root, keep=[project.file, self._baseline.file])
        except FxlintError as error:
            raise pytest.UsageError(f"fxlint: {error}") from None
        self._filter = FileFilter([(pattern, project.root) for pattern in project.exclude])
        self._watcher = CallWatcher(self._is_project_file)
        self._test_files: set[Path] = set()
        self._checked: list[tuple[int, Checked]] = []
        """Each with the position of its test."""
        self._reports: list[Report] = []
        self._error: str | None = None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if not isinstance(item, pytest.DoctestItem):
            self._test_files.add(item.path)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        with self._watcher.watching(item.nodeid):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with self._watcher.watching(item.nodeid):
            return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if (packed := getattr(node, "workeroutput", {}).get("fxlint")) is None:
            self._error = "a worker died, and what its tests called was not checked"
        else:
            self._checked += pickle.loads(packed)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.INTERRUPTED and not session.shouldstop:
            self._error = "the run was interrupted, so nothing was checked"
            return
        self._checked += self._lint(session)
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output["fxlint"] = pickle.dumps(self._checked)
            return
        # Of the workers that met one module, the one with the earliest test counts, as without xdist.
        first: dict[str, Checked] = {}
        for _, each in sorted(self._checked, key=lambda pair: (bool(pair[1].report.skipped), pair[0])):
            first.setdefault(each.report.target, each)
        try:
            self._reports = self._baseline.apply(
                [first[name] for name in sorted(first)], judged_comments=False
            )
            self._delivery.write(self._reports)
        except FxlintError as error:
            self._error = str(error)
        has_failed = self._error or not all(report.passed for report in self._reports)
        if has_failed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        has_failed = bool(self._error) or not all(report.passed for report in self._reports)
        terminalreporter.section("fxlint", red=has_failed, bold=True)
        if self._reports or not self._error:
            terminalreporter.line(render_reports(self._reports).plain if self._reports else _NOTHING)
        for label, text in {"error": self._error, "baseline": self._baseline.remark}.items():
            if text:
                terminalreporter.line(f"{label}: {text}")

    def _lint(self, session: pytest.Session) -> Iterator[tuple[int, Checked]]:
        positions = {item.nodeid: position for position, item in enumerate(session.items)}
        examples = self._watcher.examples
        while examples:  # Each copy is let go once it has been linted.
            example = examples.pop(next(iter(examples)))
            checked = lint_example(example, self._project, strict=self._config.getoption("fxlint_strict"))
            reached = frozenset(each for each in checked.report.reached if self._is_project_file(each[0]))
            yield (
                positions.get(example.test, 0),
                replace(checked, report=replace(checked.report, reached=reached)),
            )

    def _is_project_file(self, file: str) -> bool:
        path = Path(os.path.abspath(file))
        return (
            is_users_file(file)
            and path not in self._test_files
            and self._filter.includes(path, self._project.root)
        )


def _outer(first: Path, second: Path) -> Path:
    return first if second.is_relative_to(first) else second
