"""`fxlint.assume`: a range declared in code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch

from fxlint.capture.core.observations import widened
from fxlint.capture.core.recorder import active_recorder
from fxlint.torch_compat.dispatch import plain_torch

# A composite op: dynamo keeps it in its graph for the backend to see, and compilers see only an alias.
_LIBRARY = torch.library.Library("fxlint", "FRAGMENT")
_LIBRARY.define("assume(Tensor(a) x, Scalar? low, Scalar? high) -> Tensor(a)")


Listener = Callable[[torch.Tensor, float | None, float | None], None]
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
_lasting: list[Listener] = []


def always_tell(listener: Listener) -> None:
    """As `telling`, for good and in every thread."""
    _lasting.append(listener)


@contextmanager
def telling(listener: Listener) -> Iterator[None]:
    """Pass on the calls of `assume` that run between dynamo's graphs, where no op shows them."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def enforcing(error: type[BaseException]) -> AbstractContextManager[None]:
    """Make `assume` raise `error` for a tensor that breaks it."""

    def enforce(tensor: torch.Tensor, low: float | None, high: float | None) -> None:
        with plain_torch():
            values = widened(tensor.detach())
            is_outside = (low is not None and (values < low).any()) or (
                high is not None and (values > high).any()
            )
            if is_outside or not values.isfinite().all():
                raise error

    return telling(enforce)


def _assume(x: torch.Tensor, low: float | None, high: float | None) -> torch.Tensor:
    if recorder := active_recorder():
        recorder.enter_op()
        bounds = [None if end is None else recorder.symbols.argument(end) for end in (low, high)]
        recorder.builder.call("fxlint::assume", (recorder.node_of(x), *bounds), [])
    return x


_LIBRARY.impl("assume", _assume, "CompositeImplicitAutograd")


def assume(x: torch.Tensor, min: float | None = None, max: float | None = None) -> torch.Tensor:
    """Declare that every element of `x` is finite and lies between `min` and `max`, and return `x`.

    The analysis takes this on trust. A guard checks it, and otherwise it does nothing.
    """
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"fxlint.assume takes a tensor, not {type(x).__name__}")
    if any(isinstance(end, float) and math.isnan(end) for end in (min, max)):
        raise ValueError("fxlint.assume cannot take NaN as a bound")
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        raise ValueError(f"fxlint.assume got min={min}, which is above max={max}")
    if torch.compiler.is_dynamo_compiling():
        result: torch.Tensor = torch.ops.fxlint.assume(x, min, max)
        return result
    for listener in (*_lasting, *_listeners.get()):
        listener(x, min, max)
    return _assume(x, min, max)
