"""Walking stacks and tracebacks, and telling whose code a frame runs. This does not import torch."""

from __future__ import annotations

import linecache
import os
import site
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType, TracebackType

from fxlint.finding import Location
from fxlint.source.positions import span_of
from fxlint.source.syntax import character_column

FXLINT = os.path.dirname(os.path.dirname(__file__)) + os.sep


def outwards(frame: FrameType | None, until: FrameType | None = None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first, stopping before `until`."""
    while frame is not None and frame is not until:
        yield frame
        frame = frame.f_back


def within_torch(frame: FrameType | None) -> Iterator[FrameType]:
    """The same, for as long as the code is torch's or fxlint's."""
    return takewhile(lambda each: module_of(each).startswith(("torch.", "fxlint.")), outwards(frame))


def entries_of(traceback: TracebackType | None) -> Iterator[TracebackType]:
    """The entries of a traceback, outermost first."""
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def file_of(frame: FrameType) -> str:
    return frame.f_code.co_filename


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def line_of(frame: FrameType) -> str:
    """The text of the line that a frame is running."""
    return linecache.getline(file_of(frame), frame.f_lineno)


def user_location(error: BaseException) -> Location | None:
    """The innermost line of the traceback that belongs to neither fxlint nor an installed library."""
    for entry in reversed(list(entries_of(error.__traceback__))):
        if entry.tb_lineno and is_users_file(file_of(entry.tb_frame)):
            code = entry.tb_frame.f_code
            return replace(locate(code, entry.tb_lasti), function=code.co_name)
    return None


def is_users_file(file: str) -> bool:
    return os.path.isfile(file) and not (is_installed(file) or file.startswith(FXLINT))


def is_installed(path: str | Path) -> bool:
    """Whether a path is in the standard library or among the installed packages."""
    resolved = Path(path).resolve()
    return any(resolved.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)


def _library_directories() -> set[Path]:
    paths = sysconfig.get_paths()
    directories = [paths[key] for key in ("stdlib", "purelib", "platlib")]
    return {
        Path(path).resolve() for path in (*directories, *site.getsitepackages(), site.getusersitepackages())
    }


_LIBRARY_DIRECTORIES = _library_directories()  # Now, since it imports, and a sweep's import hook asks for it.


def location_of(frame: FrameType) -> Location:
    return locate(frame.f_code, frame.f_lasti)


def locate(code: CodeType, instruction: int) -> Location:
    file, name = code.co_filename, getattr(code, "co_qualname", code.co_name)
    line, end_line, column, end_column = span_of(code, instruction)
    if line and end_line and column is not None and end_column is not None:
        start, end = character_column(file, line, column), character_column(file, end_line, end_column)
        return Location(file, line, start, end_line, end, name)
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end and line)
    return Location(file, next(lines, code.co_firstlineno), function=name)
