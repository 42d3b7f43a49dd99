"""Turns what the user's code raises into a message that points at the user's line."""

from __future__ import annotations

import ast
import linecache
import os
import re
import site
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from fxlint.errors import TargetError
from fxlint.finding import Location

_FXLINT = Path(__file__).parent.parent


class NeedsArguments(TargetError):
    """The target is sound, but only the user can say how to construct it or what to give it."""


@contextmanager
def running_user_code(doing: str) -> Iterator[None]:
    """Raise a `TargetError` for any failure in the block. `doing` is such as "importing model.py"."""
    try:
        yield
    except SystemExit as error:
        if any(
            frame.f_globals.get("__name__") == "argparse"
            for frame, _ in traceback.walk_tb(error.__traceback__)
        ):
            raise TargetError(
                f"{doing} parses the command line, and fxlint gives it no arguments\n"
                'help: move `parse_args()` under `if __name__ == "__main__":`, '
                "or give each argument a default\n"
                "help: to check a script as it trains, use `fxlint run SCRIPT ARGS`",
                user_location(error),
            ) from error
        raise TargetError(
            f"{doing} called sys.exit({error.code!r})\n"
            'help: keep script code, such as argument parsing, under `if __name__ == "__main__":`',
            user_location(error),
        ) from error
    except SyntaxError as error:
        message = f"{doing} raised {type(error).__name__}: {error.msg}"
        if re.search("codec can't decode|null bytes|Non-UTF-8", str(error.msg)):
            message += "\nhelp: save the file as UTF-8"
        raise TargetError(message, _syntax_location(error) or user_location(error)) from error
    except Exception as error:
        message = f"{doing} raised {describe(error)}"
        if isinstance(error, ModuleNotFoundError):
            message += "\nhelp: fxlint must be installed in the same environment as the model's dependencies"
        raise TargetError(message, user_location(error)) from error


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")


def user_location(error: BaseException) -> Location | None:
    """The innermost line of the traceback that belongs to neither fxlint nor an installed library."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file, line = frame.filename, frame.lineno
        if (
            line
            and os.path.isfile(file)
            and not is_installed(file)
            and not Path(file).is_relative_to(_FXLINT)
        ):
            # Python 3.10 has no columns.
            end_line = getattr(frame, "end_lineno", None) or line
            column = _column(file, line, getattr(frame, "colno", None))
            end_column = _column(file, end_line, getattr(frame, "end_colno", None))
            return Location(file, line, column, end_line, end_column, frame.name)
    return None


def is_installed(path: str | Path) -> bool:
    """Whether a path is in the standard library or among the installed packages."""
    resolved = Path(path).resolve()
    return any(resolved.is_relative_to(directory) for directory in _library_directories())


@cache
def _library_directories() -> set[Path]:
    paths = sysconfig.get_paths()
    directories = [paths[key] for key in ("stdlib", "purelib", "platlib")]
    return {
        Path(path).resolve() for path in (*directories, *site.getsitepackages(), site.getusersitepackages())
    }


def _column(file: str, line: int, byte_offset: int | None) -> int | None:
    if byte_offset is None:
        return None
    return len(linecache.getline(file, line).encode()[:byte_offset].decode(errors="replace")) + 1


def _syntax_location(error: SyntaxError) -> Location | None:
    if not error.filename or not error.lineno:
        return None
    file, line = error.filename, error.lineno
    # Python can count a file's columns in bytes, but it counts those of decoded text in characters.
    linecache.checkcache(file)
    if not linecache.getline(file, line).isascii():
        try:
            ast.parse("".join(linecache.getlines(file)))
        except SyntaxError as again:
            error = again if again.lineno == line else error
    end_column = error.end_offset if error.end_offset and error.end_offset > 0 else None
    return Location(file, line, error.offset or None, error.end_lineno, end_column)
