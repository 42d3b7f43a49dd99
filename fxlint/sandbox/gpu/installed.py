"""Sends the calls of an installed GPU kernel to its stand-in, by whatever name the program holds it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch

from fxlint.sandbox.gpu import usage
from fxlint.torch_compat.dispatch import plain_torch
from fxlint.torch_compat.patches import replaced


def diverted(function: FunctionType, instead: Callable[..., Any]) -> AbstractContextManager[None]:
    """The function itself is changed, since a program can have imported it long before the check.

    It must have no closure, as a function at the top of a module has none.
    """
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__

    def call(*args: Any, **kwargs: Any) -> Any:
        with plain_torch():
            is_on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in (*args, *kwargs.values()))
        return (original if is_on_gpu or usage.used() is None else instead)(*args, **kwargs)

    return replaced(
        (function, "__dict__", vars(function) | {"__signature__": inspect.signature(function)}),
        (function, "__kwdefaults__", {"_fxlint_call": call}),
        (function, "__code__", _forward.__code__),
    )


def _forward(*args: Any, _fxlint_call: Callable[..., Any], **kwargs: Any) -> Any:
    return _fxlint_call(*args, **kwargs)
