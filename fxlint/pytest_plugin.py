"""`pytest --fxlint`. Pytest loads this in every run, so it imports nothing until the flag is given."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("fxlint", "numerical-safety linting").addoption
    add(
        "--fxlint",
        action="store_true",
        help="lint the modules and functions that the tests call with tensors",
    )
    add("--fxlint-strict", action="store_true", default=None, help="fail on notes and on unchecked parts too")
    add(
        "--fxlint-output",
        action="append",
        metavar="[FORMAT=]FILE",
        help="also write the report to a file, such as out.sarif; may be repeated",
    )
    add("--fxlint-baseline", metavar="FILE", help="report only the findings that this file lacks")
    add("--fxlint-write-baseline", metavar="FILE", help="accept the present findings, in this file")


def pytest_configure(config: pytest.Config) -> None:
    names = ("fxlint", "fxlint_strict", "fxlint_output", "fxlint_baseline", "fxlint_write_baseline")
    if any(map(config.getoption, names)):
        from fxlint.testing.session import Linting

        config.pluginmanager.register(Linting(config), "fxlint-linting")
