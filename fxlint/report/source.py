"""Paths and source lines, made fit to print."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fxlint.finding import Location

# Control characters could drive the terminal, and bidirectional overrides reorder what it shows.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line of text, with tabs expanded and nothing that a terminal would act on."""
    return _UNPRINTABLE.sub("\ufffd", text).replace("\t", "    ")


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
