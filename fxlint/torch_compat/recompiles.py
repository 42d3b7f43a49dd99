"""Compiling without spending the user's allowance of recompilations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch._dynamo import convert_frame

_Function = Callable[..., Any]

_isolated_backends: WeakSet[_Function] = WeakSet()
_running: ContextVar[_Function | None] = ContextVar("running", default=None)


@contextmanager
def isolated_compile(backend: _Function) -> Iterator[Callable[..., _Function]]:
    """A `torch.compile` whose graphs count against nobody else's limit, nor theirs against its own."""
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        yield partial(torch.compile, backend=backend, isolate_recompiles=True)
        return
    _count_apart()
    _isolated_backends.add(backend)
    token = _running.set(backend)
    try:
        yield partial(torch.compile, backend=backend)
    finally:
        _running.reset(token)


@cache
def _count_apart() -> None:
    """Stand in for `isolate_recompiles`. This stays, as dynamo cannot drop one entry of a code's cache."""
    count = convert_frame.compute_cache_size  # type: ignore[attr-defined,unused-ignore]

    def count_own(frame: Any, entry: Any) -> Any:
        own: Any = None
        while entry:
            if _isolated_backend_of(entry) is _running.get():
                own = SimpleNamespace(guard_manager=entry.guard_manager, next=own)
            entry = entry.next
        return count(frame, own)

    convert_frame.compute_cache_size = count_own  # type: ignore[attr-defined,assignment,unused-ignore]


def _isolated_backend_of(entry: Any) -> _Function | None:
    backend = getattr(entry.backend, "compiler_fn", None)
    return next((each for each in _isolated_backends if each is backend), None)
