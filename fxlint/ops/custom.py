"""`fxlint.register_op`: models that users give for their own ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from fxlint.domain.arrays import anywhere
from fxlint.domain.ranges import Range
from fxlint.errors import UsageError
from fxlint.finding import Bounds
from fxlint.ops.call import Call
from fxlint.ops.table import OpModel, replace_model
from fxlint.ops.traits import Trait

UserModel = TypeVar("UserModel", bound=Callable[..., Any])


def register_op(name: str) -> Callable[[UserModel], UserModel]:
    """Give the range of a custom op's result, for the op named as in `"mylib::softcap"`.

    The decorated function is called as the op is, with a `Bounds` for each tensor. It returns a
    `Bounds`, or one for each result. The analysis takes them on trust.
    """
    if not isinstance(name, str) or name.count("::") != 1 or name.startswith(("aten::", "fxlint::")):
        raise UsageError(f'register_op takes the name of a custom op, such as "mylib::softcap", not {name!r}')

    def register(function: UserModel) -> UserModel:
        def apply(op: Call, *args: Any, **kwargs: Any) -> list[Range | None]:
            given = function(*_as_bounds(args), **{key: _as_bounds(value) for key, value in kwargs.items()})
            results = list(given) if isinstance(given, list | tuple) else [given]
            if len(results) != len(op.results):
                raise TypeError(f"it gave {len(results)} results, and the op has {len(op.results)}")
            return [
                _as_range(op.step(result.dtype, quiet=True), bounds) if result else None
                for bounds, result in zip(results, op.results, strict=True)
            ]

        # Nothing says that the op gives the same result twice.
        replace_model(name, OpModel(apply, frozenset({Trait.RANDOM}), complex=True))
        return function

    return register


def _as_bounds(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_bounds(item) for item in value]
    if not isinstance(value, Range):
        return value
    # Always numbers, so that a model can compute with them.
    lo, hi = (value.min, value.max) if anywhere(value.has_finite) else (0, 0)
    convert = float if value.dtype.is_float else int
    return Bounds(convert(lo), convert(hi), anywhere(value.nan), anywhere(value.inf))


def _as_range(op: Call, bounds: Any) -> Range:
    if not isinstance(bounds, Bounds):
        raise TypeError(f"it must return `fxlint.Bounds`, not {type(bounds).__name__}")
    dtype = op.dtype
    lo = dtype.min if bounds.min is None else min(max(bounds.min, dtype.min), dtype.max)
    hi = dtype.max if bounds.max is None else max(min(bounds.max, dtype.max), dtype.min)
    if not lo <= hi:
        raise ValueError(f"it gave min={bounds.min} and max={bounds.max}")
    if not dtype.is_float:
        return Range(dtype, math.floor(lo), math.ceil(hi))
    return op.floats(lo, hi, nan=bounds.nan, pinf=bounds.inf, ninf=bounds.inf)
