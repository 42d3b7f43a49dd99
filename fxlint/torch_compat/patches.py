"""Temporary changes: to the whole process for as long as any thread needs them, or to one thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class PerThread(threading.local, Generic[_Value]):
    """A variable of which each thread has its own."""

    def __init__(self, default: _Value) -> None:
        self.value = default

    def set_to(self, value: _Value) -> AbstractContextManager[None]:
        return Assigned(self, "value", value)


class Assigned:
    """Gives an attribute another value for a block. It is entered for each op, and a generator is slow."""

    __slots__ = ("_name", "_owner", "_value")

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __enter__(self) -> None:
        value, self._value = self._value, getattr(self._owner, self._name)
        setattr(self._owner, self._name, value)

    def __exit__(self, *error: object) -> None:
        self.__enter__()


class Shared:
    """A context that the first user enters and the last one leaves, in whatever order they overlap."""

    def __init__(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._users = 0
        self._entered = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._entered.enter_context(self._context())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._entered.close()


@contextmanager
def replaced(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    """Give each owner's attribute another value."""
    with ExitStack() as undo:
        for owner, name, value in changes:
            if isinstance(owner, type) and name not in vars(owner):  # It is inherited.
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
