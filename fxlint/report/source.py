"""Paths and source lines, made fit to print."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from fxlint.finding import Location
from fxlint.source.syntax import is_dependency

# Control characters could drive the terminal, and bidirectional overrides reorder what it shows.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# CI runners obey `::name` at the start of a line and `##[` anywhere, and may skip invisible characters.
_COMMAND = re.compile(r"^[^!-~]*:(?=[^ -~]*:[^ -~]*[A-Za-z])|#[^ -~]*#(?=[^ -~]*(?:vso)?\[)")


def printable(text: str) -> str:
    """One line of text, with tabs expanded and nothing that a terminal or a CI runner would act on."""
    return _COMMAND.sub(r"\g<0> ", _UNPRINTABLE.sub("\ufffd", text).replace("\t", "    "))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.splitlines()))


def json_text(document: object) -> str:
    """JSON that a CI runner finds no command in. The values are unchanged."""
    return re.sub(r"#(?=#(?:vso)?\[)", r"\\u0023", json.dumps(document, indent=2, allow_nan=False))


def display_path(file: str) -> str:
    """The path from the working directory, if the file is under it."""
    try:
        return Path(file).relative_to(os.getcwd()).as_posix()
    except (ValueError, OSError):
        return file


def position(location: Location) -> str:
    """Such as `model.py:25:16`, which editors and terminals can follow."""
    column = "" if location.column is None else f":{location.column}"
    return printable(f"{display_path(location.file)}:{location.line}{column}")


def place(location: Location) -> str:
    """Such as `model.py:25:16 in Model.forward`."""
    if location.function in (None, "<module>"):
        return position(location)
    return printable(f"{position(location)} in {location.function}")


def project_path(file: str, root: Path) -> str | None:
    """The path from `root` with forward slashes, or None for a file that is not the project's own."""
    if is_dependency(file) or is_generated(file):
        return None
    for resolve in (os.path.abspath, os.path.realpath):
        with suppress(ValueError):
            return Path(resolve(file)).relative_to(resolve(root)).as_posix()
    return None


def package_path(file: str) -> str:
    """Such as `kornia/color/lab.py`, for an installed file: the same in every environment."""
    parts = Path(file).parts
    return "/".join(parts[max((n + 1 for n, part in enumerate(parts) if is_dependency(part)), default=0) :])


def portable_path(file: str, root: Path) -> str:
    """The shortest path that still tells a reader on another machine which file is meant."""
    return package_path(file) if is_dependency(file) else project_path(file, root) or file


def is_generated(file: str) -> bool:
    """Whether this is a name such as `<string>`, which Python gives to code that has no file."""
    return file.startswith("<")


def portable_position(location: Location, root: Path) -> str:
    return printable(f"{portable_path(location.file, root)}:{location.line}")
