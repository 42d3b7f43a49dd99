"""Where in the user's code an op was called."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache, cached_property
from types import CodeType, FrameType, TracebackType

import torch

from fxlint.errors import TargetError
from fxlint.finding import Location
from fxlint.source.frames import FXLINT, entries_of, file_of, locate, location_of, outwards

_TORCH = os.path.dirname(torch.__file__) + os.sep
_INTERNAL_PREFIXES = (_TORCH, FXLINT, contextlib.__file__, "<frozen ", "<eval_with_key>")
_PLUMBING = (FXLINT, torch.__file__, _TORCH + "fx", _TORCH + "_", _TORCH + "overrides")
_RUN_THE_PROGRAM = {
    "__torch_function__",
    "_run",
    "_within",
    "_selected",
    "_built_from_ops",
    "handle_call",
    "_follow",
    "materialised",
    "assume",
    "import_",
}
"""The functions of ours that call the program's own, which raise there if they are built in."""
Spot = tuple[str, Hashable]
"""A submodule's path, and the expression that it is running."""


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
        return tuple(frame if isinstance(frame, Location) else locate(*frame) for frame in self.frames)

    @property
    def spot(self) -> Spot:
        return self.module or "", self.frames[:1]

    @property
    def location(self) -> Location | None:
        return self.stack[0] if self.frames else None


@cache
def is_internal(file: str) -> bool:
    return file.startswith(_INTERNAL_PREFIXES)


def innermost_user_frame() -> FrameType | None:
    return next((each for each in outwards(sys._getframe(1)) if not is_internal(file_of(each))), None)


_HANDS_A_TEST_BACK = ("_all_true_or_runtime_assert",)
"""By this, torch 2.16 validates the arguments of a distribution."""


def caller_of_torch() -> Location | None:
    """The Python code that called into torch's kernels or symbols, even if it is torch's own."""
    for frame in outwards(sys._getframe(1)):
        if not file_of(frame).startswith(_PLUMBING) and frame.f_code.co_name not in _HANDS_A_TEST_BACK:
            return location_of(frame)
    return None


def raised_at(traceback: TracebackType | None) -> Location | None:
    """The innermost line of the user's code that an exception passed through."""
    own = [each for each in entries_of(traceback) if not is_internal(file_of(each.tb_frame))]
    return locate(own[-1].tb_frame.f_code, own[-1].tb_lasti) if own else None


def is_raised_by_fxlint(error: BaseException) -> bool:
    """Whether an error comes out of fxlint's own code, or out of a kernel that it ran."""
    files = [file_of(each.tb_frame) for each in entries_of(error.__traceback__)]
    return next((file.startswith(FXLINT) for file in files[::-1] if not _is_torch_plumbing(file)), False)


def _is_torch_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING) and not file.startswith(FXLINT)


def failure_on_example(error: BaseException) -> BaseException:
    """What to raise when the example fails: the model's fault, unless it arose in fxlint's own code."""
    innermost = [each.tb_frame.f_code for each in entries_of(error.__traceback__)][-1:]
    is_ours = any(
        code.co_filename.startswith(FXLINT) and code.co_name not in _RUN_THE_PROGRAM for code in innermost
    )
    if is_ours and not isinstance(error, RuntimeError):  # That is what torch's kernels raise.
        return RuntimeError(f"capture failed with {type(error).__name__}: {error}")
    message = f"the model raised {type(error).__name__} on its example inputs: {error}"
    return TargetError(message, raised_at(error.__traceback__))
