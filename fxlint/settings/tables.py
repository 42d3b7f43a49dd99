"""Validates the tables of `[tool.fxlint]`."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fxlint.config import OPTION_NAMES, Options, make_options, rule_names
from fxlint.errors import UsageError
from fxlint.limits import check_name, check_value, limited
from fxlint.settings.project import DEFAULT_TIMEOUT, Entry, Project, with_used_dims
from fxlint.spelling import described, excerpt, suggest

_OPTION_KEYS = tuple(name.replace("_", "-") for name in OPTION_NAMES)
_PROJECT_KEYS = (
    *_OPTION_KEYS,
    "targets",
    "per-file-ignores",
    "baseline",
    "timeout",
    "jobs",
    "exclude",
    "inputs",
    "init",
)
_ENTRY_KEYS = (*_OPTION_KEYS, "target", "inputs", "init", "timeout")


class Mistake(Exception):
    """A mistake at a key, as the user wrote it. `entry` counts the targets from 1."""

    def __init__(self, message: str, key: str = "", entry: int | None = None) -> None:
        super().__init__(message)
        self.key, self.entry = key, entry


def seconds(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise UsageError(f"the timeout is a number of seconds, or 0 for no limit, not {described(value)}")
    return float(value)


def file_pattern(written: str) -> str:
    if written.startswith("!"):
        raise UsageError(f"a pattern cannot be negated, as `{excerpt(written)}` is; list the files to skip")
    return written.strip().replace("\\", "/").rstrip("/")


def job_count(value: Any) -> int:
    check_value(value, "the number of jobs")
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UsageError(f"the number of jobs is a whole number from 1 up, not {described(value)}")
    return value


class _Table:
    """A table whose keys may be in any letter case, and have `_` for `-`."""

    def __init__(self, table: Mapping[str, Any], known: Sequence[str], entry: int | None = None) -> None:
        self._entry = entry
        self._written: dict[str, str] = {}
        self._table = table
        for written in table:
            key = written.strip().lower().replace("_", "-")
            if key in self._written:
                raise self._mistake(f"`{key}` is given twice", written)
            if key not in known:
                raise self._mistake(_unknown(excerpt(written), key, known), written)
            self._written[key] = written

    def __contains__(self, key: str) -> bool:
        return key in self._written

    @contextmanager
    def at(self, key: str, default: Any = None) -> Iterator[Any]:
        """The value of a key. What the block raises is laid at that key's door."""
        try:
            value = self._table[self._written[key]] if key in self else default
            check_value(value, f"`{key}`")
            yield value
        except UsageError as error:
            raise self._mistake(str(error), self._written.get(key, "")) from None

    def options(self, base: Options, rules: Collection[str]) -> Options:
        # One at a time, to know which is at fault. `select` comes before `ignore`, which it resets.
        for key, name in zip(_OPTION_KEYS, OPTION_NAMES, strict=True):
            with self.at(key) as value:
                base = make_options({name: value}, rules, base)
        return base

    def inputs(self) -> tuple[str, ...]:
        with self.at("inputs", []) as value:
            if isinstance(value, Mapping):
                value = [f"{key}={spec}" for key, spec in _flattened(value)]
            return tuple(_text(spec, 'an input is such as "x=float32[B,8]"') for spec in _listed(value))

    def init(self) -> dict[str, Any]:
        with self.at("init", {}) as value:
            if not isinstance(value, Mapping):
                raise UsageError(f"`init` is a table such as {{ width = 64 }}, not {excerpt(repr(value))}")
            init = dict(limited(_flattened(value), "constructor arguments"))
            for key in init:
                check_name(key)
            return init

    def _mistake(self, message: str, key: str) -> Mistake:
        where = "[tool.fxlint]" if self._entry is None else f"target {self._entry} of [tool.fxlint]"
        return Mistake(f"in {where}: {message}", key, self._entry)


