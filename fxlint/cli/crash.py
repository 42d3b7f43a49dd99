"""What the user is told when fxlint itself goes wrong."""

from __future__ import annotations

import traceback

from fxlint.cli.streams import is_debugging


def internal_error(error: BaseException) -> str:
    summary = f"{type(error).__name__}: {error}".strip().removesuffix(":")
    message = f"internal error: {summary}\nThis is a bug in fxlint, not in your model."
    return message if is_debugging() else f"{message} Run again with FXLINT_DEBUG=1 to see the traceback."


def print_traceback_if_debugging(error: BaseException) -> None:
    if is_debugging():
        traceback.print_exception(error)
