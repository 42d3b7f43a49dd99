"""State across iterations: what one call of a program writes, and what the next one starts from."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property, partial, wraps
from typing import Any

import numpy as np
import torch
from torch import fx

from fxlint.capture.core.graph import Iteration, Source, info_of, type_of
from fxlint.capture.core.recorder import Recorder
from fxlint.domain.dtypes import FLOAT64, INT64, PYTHON_INT
from fxlint.finding import Unchecked
from fxlint.sandbox.state import Length, State, is_opaque_iterator, is_same_data

_NUMBERS: dict[type, type] = {int: int, float: float, torch.SymInt: int, torch.SymFloat: float}
_MOST_STEPS = 1 << 62
_GONE = "gone"


class _WatchedList(list[Any]):
    """Tells a list that the program only appends to, such as a log of losses, from one that it reads."""

    was_read = False


def _noting_read(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def noted(self: _WatchedList, *args: Any) -> Any:
        self.was_read = True
        return method(self, *args)

    return noted


for _name in ("len", "iter", "getitem", "contains", "reversed", "add", "eq"):
    setattr(_WatchedList, f"__{_name}__", _noting_read(getattr(list, f"__{_name}__")))
for _name in ("pop", "copy", "count", "index"):
    setattr(_WatchedList, _name, _noting_read(getattr(list, _name)))


class _WatchedIterator:
    """Tells when the program takes an item from an iterator, whose position cannot be read or put back."""

    def __init__(self, iterator: Iterator[Any], on_next: Callable[[], None]) -> None:
        self._iterator, self._on_next = iterator, on_next

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self._on_next()
        return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


class Transition:
    """Follows the state through one recorded call."""

    def __init__(
        self, function: Any, step: Iteration, initial: State, before: State, recorder: Recorder
    ) -> None:
        self._function, self._step, self._recorder = function, step, recorder
        self._initial, self._before = initial, before
        self._differences = dict(step.differences)
        self._numbers: dict[str, tuple[fx.Node, Any]] = {}
        self._lists: dict[str, _WatchedList] = {}

    def start(self) -> None:
        """Make symbols of the numbers that change from step to step, and watch the lists that grow."""
        recorder, before = self._recorder, self._before
        for path, kind in self._differences.items():
            leaf = before.leaves.get(path)
            if kind in (int, float) and type(leaf) is kind and recorder.decisions.symbolic:
                example = torch.tensor(leaf, dtype=torch.int64 if kind is int else torch.float64)
                node = recorder.builder.source(Source("buffer", path, example), (_dtype_of(kind), ()))
                self._numbers[path] = node, recorder.symbols.item(node, leaf)
                before.put[path](self._numbers[path][1])
        for path, leaf in before.leaves.items():
            if is_opaque_iterator(leaf):
                before.put[path](
                    _WatchedIterator(leaf, partial(self._note, f"what `{path}` yields on later steps"))
                )
        for path in self._differences:
            leaf = before.leaves.get(path)
            if isinstance(leaf, Length) and type(leaf.container) is list:
                self._lists[path] = _WatchedList(leaf.container)
                before.put[path](self._lists[path])

    def finish(self) -> State:
        """Note in the recording what the call wrote and assigned, and return the state that it left."""
        recorder, recording = self._recorder, self._recorder.recording
        read = {source.name for node, _ in recorder.memory.sources() if (source := info_of(node).source)}
        logs = tuple(
            path
            for path, each in self._lists.items()
            if not (each.was_read or any(name.startswith(f"{path}[") for name in read))
        )
        written = recorder.memory.written_sources()
        recording.updates = {node: new for node, new in written.items() if _is_state(node)}
        for path in self._before.changed_unseen():
            self._note(f"what `{path}` holds or draws on later steps")
        for path in sorted(read & {path for path, kind in self._differences.items() if _has_symbols(kind)}):
            self._note(f"other sizes of `{path}`, which an earlier step leaves")
        if not self._before.has_changed:
            recording.next_step = self._step.after(recording, self._step.differences)
            return self._before
        after = State(self._function)
        differences = dict(self._differences)
        for path in dict.fromkeys((*self._before.leaves, *after.leaves)):
            is_in_log = any(path == log or path.startswith(f"{log}[") for log in logs)
            if not is_in_log and self._is_assigned(path, after):
                self._assign(path, after.leaves.get(path, _GONE))
                if (kind := self._kind(path, after.leaves)) is None:
                    differences.pop(path, None)
                else:
                    differences[path] = kind
        recording.next_step = self._step.after(recording, frozenset(differences.items()))
        return after

    def finish_backward(self, after: State) -> State:
        """Hooks and custom functions may have written to the state that `finish` returned."""
        updates = self._recorder.recording.updates
        written = self._recorder.memory.written_sources().items()
        is_written = any(_is_state(node) and updates.get(node) is not new for node, new in written)
        return self.finish() if is_written or after.has_changed else after

    def hand_over(self, after: State) -> None:
        """Leave plain values for the next call: no symbols, and no history for autograd."""
        plain = self._recorder.symbols.plain
        for path, leaf in after.leaves.items():
            if isinstance(leaf, torch.Tensor):
                is_new = leaf is not self._before.leaves.get(path) and not isinstance(
                    leaf, torch.nn.Parameter
                )
                if is_new or leaf.grad_fn is not None:
                    after.put[path](plain(leaf).detach().clone())
            elif isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
                after.put[path](plain(leaf))
        for path, leaf in after.leaves.items():
            if isinstance(leaf, Length) and isinstance(leaf.container, _WatchedList):
                after.put[path](list(leaf.container))

    def _is_assigned(self, path: str, after: State) -> bool:
        old = self._numbers[path][1] if path in self._numbers else self._before.leaves.get(path, _GONE)
        new = after.leaves.get(path, _GONE)
        if old is new or is_opaque_iterator(old):
            return False
        is_plain = isinstance(new, int | float | str | np.generic | np.ndarray) and type(old) is type(new)
        return not (is_plain and is_same_data(old, new))

    def _assign(self, path: str, leaf: Any) -> None:
        recorder, recording = self._recorder, self._recorder.recording
        old = self._before.leaves.get(path)
        source: fx.Node | None = None
        if isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf):
            node = recorder.node_of(leaf)
            if isinstance(old, torch.Tensor) and not self._is_shared(old):
                source = next((each for each, given in recorder.memory.sources() if given is old), None)
        elif type(leaf) in _NUMBERS and (node_if_any := self._number(path, leaf)) is not None:
            node, source = node_if_any, self._numbers.get(path, (None,))[0]
        else:
            if isinstance(leaf, np.ndarray | np.generic | torch.SymBool) and path in self._differences:
                self._note(f"what `{path}` holds on later steps")
            return
        recording.assigned[path] = node
        if source is not None and _is_state(source) and type_of(source) == type_of(node):
            recording.updates[source] = node

    def _number(self, path: str, number: Any) -> fx.Node | None:
        builder, symbols = self._recorder.builder, self._recorder.symbols
        kind = _NUMBERS[type(number)]
        type_ = _dtype_of(kind), ()
        if not isinstance(node := symbols.argument(number), fx.Node):
            fits = kind is float or abs(node) <= _MOST_STEPS
            return builder.call("scalar_tensor", (node,), type_) if fits else None
        if kind is int and path in self._numbers:
            increment = symbols.argument(number - self._numbers[path][1])
            if isinstance(increment, int):  # No run is long enough for a counter to leave int64.
                node = builder.call("clamp", (node, -_MOST_STEPS, _MOST_STEPS), (PYTHON_INT, ()))
        return builder.call("fxlint::cast", (node,), type_)

    def _kind(self, path: str, leaves: Mapping[str, Any]) -> Any:
        """What the next step must know of a leaf, or None if that is as it was on the first step."""
        leaf, first = leaves.get(path, _GONE), self._initial.leaves.get(path, _GONE)
        if isinstance(leaf, torch.Tensor) and isinstance(first, torch.Tensor) and self._is_shared(first):
            return "unshared", self._outline(leaf)
        if (kind := _NUMBERS.get(type(leaf))) is not None:
            # A number that changes once, such as a cached length, stays a plain one.
            varies = type(leaf) is not kind or self._differences.get(path) in (int, float)
            if varies or (path in self._differences and self._outline(leaf) != self._outline(first)):
                return kind
        return None if self._outline(leaf) == self._outline(first) else self._outline(leaf)

    def _outline(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            symbols = self._recorder.symbols
            is_lazy = torch.nn.parameter.is_lazy(leaf)
            return "lazy" if is_lazy else (symbols.is_symbolic(leaf), *symbols.type_of(symbols.plain(leaf)))
        if isinstance(leaf, Length):
            return "length", leaf.items
        if isinstance(leaf, np.ndarray | np.generic):
            return type(leaf), leaf.tobytes()
        if inspect.isroutine(leaf):
            return "function", getattr(leaf, "__qualname__", "")
        return (type(leaf), leaf) if isinstance(leaf, int | float | str | None) else (type(leaf),)

    def _is_shared(self, tensor: torch.Tensor) -> bool:
        """Whether the state holds one tensor in two places, which a step may then fill differently."""
        return self._places[id(tensor)] > 1

    @cached_property
    def _places(self) -> Counter[int]:
        return Counter(map(id, self._before.tensors.values()))

    def _note(self, detail: str) -> None:
        self._recorder.recording.unchecked.append(Unchecked("scalar", detail))


def _has_symbols(kind: Hashable) -> bool:
    return isinstance(kind, tuple) and (kind[0] is True or (kind[0] == "unshared" and kind[1][0] is True))


def _dtype_of(kind: type) -> Any:
    return INT64 if kind is int else FLOAT64


def _is_state(node: fx.Node) -> bool:
    source = info_of(node).source
    return source is not None and source.kind in ("parameter", "frozen", "buffer")