def project_from(values: Any, file: Path, rules: Collection[str]) -> Project:
    if not isinstance(values, Mapping):
        raise Mistake("[tool.fxlint] must be one table, in single brackets", "fxlint")
    table, root = _Table(values, _PROJECT_KEYS), file.parent
    options = table.options(Options(root=root), rules)
    with table.at("per-file-ignores", {}) as value:
        options = replace(options, per_file_ignores=_per_file_ignores(value, rules))
    with table.at("baseline") as value:
        if value is not None:
            options = replace(options, baseline=_path(_text(value, "`baseline` is a file's name"), root))
    with table.at("timeout", DEFAULT_TIMEOUT) as value:
        project = Project(root, options, file, timeout=seconds(value))
    with table.at("jobs") as value:
        project = replace(project, jobs=None if value is None else job_count(value))
    with table.at("exclude", []) as value:
        patterns = (_text(each, '`exclude` lists patterns such as "legacy/*"') for each in _listed(value))
        project = replace(project, exclude=tuple(map(file_pattern, limited(patterns, "patterns"))))
    project = replace(project, inputs=table.inputs(), init=table.init())
    with table.at("targets", []) as value:
        targets = limited(_listed(value), "targets")
        entries = [_entry(each, number, project, rules) for number, each in enumerate(targets, 1)]
    return replace(project, entries=tuple(_told_apart(entries)))


def _unknown(written: str, key: str, known: Sequence[str]) -> str:
    if key in _PROJECT_KEYS:
        return (
            f"`{written}` is a setting of the whole project\n"
            "help: move it up, above the first [[tool.fxlint.targets]]"
        )
    return f"unknown key `{written}`{suggest(key, known) or '; there are ' + ', '.join(sorted(known))}"


def _per_file_ignores(value: Any, rules: Collection[str]) -> dict[str, frozenset[str]]:
    if not isinstance(value, Mapping):
        raise UsageError('`per-file-ignores` maps patterns to rules, as in { "legacy/*.py" = ["domain"] }')
    ignores: dict[str, frozenset[str]] = {}
    for pattern, names in value.items():
        if isinstance(names, Mapping):  # TOML reads `model.py = [...]` as a table within a table.
            whole = f"{pattern}.{next(iter(names), 'py')}"
            raise UsageError(f'put a file pattern in quotes, as in "{excerpt(whole)}"')
        key = file_pattern(pattern)
        ignores[key] = ignores.get(key, frozenset()) | rule_names(pattern, names, rules)
    return ignores


def _entry(values: Any, number: int, project: Project, rules: Collection[str]) -> Entry:
    table = _Table(values if isinstance(values, Mapping) else {"target": values}, _ENTRY_KEYS, number)
    with table.at("target") as value:
        if value is None:
            raise UsageError('it names no target; add one, as in target = "model.py:Model"')
        container, name, file = _address(_text(value, '`target` is such as "model.py:Model"'), project.root)
    inputs, init = table.inputs(), table.init()
    options = table.options(project.options, rules)
    with table.at("dims", {}) as own:
        options = with_used_dims(options, (*project.inputs, *inputs), keep=own)
    with table.at("timeout", project.timeout) as value:
        return Entry(container, name, file, options, inputs, init, seconds(value))


def _address(target: str, root: Path) -> tuple[str, str, Path | None]:
    container, colon, name = (part.strip() for part in target.replace("\\", "/").rpartition(":"))
    if not colon or "/" in name or name.endswith((".py", ".pt2")):
        container, name = target.replace("\\", "/"), ""
    container = container.removesuffix(":")
    is_module = all(map(str.isidentifier, container.split("."))) and not container.endswith((".py", ".pt2"))
    if is_module and not name and os.path.isdir(root / container):
        is_module = False
    return container, name, None if is_module else _path(container, root)


def _told_apart(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Label the entries that check one target in several ways."""
    for entry in entries:
        alike = [
            each for each in entries if each.name == entry.name and each.is_in(entry.container, entry.file)
        ]
        labels = [_precision_and_mode(each.options) for each in alike]
        position = next(index for index, each in enumerate(alike) if each is entry)
        label = labels[position] if len(set(labels)) == len(labels) else f"#{position + 1}"
        yield replace(entry, variant=label) if len(alike) > 1 else entry


def _precision_and_mode(options: Options) -> str:
    parts = [f"{name}={dtype}" for name in ("dtype", "autocast") if (dtype := getattr(options, name))]
    return ", ".join([*parts, "eval"] if options.eval else parts)


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `config.width = 8` as a table within a table."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value and all(map(str.isidentifier, value)):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any, expected: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{expected}, not {excerpt(repr(value))}")
    return value.strip()


def _path(written: str, root: Path) -> Path:
    return Path(os.path.abspath(root / os.path.expanduser(written.replace("\\", "/"))))
