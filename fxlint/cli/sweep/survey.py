"""Imports a group's files once, so that its targets start with the libraries and the package loaded."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from fxlint.cli.job import Job, Outcome, failed_report
from fxlint.cli.sweep.footprint import files_behind, watched
from fxlint.cli.sweep.groups import Group
from fxlint.cli.sweep.obstacles import Obstacle
from fxlint.settings.project import DEFAULT_TIMEOUT
from fxlint.targets.address import Address


@dataclass(frozen=True)
class Survey:
    """A scout's task. Its outcome has an obstacle if the package itself cannot be imported."""

    group: Group
    jobs: tuple[Job, ...]

    @property
    def label(self) -> str:
        return f"importing {self.group.directory.name}"

    @property
    def timeout(self) -> float:
        return self.jobs[0].timeout and max(self.jobs[0].timeout, DEFAULT_TIMEOUT / 2)

    @property
    def source(self) -> Hashable:
        return self.group

    def run(self, on_loaded: Callable[[], None]) -> Outcome:
        from fxlint.report.result import Report
        from fxlint.targets.importing import search_path

        outcome = Outcome(Report())
        with watched(self.group.scratch, refuses=True) as footprint:
            try:
                self._import_package()
            except BaseException as error:
                outcome = Outcome(failed_report(error), Obstacle.of(error), files=files_behind(error))
        with watched(self.group.scratch, refuses=True):
            for address in () if outcome.obstacle else self._addresses():
                # The target's own job says what is wrong with its file.
                with (
                    suppress(BaseException),
                    nullcontext() if self.group.is_package else search_path(address),
                ):
                    _import(address)
        on_loaded()
        return replace(outcome, files=outcome.files | footprint.files).unless_refused(footprint)

    def prepare(self) -> None:
        """Runs in the process that then forks for each of the group's targets."""
        with watched(self.group.scratch, refuses=True):
            self._import_package()
            _warm_up()

    def _addresses(self) -> list[Address]:
        return list(dict.fromkeys(replace(job.address, name="") for job in self.jobs))

    def _import_package(self) -> None:
        """It stays in `sys.modules`, since every file in it would import it first."""
        from fxlint.targets.importing import search_directories

        if not self.group.is_package:
            return
        directory, job = self.group.directory, self.jobs[0]
        os.chdir(job.directory or os.curdir)
        address = Address(directory.name, "", job.address.file and directory / "__init__.py")
        first, *others = map(str, search_directories(address))
        sys.path[:], sys.dont_write_bytecode = [first, *sys.path, *others], True
        _import(address)


def _import(address: Address) -> None:
    from fxlint.sandbox.environment import environment
    from fxlint.targets.importing import import_target
    from fxlint.targets.isolation import preserved_settings
    from fxlint.targets.safe_import import refusing_to_train

    with environment(weightless=False), preserved_settings(address.container), refusing_to_train():
        import_target(address)


def _warm_up() -> None:
    """A process's first check loads much that torch and sympy leave until it is needed."""
    import torch

    from fxlint.config import Options
    from fxlint.linter import lint
    from fxlint.sandbox.environment import environment
    from fxlint.targets.inputs import make_program
    from fxlint.targets.request import InputRequest
    from fxlint.targets.signatures import Call

    with environment():
        model = torch.nn.Sequential(
            torch.nn.Conv2d(3, 256, 3), torch.nn.BatchNorm2d(256), torch.nn.Softmax(1)
        )
        lint(make_program(model, Call(), InputRequest(), source=""), Options())
