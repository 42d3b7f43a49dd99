"""Turns what the user's code raises into a message that points at the user's line."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fxlint.errors import TargetError
from fxlint.finding import Location
from fxlint.source.frames import entries_of, module_of, user_location


class NeedsArguments(TargetError):
    """The target is sound, but only the user can say how to construct it or what to give it."""


class NeedsInputs(NeedsArguments):
    """It was built, and accepts no guess at its inputs. The cause is what it raised on the closest."""


class HasEffects(TargetError):
    """It changes something outside the process, and so is not tried with invented arguments."""


class CannotImport(TargetError):
    """The target's file fails as it is imported."""


class NothingToCheck(TargetError):
    """A name that was found in the source turns out to be no module that can be called."""


@contextmanager
def running_user_code(doing: str) -> Iterator[None]:
    """Raise a `TargetError` for any failure in the block. `doing` is such as "importing model.py"."""
    try:
        yield
    except SystemExit as error:
        if any(module_of(each.tb_frame) == "argparse" for each in entries_of(error.__traceback__)):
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
