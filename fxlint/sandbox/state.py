"""Everything that a program can keep between calls: finding it by path, and putting it back."""

from __future__ import annotations

import argparse
import functools
import inspect
import io
import random
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fxlint.sandbox.structure import modules_of, names_used_by
from fxlint.source.sites import is_internal
from fxlint.source.syntax import is_dependency

Put = Callable[[Any], None]

_MAX_DEPTH = 8
_MAX_ITEMS = 4096
"""A larger container, such as a vocabulary, is put back but not looked into."""
_MAX_ARRAY = 1 << 22
_ABSENT = object()
_MEMBERS = ("_parameters", "_buffers", "_modules")
_MODULE_PLUMBING = frozenset(vars(nn.Module())) - {"training"}
_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, Optimizer, LRScheduler)
_LEAVES = (torch.Tensor, int, float, str, type(None), np.generic, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Length:
    """Stands among the leaves for a container itself."""

    container: Any
    items: int


@dataclass(slots=True)
class _Holder:
    """Something mutable, with what it held."""

    read: Callable[[], list[tuple[Any, Any]]]
    write: Callable[[list[tuple[Any, Any]]], None]
    contents: list[tuple[Any, Any]]

    @property
    def has_changed(self) -> bool:
        now = self.read()
        if not (now and self.contents):  # As for most of a module's tables of hooks.
            return bool(now or self.contents)
        return len(now) != len(self.contents) or any(
            a is not b or (i is not j and i != j) for (i, a), (j, b) in zip(now, self.contents, strict=True)
        )


class State:
    """A snapshot of what a callable can reach: modules, containers, plain objects, closures and globals."""

    def __init__(self, function: Any = None, others: Iterable[Any] = ()) -> None:
        """`others`, such as the inputs, are put back too, but have no paths."""
        self.leaves: dict[str, Any] = {}
        self.put: dict[str, Put] = {}
        """Replaces the leaf at each path."""
        self.functions: list[tuple[Any, Put]] = []
        """The library functions that the program's code calls by a bare name."""
        self._holders: list[_Holder] = []
        self._opaque: list[tuple[str, Callable[[], bool], Callable[[], None]]] = []
        self._seen: dict[int, Any] = {}
        if function is not None:
            self._add_callable(function)
        named = len(self.leaves)
        for position, each in enumerate(others):
            self._add(each, f"<{position}>", _ignore, _MAX_DEPTH)
        for path in list(self.leaves)[named:]:
            del self.leaves[path]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {
            path: leaf
            for path, leaf in self.leaves.items()
            if isinstance(leaf, torch.Tensor) and not nn.parameter.is_lazy(leaf)
        }

    @property
    def has_changed(self) -> bool:
        """Whether anything was assigned, added or removed. A write to a tensor's memory does not count."""
        return any(holder.has_changed for holder in self._holders)

    def changed_unseen(self) -> list[str]:
        """The NumPy arrays that were written to, and the generators besides torch's that were drawn from."""
        return [path for path, has_changed, _ in self._opaque if path in self.leaves and has_changed()]

    def restore(self) -> None:
        for holder in self._holders:
            if holder.has_changed:
                holder.write(holder.contents)
        for _, _, restore in self._opaque:
            restore()

    def _add_callable(self, function: Any) -> None:
        for path, module in modules_of(function).items():
            self._add(module, path, _ignore, _MAX_DEPTH)
        while isinstance(function, functools.partial):
            self._add([*function.args, function.keywords], "args", _ignore, _MAX_DEPTH)
            function = function.func
        owner = getattr(function, "__self__", function)
        self._add(owner, "" if isinstance(owner, FunctionType) else "self", _ignore, _MAX_DEPTH)

    def _add(self, value: Any, path: str, put: Put, depth: int, is_outside: bool = False) -> None:
        """`is_outside` is set for what is reached through a closure, a global or a class."""
        if path and inspect.isroutine(value) and not is_outside:
            self._add_leaf(path, value, put)
        if isinstance(value, _LEAVES):
            self._add_leaf(path, value, put)
            if isinstance(value, torch.Tensor) and value.is_leaf and not nn.parameter.is_lazy(value):
                self._hold_attributes(value, "requires_grad", "grad")
        elif is_opaque_iterator(value):
            self._add_leaf(path, value, put)
        elif isinstance(value, tuple):
            if depth and len(value) <= _MAX_ITEMS:
                items = list(value)
                for position, item in enumerate(value):
                    put_item = partial(_put_in_tuple, type(value), items, position, put)
                    self._add(item, f"{path}[{position}]", put_item, depth - 1, is_outside)
        elif depth and id(value) not in self._seen:
            self._seen[id(value)] = value
            if isinstance(value, nn.Module):
                self._add_module(value, path)
            elif isinstance(value, FunctionType):
                self._add_function(value, depth - 1)
            elif isinstance(value, type):
                self._add_class(value, depth - 1)
            elif not self._add_opaque(value, path, put):
                self._add_items(value, path, put, depth - 1, is_outside)
                self._add_attributes(value, path, depth - 1, is_outside)

    def _add_leaf(self, path: str, value: Any, put: Put) -> None:
        while path in self.leaves:  # Two functions may each have a variable of this name.
            path += "'"
        self.leaves[path], self.put[path] = value, put

    def _add_module(self, module: nn.Module, path: str) -> None:
        attributes = vars(module)
        self._hold_dict(attributes)
        prefix = f"{path}." if path else ""
        for members in (*(attributes.get(name) for name in _MEMBERS), attributes):
            if not isinstance(members, dict):
                continue
            for name, item in list(members.items()):
                if members is not attributes or name not in _MODULE_PLUMBING:
                    self._add(item, prefix + name, partial(members.__setitem__, name), _MAX_DEPTH)
                elif isinstance(item, dict):
                    self._hold_dict(item)
                elif isinstance(item, set):
                    self._hold_sequence(item)
        self._add(type(module), "", _ignore, _MAX_DEPTH)

    def _add_items(self, value: Any, path: str, put: Put, depth: int, is_outside: bool) -> None:
        if isinstance(value, dict):
            items = self._hold_dict(value).contents
        elif isinstance(value, list | deque | set):
            items = self._hold_sequence(value, keeps_log=is_outside).contents
            if is_outside and not any(map(_holds_tensor, value)):
                self._add_numbers(value, items, path)
                return
        else:
            return
        self._add_leaf(path, Length(value, len(items)), put)
        for key, item in items if len(items) <= _MAX_ITEMS and not isinstance(value, set) else ():
            self._add(item, f"{path}[{_spelled(key)}]", partial(value.__setitem__, key), depth, is_outside)

    def _add_numbers(self, value: Any, items: list[tuple[Any, Any]], path: str) -> None:
        """`count = [0]` is state. A longer list outside the model, without tensors, is taken for a log."""
        if isinstance(value, list) and len(items) == 1 and type(value[0]) in _NUMBER_TYPES:
            self._add_leaf(f"{path}[0]", value[0], partial(value.__setitem__, 0))

    def _add_attributes(self, value: Any, path: str, depth: int, is_outside: bool) -> None:
        kind = type(value)
        if not (isinstance(value, _RECORDS) or (_is_own(kind) if is_outside else _is_plain(kind))):
            return
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            for name, item in self._hold_dict(attributes).contents[:_MAX_ITEMS]:
                self._add(item, f"{path}.{name}", partial(attributes.__setitem__, name), depth, is_outside)
        for slot in _slots_of(kind):
            self._add_slot(value, slot.__name__, f"{path}.{slot.__name__}", depth, is_outside)
        self._add(kind, "", _ignore, depth)

    def _add_slot(self, owner: Any, name: str, path: str, depth: int, is_outside: bool) -> None:
        assign = setattr if isinstance(owner, type) else object.__setattr__

        def read() -> list[tuple[Any, Any]]:
            try:
                return [(name, getattr(owner, name))]
            except (AttributeError, ValueError):  # A slot, or a closure's cell, that is not assigned yet.
                return []

        def write(contents: list[tuple[Any, Any]]) -> None:
            assign(owner, name, contents[0][1]) if contents else delattr(owner, name)

        for _, item in self._hold(read, write).contents:
            self._add(item, path, partial(assign, owner, name), depth, is_outside)

    def _add_class(self, kind: type, depth: int) -> None:
        for base in filter(_is_own, kind.__mro__):
            for name, member in list(vars(base).items()):
                member = getattr(member, "__func__", member) if _is_method_wrapper(member) else member
                if isinstance(member, FunctionType):
                    if name != "__init__":
                        self._add(member, "", _ignore, depth, True)
                elif not (name.startswith("_" * 2) or hasattr(type(member), "__get__")):
                    self._add_slot(base, name, f"{base.__name__}.{name}", depth, True)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        if (wrapped := getattr(function, "__wrapped__", None)) is not None:
            self._add(wrapped, "", _ignore, depth, True)
        code, namespace = function.__code__, function.__globals__
        if not _is_own_file(code.co_filename):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._add_slot(cell, "cell_contents", name, depth, True)
        for name in names_used_by(code):
            if name in namespace and (key := hash((id(namespace), name))) not in self._seen:
                self._seen[key] = namespace
                self._add_global(namespace, name, depth)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for position, default in enumerate(defaults):
            if isinstance(default, dict | list):
                self._add(default, f"{function.__name__}.defaults[{position}]", _ignore, depth, True)
        for name, item in self._hold_dict(vars(function)).contents:
            put = partial(setattr, function, name)
            self._add(item, f"{function.__name__}.{name}", put, depth, True)

    def _add_global(self, namespace: dict[str, Any], name: str, depth: int) -> None:
        value, put = namespace[name], partial(namespace.__setitem__, name)
        if isinstance(value, ModuleType):
            return
        self._hold(lambda: [(name, namespace.get(name, _ABSENT))], lambda contents: put(contents[0][1]))
        if inspect.isroutine(value):
            self.functions.append((value, put))
        self._add(value, name, put, depth, True)

    def _add_opaque(self, value: Any, path: str, put: Put) -> bool:
        read: Callable[..., Any]
        write: Callable[..., Any]
        if isinstance(value, torch.Generator):
            self._opaque.append((path, bool, partial(value.set_state, value.get_state())))  # type: ignore[arg-type]
            return True
        if isinstance(value, np.ndarray):
            if value.size > _MAX_ARRAY or value.dtype.hasobject or not value.flags.writeable:
                return True
            read, write = value.copy, partial(np.copyto, value)
        elif type(value) is random.Random:
            read, write = value.getstate, value.setstate
        elif isinstance(value, np.random.RandomState):
            read, write = value.get_state, value.set_state
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            read, write = partial(getattr, bits, "state"), partial(setattr, bits, "state")
        else:
            return False
        before: Any = read()
        self._add_leaf(path, value, put)
        self._opaque.append((path, lambda: not is_same_data(read(), before), partial(write, before)))
        return True

    def _hold(self, read: Callable[[], Any], write: Callable[[Any], None]) -> _Holder:
        self._holders.append(holder := _Holder(read, write, read()))
        return holder

    def _hold_attributes(self, owner: Any, *names: str) -> None:
        def write(contents: list[tuple[Any, Any]]) -> None:
            for name, item in contents:
                if name == "requires_grad" and not item and not owner.is_leaf:
                    owner.detach_()  # A write with gradient has made it part of the graph.
                elif getattr(owner, name) is not item:
                    setattr(owner, name, item)

        self._hold(lambda: [(name, getattr(owner, name)) for name in names], write)

    def _hold_dict(self, mapping: dict[Any, Any]) -> _Holder:
        return self._hold(lambda: list(mapping.items()), partial(_refill_dict, mapping))

    def _hold_sequence(self, sequence: Any, keeps_log: bool = False) -> _Holder:
        def write(contents: list[tuple[Any, Any]]) -> None:
            items, added = [item for _, item in contents], list(sequence)[len(contents) :]
            if not (keeps_log and added and not any(map(_holds_tensor, sequence))):
                sequence.clear()
                (sequence.update if isinstance(sequence, set) else sequence.extend)(items)

        return self._hold(lambda: list(enumerate(sequence)), write)


def is_opaque_iterator(value: Any) -> bool:
    """Such as a generator, `itertools.count()` or the iterator of a `DataLoader`."""
    return hasattr(type(value), "__next__") and not (_is_plain(type(value)) or isinstance(value, io.IOBase))


def is_same_data(a: Any, b: Any) -> bool:
    """Equality for the state of a generator, which may hold arrays."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(is_same_data(a[key], b[key]) for key in a)
    if isinstance(a, tuple) and isinstance(b, tuple) and any(isinstance(each, np.ndarray) for each in a):
        return len(a) == len(b) and all(map(is_same_data, a, b))
    return bool(a == b)


_NUMBER_TYPES = (int, float, bool, type(None), torch.SymInt, torch.SymFloat)


def _ignore(_: Any) -> None:
    pass


def _spelled(key: Any) -> str:
    """A key, the same on every step: the `repr` of an object may hold its address."""
    is_plain = isinstance(key, int | float | str | tuple | torch.dtype | torch.device) or key is None
    return repr(key) if is_plain else f"<{type(key).__name__}>"


def _holds_tensor(item: Any) -> bool:
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else [item]
    return any(isinstance(part, torch.Tensor) for part in parts)


def _put_in_tuple(kind: Any, items: list[Any], position: int, put: Put, value: Any) -> None:
    items[position] = value
    put(kind(*items) if hasattr(kind, "_fields") else kind(items))


def _refill_dict(mapping: dict[Any, Any], contents: list[tuple[Any, Any]]) -> None:
    mapping.clear()
    for key, item in contents:
        mapping[key] = item


def _is_method_wrapper(member: Any) -> bool:
    return isinstance(member, staticmethod | classmethod)


@cache
def _is_own_file(file: str) -> bool:
    return not (is_internal(file) or is_dependency(file))


def _is_plain(kind: type) -> bool:
    """Whether a class is one whose instances may hold a model's state, unlike a lock or a logger."""
    package = str(kind.__module__).partition(".")[0]
    if package == "builtins":  # Also that of a class which `exec` defined.
        return any(isinstance(member, FunctionType) for member in vars(kind).values())
    return package not in sys.stdlib_module_names and package not in ("torch", "fxlint", "numpy", "sympy")


def _is_own(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_plain(kind) and (file is None or _is_own_file(file))


def _slots_of(kind: type) -> list[Any]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values())
    return list(filter(inspect.ismemberdescriptor, members))
