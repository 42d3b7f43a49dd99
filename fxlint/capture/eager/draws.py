"""Draws from `random` and `numpy.random`: a symbolic number where its range is known, or else a gap."""

from __future__ import annotations

import math
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from fxlint.capture.core.graph import Source
from fxlint.capture.core.program import Declaration
from fxlint.capture.core.recorder import Recorder, active_recorder
from fxlint.domain.dtypes import FLOAT64, INT64
from fxlint.finding import Unchecked
from fxlint.sandbox.state import State, is_same_data
from fxlint.source.frames import module_of, outwards
from fxlint.source.sites import is_internal
from fxlint.torch_compat.dispatch import plain_torch
from fxlint.torch_compat.patches import Shared, replaced

Span = tuple[float, float]

_SIGMAS = 40
"""No normal draw in float64 lies this many deviations out."""


def _unit(*_: Any, **__: Any) -> Span:
    return 0.0, 1.0


def _below_one() -> Span:
    return 0.0, math.nextafter(1, 0)


def _between(low: float = 0.0, high: float = 1.0) -> Span:
    return min(low, high), max(low, high)


def _up_to(low: int, high: int | None = None) -> Span:
    return (0, low - 1) if high is None else (low, high - 1)


def _normal(loc: float = 0.0, scale: float = 1.0) -> Span:
    return loc - _SIGMAS * abs(scale), loc + _SIGMAS * abs(scale)


_SPANS: dict[Any, dict[str, Callable[..., Span]]] = {
    random: {
        "random": _below_one, "uniform": _between, "randint": _between, "randrange": _up_to,
        "betavariate": _unit, "gauss": _normal, "normalvariate": _normal,
    },
    np.random: {
        "random": _below_one, "rand": _below_one, "random_sample": _below_one, "uniform": _between,
        "randint": _up_to, "beta": _unit, "normal": _normal, "randn": _normal,
    },
}  # fmt: skip
_NO_DRAWS = {
    "seed",
    "default_rng",
    "getstate",
    "setstate",
    "get_state",
    "set_state",
    "get_bit_generator",
    "set_bit_generator",
}

_last_states: WeakKeyDictionary[Recorder, Any] = WeakKeyDictionary()


def _states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _note_unseen_draws(recorder: Recorder) -> None:
    """A generator that has moved since the last draw was reached by a way that is not followed."""
    if not all(map(is_same_data, _states(), _last_states[recorder])):
        detail = "a value drawn from `random` or `numpy.random` is fixed to one outcome"
        recorder.recording.unchecked.append(Unchecked("scalar", detail))


def _followed(function: Callable[..., Any], name: str, span_of: Callable[..., Span] | None) -> Any:
    @wraps(function)
    def draw(*args: Any, **kwargs: Any) -> Any:
        recorder = active_recorder()
        if recorder is None or recorder not in _last_states:
            return function(*args, **kwargs)
        _note_unseen_draws(recorder)
        result = function(*args, **kwargs)
        _last_states[recorder] = _states()
        if name.rpartition(".")[2] in _NO_DRAWS or is_internal(sys._getframe(1).f_code.co_filename):
            return result
        if (span := _span(span_of, result, args, kwargs)) is not None and recorder.decisions.symbolic:
            return _symbolic(recorder, name, result, span)
        recorder.leave_unchecked("scalar", f"what `{name}` draws is fixed to one outcome")
        recorder.decisions.has_exported = True
        return result

    return draw


def _span(span_of: Callable[..., Span] | None, result: Any, args: Any, kwargs: Any) -> Span | None:
    is_plain = all(isinstance(each, int | float) for each in (result, *args, *kwargs.values()))
    try:
        return span_of(*args, **kwargs) if span_of and is_plain else None
    except TypeError:  # An argument that it does not know, such as a step.
        return None


def _symbolic(recorder: Recorder, name: str, result: float, span: Span) -> Any:
    is_whole = isinstance(result, int)
    recorder.enter_op()
    with plain_torch():
        example = torch.tensor(result, dtype=torch.int64 if is_whole else torch.float64)
    source = Source("draw", f"{name}()", example, Declaration(None, *span))
    node = recorder.builder.source(source, (INT64 if is_whole else FLOAT64, ()))
    return recorder.symbols.item(node, result if is_whole else float(result))


def _entropy(function: Callable[..., Any], is_fresh: Callable[..., bool]) -> Any:
    """Notes a generator that the program seeds from the system, such as `np.random.default_rng()`."""

    @wraps(function)
    def seeding(*args: Any, **kwargs: Any) -> Any:
        recorder, modules = active_recorder(), map(module_of, outwards(sys._getframe(1)))
        package = next((each for each in modules if each not in ("random", "secrets")), "random").partition(
            "."
        )[0]
        is_programs = package not in (*sys.stdlib_module_names, "torch", "sympy")
        if recorder is not None and recorder in _last_states and is_programs and is_fresh(*args, **kwargs):
            recorder.leave_unchecked(
                "scalar", "what a generator without a seed draws is fixed to one outcome"
            )
            recorder.decisions.has_exported = True
        return function(*args, **kwargs)

    return seeding


_STAND_INS = [
    (module, name, _followed(function, f"{module.__name__}.{name}", spans.get(name)))
    for module, spans in _SPANS.items()
    for name in module.__all__
    if not isinstance(function := getattr(module, name), type) and name not in ("getstate", "get_state")
]
_SEEDING = [
    (random.Random, "seed", _entropy(random.Random.seed, lambda _, a=None, version=2: a is None)),
    (random, "_urandom", _entropy(os.urandom, bool)),  # NumPy's seeds come from here too.
]
_replacing = Shared(partial(replaced, *_STAND_INS, *_SEEDING))


@contextmanager
def following_draws(recorder: Recorder, state: State) -> Iterator[None]:
    """`state` has the functions that the program imported by name, and puts them back."""
    for function, put in state.functions:
        for _, _, stand_in in _STAND_INS:
            if function is stand_in.__wrapped__:
                put(stand_in)
    _last_states[recorder] = _states()
    with _replacing():
        yield
    _note_unseen_draws(recorder)
