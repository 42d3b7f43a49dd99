"""Notices the tests' calls into the project, and keeps a copy of the first of each kind.

A profile function sees them, so nothing is patched, and it makes no difference how a test imported what.
"""

from __future__ import annotations

import copy
import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import FrameType, MethodType
from typing import Any

import torch
from torch import nn

from fxlint.capture.eager.copies import stand_ins_for_copying
from fxlint.sandbox.structure import found_in, owned_tensors, tensors_in
from fxlint.targets.signatures import Call
from fxlint.torch_compat.dispatch import without_modes
from fxlint.torch_compat.interop import is_transforming

_MODULE_CALL = nn.Module.__call__.__code__
_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True)
class Example:
    """A module or function as it was when a test called it."""

    file: str
    name: str
    test: str
    function: Callable[..., Any] | None = None
    call: Call | None = None
    autocast: str | None = None
    problem: str | None = None
    """Why there is no copy."""


class CallWatcher:
    def __init__(self, is_project_file: Callable[[str], bool]) -> None:
        self.examples: dict[tuple[str, str], Example] = {}
        self._is_project_file = cache(is_project_file)
        self._test = ""
        self._inside: FrameType | None = None
        """The outermost call into the project. What it calls in turn is analysed as a part of it."""
        self._pending: Example | None = None

    @contextmanager
    def watching(self, test: str) -> Iterator[None]:
        self._test, self._inside, outer = test, None, sys.getprofile()
        if outer is not None and not inspect.isroutine(outer):  # cProfile's cannot be put back.
            yield
            return
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(outer)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            code = frame.f_code
            if self._inside is None and (code is _MODULE_CALL or self._is_project_file(code.co_filename)):
                self._on_call(frame)
        elif frame is self._inside and event == "return":
            example, self._inside, self._pending = self._pending, None, None
            # A call that raises is a test of what the code refuses.
            if example and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
                self.examples[example.file, example.name] = example

    def _on_call(self, frame: FrameType) -> None:
        if frame.f_code.co_flags & _NOT_PLAIN or (callee := _callee(frame)) is None:
            return
        function, call, file, name = callee
        if not (self._is_project_file(file) and any(True for _ in tensors_in([call.args, call.kwargs]))):
            return
        self._inside, known = frame, self.examples.get((file, name))
        if (known is None or known.problem) and not is_transforming():
            self._pending = _copied(Example(file, name, self._test, function, call, _autocast_dtype()))


def _callee(frame: FrameType) -> tuple[Callable[..., Any], Call, str, str] | None:
    """What a frame has just started to run, with its arguments, its file and its name."""
    code = frame.f_code
    names, rest, keywords, values = inspect.getargvalues(frame)
    args = (*(values[name] for name in names[: code.co_argcount]), *(values[rest] if rest else ()))
    kwargs = {name: values[name] for name in names[code.co_argcount :]} | (
        values[keywords] if keywords else {}
    )
    function = frame.f_globals.get(code.co_name)
    if inspect.isfunction(function) and inspect.unwrap(function).__code__ is code:
        return inspect.unwrap(function), Call(args, kwargs), code.co_filename, code.co_name
    if not (args and issubclass(cls := type(args[0]), nn.Module)):
        return None
    file, call = getattr(sys.modules.get(cls.__module__), "__file__", None) or "", Call(args[1:], kwargs)
    if code is _MODULE_CALL or code.co_name == "forward":
        return args[0], call, file, cls.__name__
    method = inspect.getattr_static(cls, code.co_name, None)
    if code.co_name.startswith("__") or not inspect.isfunction(method):
        return None
    return MethodType(method, args[0]), call, file, f"{cls.__name__}.{code.co_name}"


def _copied(example: Example) -> Example:
    """The test may go on to change its model and its tensors."""
    assert example.call is not None
    parts = (example.function, example.call.args, example.call.kwargs)
    try:
        with without_modes(), torch.inference_mode(False), torch.no_grad():
            modules = [
                getattr(parts[0], "__self__", parts[0]),
                *(each for _, each in found_in(parts[1:], nn.Module)),
            ]
            owned = [
                t for each in modules if isinstance(each, nn.Module) for t in owned_tensors(each).values()
            ]
            memo = stand_ins_for_copying(owned, modules)
            for _, each in tensors_in(parts[1:]):
                if not isinstance(each, nn.Parameter):
                    memo[id(each)] = each.detach().clone().requires_grad_(each.requires_grad)
            function, args, kwargs = copy.deepcopy(parts, memo)
    except Exception as error:  # The test must not notice.
        problem = f"it cannot be copied: {type(error).__name__}: {error}"
        return Example(example.file, example.name, example.test, problem=problem)
    return Example(example.file, example.name, example.test, function, Call(args, kwargs), example.autocast)


def _autocast_dtype() -> str | None:
    devices = (each for each in ("cuda", "cpu") if torch.is_autocast_enabled(each))
    return next((str(torch.get_autocast_dtype(each)).removeprefix("torch.") for each in devices), None)
