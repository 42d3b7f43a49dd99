"""Standard output and error: fxlint's messages and internal errors, and silencing a model."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text


def is_debugging() -> bool:
    return os.environ.get("FXLINT_DEBUG", "0") not in ("", "0")


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(text: Text | str, stream: TextIO) -> None:
    """Print without wrapping, so that carets stay under their code and messages can be searched for."""
    if isinstance(text, Text) and wants_colour(stream):
        console = Console(file=stream, force_terminal=True, soft_wrap=True)
        with console.capture() as captured:
            console.print(text, end="")
        text = captured.get()
    try:
        print(encodable(str(text), stream.encoding or "utf-8"), file=stream, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(_nowhere(), stream.fileno())


@contextmanager
def silenced() -> Iterator[None]:
    """Drop what the block prints, from C and child processes too, and give it no input to wait for.

    With FXLINT_DEBUG=1 it goes to standard error instead.
    """
    streams = sys.stdin, sys.stdout, sys.stderr
    _flush()
    saved = [os.dup(descriptor) for descriptor in (0, 1, 2)]
    sink = _standard_error() if is_debugging() else _nowhere()
    try:
        for descriptor, replacement in enumerate((_nowhere(), sink, sink)):
            os.dup2(replacement, descriptor)
        # These are never closed: a logging handler made in the block keeps its stream for good.
        sys.stdin = _stream(_nowhere(), "r")
        sys.stdout, sys.stderr = _stream(sink, "w"), _stream(sink, "w")
        yield
    finally:
        _flush()
        sys.stdin, sys.stdout, sys.stderr = streams
        for descriptor, original in enumerate(saved):
            os.dup2(original, descriptor)
            os.close(original)


def close_standard_output() -> None:
    """Keep a model's exit handlers, and what C's stdio still holds, from printing after the report."""
    _flush()
    os.dup2(2 if is_debugging() else _nowhere(), 1)


def encodable(text: str, encoding: str) -> str:
    """A character that the stream lacks becomes as many `?` as it is wide, which keeps carets in place."""
    lacking = set(text) - set(text.encode(encoding, "ignore").decode(encoding))
    return text.translate({ord(character): "?" * cell_len(character) for character in lacking})


@cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_RDWR)


@cache
def _standard_error() -> int:
    return os.dup(2)


def _stream(descriptor: int, mode: str) -> TextIO:
    return os.fdopen(descriptor, mode, buffering=1, encoding="utf-8", errors="replace", closefd=False)  # type: ignore[return-value]


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(OSError, ValueError, AttributeError):  # The model may have closed or replaced it.
            stream.flush()  # type: ignore[union-attr]


def internal_error(error: BaseException) -> str:
    summary = f"{type(error).__name__}: {error}".strip().removesuffix(":")
    message = f"internal error: {summary}\nThis is a bug in fxlint, not in your model."
    return message if is_debugging() else f"{message} Run again with FXLINT_DEBUG=1 to see the traceback."


def print_traceback_if_debugging(error: BaseException) -> None:
    if is_debugging():
        traceback.print_exception(error)
