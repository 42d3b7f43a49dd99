"""Separate bounds on the real and the imaginary part, read off the ops that made a complex tensor.

One range holds for both parts, so it cannot show that `exp(1j * angle)` stays on the unit circle.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from fxlint.analysis import match
from fxlint.analysis.ir import Value
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.ops.complex_functions import GROWING_PART, growth

Interval = tuple[float, float]
_ZERO = (0.0, 0.0)


class Parts(NamedTuple):
    """Bounds on the finite values of each part."""

    real: Interval
    imaginary: Interval


@relation(*GROWING_PART, complex=True)
def growth_with_one_part(value: Value, known: Known) -> Bound | None:
    """Bounds on an exponential or a sine whose argument is put together from real tensors."""
    if (parts := _parts_of(value.args[0], known)) is None:
        return None
    size = float(growth(value.name, *getattr(parts, GROWING_PART[value.name])))
    size = size * (1 + 8 * value.dtype.eps) + value.dtype.smallest_normal if known.proving else size
    return -size, size


def _parts_of(argument: Any, known: Known, depth: int = match.DEPTH) -> Parts | None:
    if not isinstance(argument, Value):
        number = complex(argument)
        return Parts((number.real, number.real), (number.imag, number.imag))
    value, both = argument, known.range_of(argument)
    if not both.min <= both.max:
        return None
    whole = float(both.min), float(both.max)
    if value.dtype.kind != "complex":
        return Parts(whole, _ZERO)
    is_copy = value.is_cast or value.is_movement or value.name in ("_conj", "neg")
    is_binary = value.name in ("complex", "add", "sub", "mul", "div") and len(value.args) == 2
    if not depth or not (is_copy or (is_binary and not value.kwargs)):
        return None
    operands = [_parts_of(each, known, depth - 1) for each in value.args[: 1 + is_binary]]
    a, b = operands[0], operands[-1]
    if a is None or b is None:
        return None
    # Each operand is rounded to the dtype, and so is each product and sum.
    share, floor = known.proving * 4 * value.dtype.eps, known.proving * value.dtype.smallest_normal
    a, b = (Parts(*(_widened(part, share, floor) for part in each)) for each in (a, b))
    found = _combined(value.name, a, b)
    if found is None or not all(lo <= hi for lo, hi in found):
        return None
    widened = (_widened(part, share, floor) for part in found)
    return Parts(*((max(lo, whole[0]), min(hi, whole[1])) for lo, hi in widened))


def _combined(name: str, a: Parts, b: Parts) -> Parts | None:
    if name == "complex":
        return Parts(a.real, b.real)
    if name in ("neg", "_conj"):
        return Parts(_negated(a.real) if name == "neg" else a.real, _negated(a.imaginary))
    if name in ("add", "sub"):
        return Parts(*(_sum(x, y if name == "add" else _negated(y)) for x, y in zip(a, b, strict=True)))
    if name == "div":
        if b.imaginary != _ZERO or b.real[0] <= 0 <= b.real[1]:
            return None
        return Parts(*(_product(part, (1 / b.real[1], 1 / b.real[0])) for part in a))
    if name == "mul":
        return Parts(
            _sum(_product(a.real, b.real), _negated(_product(a.imaginary, b.imaginary))),
            _sum(_product(a.real, b.imaginary), _product(a.imaginary, b.real)),
        )
    return a


def _widened(x: Interval, share: float, floor: float) -> Interval:
    """Each end moved outward by a rounding error. An end at 0 stays exact, since rounding keeps signs."""
    lo, hi = x
    return (
        lo - share * abs(lo) - floor if lo else lo,
        hi + share * abs(hi) + floor if hi else hi,
    )


def _negated(x: Interval) -> Interval:
    return -x[1], -x[0]


def _sum(x: Interval, y: Interval) -> Interval:
    return x[0] + y[0], x[1] + y[1]


def _product(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0.0 for a in x for b in y]
    return min(corners), max(corners)
