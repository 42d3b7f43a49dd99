"""Where in the user's code an op was called."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType

import torch

from fxlint.errors import TargetError
from fxlint.finding import Location
from fxlint.source.syntax import character_column
from fxlint.torch_compat.dispatch import in_custom_forward, is_autograd_engine

_TORCH = os.path.dirname(torch.__file__) + os.sep
_FXLINT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INTERNAL_PREFIXES = (_TORCH, _FXLINT, contextlib.__file__, "<frozen ", "<eval_with_key>")
_PLUMBING = (_FXLINT, torch.__file__, _TORCH + "fx", _TORCH + "_", _TORCH + "overrides")
_RUN_THE_PROGRAM = {
    "__torch_function__",
    "_run",
    "_within",
    "_selected",
    "_stacked",
    "materialised",
    "assume",
    "import_",
}
"""The functions of ours that call the program's own, which raise there if they are built in."""
_MODULE_CALL = "_call_impl"


@dataclass(frozen=True)
class Site:
    """The frames outside torch and fxlint, innermost first. Looking up their lines waits until needed."""

    frames: tuple[tuple[CodeType, int] | Location, ...] = ()
    module: str | None = None
    in_custom_function: bool = False
    """Inside the forward of an `autograd.Function`, whose author answers for the gradient."""
    origin: Hashable = field(default=None, compare=False)
    """Identifies the node of dynamo's graph that ran, where the guard can put a check."""

    @cached_property
    def stack(self) -> tuple[Location, ...]:
        return tuple(frame if isinstance(frame, Location) else _locate(*frame) for frame in self.frames)

    @property
    def location(self) -> Location | None:
        return self.stack[0] if self.frames else None


class SiteFinder:
    """Finds the site of the running op, looking no further out than the frame that made the finder."""

    def __init__(self, module_paths: Mapping[int, str], outermost: FrameType | None) -> None:
        self._module_paths = module_paths
        self._outermost = outermost
        self.fixed: Site | None = None
        """Overrides the Python stack while a graph that has its own source lines is running."""

    def here(self) -> Site:
        if self.fixed is not None:
            return self.fixed
        frames = []
        module = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outermost:
            code = frame.f_code
            if not is_internal(code.co_filename):
                frames.append((code, frame.f_lasti))
            elif module is None and code.co_name == _MODULE_CALL:
                module = self._module_paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return Site(tuple(frames), module or None, in_custom_forward())

    @staticmethod
    def caller() -> Location | None:
        """The Python code that called into torch's kernels or symbols, even if it is torch's own."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(_PLUMBING):
            frame = frame.f_back
        return frame and _locate(frame.f_code, frame.f_lasti)


@cache
def is_internal(file: str) -> bool:
    return file.startswith(_INTERNAL_PREFIXES)


def innermost_user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_internal(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def is_called_back_by_autograd() -> bool:
    """In a backward pass, whether the program's own code is running, as a tensor's hook does."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_autograd_engine(frame):
        if not is_internal(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def location_of(frame: FrameType) -> Location:
    return _locate(frame.f_code, frame.f_lasti)


def raised_at(traceback: TracebackType | None) -> Location | None:
    """The innermost line of the user's code that an exception passed through."""
    location = None
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not is_internal(code.co_filename):
            location = _locate(code, traceback.tb_lasti)
        traceback = traceback.tb_next
    return location


def is_raised_by_fxlint(error: BaseException) -> bool:
    """Whether an error comes out of fxlint's own code, or out of a kernel that it ran."""
    files = [frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)]
    return next((file.startswith(_FXLINT) for file in files[::-1] if not _is_torch_plumbing(file)), False)


def _is_torch_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING) and not file.startswith(_FXLINT)


def failure_on_example(error: BaseException) -> BaseException:
    """What to raise when the example fails: the model's fault, unless it arose in fxlint's own code."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    code = traceback.tb_frame.f_code if traceback else None
    is_ours = (
        code is not None and code.co_filename.startswith(_FXLINT) and code.co_name not in _RUN_THE_PROGRAM
    )
    if is_ours and not isinstance(error, RuntimeError):  # That is what torch's kernels raise.
        return RuntimeError(f"capture failed with {type(error).__name__}: {error}")
    message = f"the model raised {type(error).__name__} on its example inputs: {error}"
    return TargetError(message, raised_at(error.__traceback__))


def _locate(code: CodeType, instruction: int) -> Location:
    file, name = code.co_filename, getattr(code, "co_qualname", code.co_name)
    if sys.version_info >= (3, 11):
        line, end_line, column, end_column = _positions(code, file)[instruction // 2]
        if line and end_line and column is not None and end_column is not None:
            start, end = character_column(file, line, column), character_column(file, end_line, end_column)
            return Location(file, line, start, end_line, end, name)
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end and line)
    return Location(file, next(lines, code.co_firstlineno), function=name)


@lru_cache(maxsize=512)
def _positions(code: CodeType, file: str) -> list[tuple[int | None, ...]]:
    # The file is part of the key because equal code objects can come from different files.
    return list(code.co_positions())  # type: ignore[attr-defined,unused-ignore]
