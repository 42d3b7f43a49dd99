"""The project's settings: `[tool.fxlint]` in the nearest `pyproject.toml`. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from fxlint.config import Options, make_options
from fxlint.settings.project import Entry, Project
from fxlint.settings.reading import find_project, read_project

__all__ = ["Entry", "Project", "configured_entry", "find_project", "live_options", "read_project"]


def configured_entry(model: object, rules: Collection[str]) -> Entry | None:
    """The first of the project's targets that names this module or function."""
    return find_project(rules).entry_of(model)


def live_options(keywords: Mapping[str, Any], rules: Collection[str], model: object = None) -> Options:
    """Keyword options over the project's settings, for code that is checked as it runs.

    The settings that say how to run a target do not apply to such code.
    """
    project = find_project(rules)
    entry = None if model is None else project.entry_of(model)
    base = entry.options if entry else project.options
    as_run = replace(base, dims={}, dim_examples={}, dtype=None, autocast=None, eval=False, capture="record")
    return make_options(keywords, rules, as_run)
