"""Finds `[tool.fxlint]`, and turns it into a `Project` or into one message that names the mistake."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fxlint.config import Options
from fxlint.errors import UsageError
from fxlint.finding import Location
from fxlint.limits import MAX_DEPTH, check_file, too_deep, too_many_digits
from fxlint.settings.project import Project
from fxlint.settings.tables import Mistake, project_from
from fxlint.source.syntax import read_text
from fxlint.spelling import excerpt

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FILE = "pyproject.toml"
_HEADER = re.compile(r"^[ \t]*\[[^\]\n]*fx[-_]?lint|^[ \t]*(tool\.)?fxlint\s*[.=]", re.I | re.M)
_DOTTED = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*)+""")
_MAX_MEGABYTES = 1
_LONGEST_LINE_SHOWN = 300


def find_project(rules: Collection[str]) -> Project:
    """The settings nearest to the working directory, or the defaults."""
    start = Path.cwd()
    for directory in (start, *start.parents):
        if os.path.isfile(directory / _FILE) and (project := _read(directory / _FILE, rules)):
            return project
    return default_project()


def read_project(name: str, rules: Collection[str]) -> Project:
    """The settings in the file that the user named."""
    file = Path(os.path.abspath(os.path.expanduser(name)))
    file = file / _FILE if os.path.isdir(file) else file
    if project := _read(file, rules, is_named=True):
        return project
    raise UsageError(f"{shown(file)} has no [tool.fxlint] table")


def default_project() -> Project:
    start = Path.cwd()
    root = next((each for each in (start, *start.parents) if os.path.exists(each / ".git")), start)
    return Project(root, Options())


def shown(file: Path) -> str:
    """A path as the user would type it."""
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)


def place_of_text(file: Path, text: str) -> Location | None:
    """Where a value is written, if it is written only once."""
    with suppress(OSError, ValueError):
        lines = enumerate(read_text(file).split("\n"), 1)
        ((number, line),) = [(number, line) for number, line in lines if text in line]
        column = line.index(text) + 1
        return _if_short(line, Location(str(file), number, column, number, column + len(text)))
    return None


def _if_short(line: str, location: Location) -> Location | None:
    """An error prints the whole line of its location."""
    return location if len(line) <= _LONGEST_LINE_SHOWN else None


def _read(file: Path, rules: Collection[str], *, is_named: bool = False) -> Project | None:
    text = ""
    try:
        check_file(file, _MAX_MEGABYTES)
        text = read_text(file)
        table = _own_table(_parsed(text))
        return None if table is None else project_from(table, file, rules)
    except Mistake as mistake:
        raise UsageError(f"{shown(file)}: {mistake}", _place_of(mistake, file, text)) from None
    except OSError as error:
        raise UsageError(f"cannot read {excerpt(shown(file), 300)}: {error.strerror}") from None
    except ValueError as error:
        if not is_named and not _HEADER.search(text or file.read_text("latin-1")):
            return None  # Another project's broken file must not stop a training run.
        raise _unreadable(file, text, error) from None


def _parsed(text: str) -> dict[str, Any]:
    # The parser takes quadratic time and memory over a key such as `a.b.c`, and recurses into brackets.
    if any(key[0].count(".") > MAX_DEPTH for key in _DOTTED.finditer(text)):
        raise too_deep("a key")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep("a value") from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python's own limit on digits, with advice that is not for our users.
        raise too_many_digits("it") from None


def _unreadable(file: Path, text: str, error: ValueError) -> UsageError:
    if not isinstance(error, tomllib.TOMLDecodeError):
        return UsageError(f"cannot read {shown(file)}: {error}")
    message = f"{shown(file)} is not valid TOML: {excerpt(error, 200)}"
    at = re.search(r"at line (\d+), column (\d+)", str(error))
    line = text.split("\n")[int(at[1]) - 1] if at else ""
    if re.search("[“”‘’]", line):
        message += '\nhelp: use straight quotes, as in "this"'
    elif "\xa0" in line:
        message += "\nhelp: the line holds a no-break space; type a plain one"
    elif "\\" in line:
        message += "\nhelp: write paths with /"
    elif "[tool.fxlint.targets]" in line:
        message += "\nhelp: each target starts with [[tool.fxlint.targets]], in double brackets"
    elif re.search(r"=\s*(True|False)\b", line):
        message += "\nhelp: write `true` and `false` in lower case"
    return UsageError(message, _if_short(line, Location(str(file), int(at[1]), int(at[2]))) if at else None)


def _own_table(document: Mapping[str, Any]) -> Any:
    # A table that is nearly ours would otherwise be skipped without a word.
    for prefix, tables in [("", document), *((f"{key}.", value) for key, value in document.items())]:
        if prefix.lower() in ("", "tool.", "tools.") and isinstance(tables, Mapping):
            for key in tables:
                if re.fullmatch(r"fx[-_]?lint", key, re.I) and prefix + key != "tool.fxlint":
                    raise Mistake(f"the table is called [tool.fxlint], not [{prefix}{key}]", key)
    tools = document.get("tool")
    return tools.get("fxlint") if isinstance(tools, Mapping) else None


def _place_of(mistake: Mistake, file: Path, text: str) -> Location | None:
    """The line of the key at fault. The parser keeps no positions, so it is searched for."""
    is_ours, entry = False, 0
    for number, line in enumerate(text.split("\n"), 1):
        if re.match(r"\s*\[+[\w.\s-]+\]", line):
            is_ours = _HEADER.match(line) is not None
            entry += is_ours and line.lstrip().startswith("[[")
        is_there = is_ours and mistake.entry in (None, entry)
        pattern = rf"""^\s*(?:\[[\w.\[]*)?["']?(?<![\w-])({re.escape(mistake.key)})["']?\s*[=.\]]"""
        if is_there and mistake.key and (match := re.match(pattern, line)):
            return _if_short(line, Location(str(file), number, match.start(1) + 1, number, match.end(1) + 1))
    return None
