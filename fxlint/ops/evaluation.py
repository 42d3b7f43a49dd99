"""Running one op model: what all of them need before and after."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from fxlint.domain.arrays import anywhere, everywhere
from fxlint.domain.dtypes import OPAQUE, DType
from fxlint.domain.ranges import Range, intersection_or_nearest
from fxlint.ops.call import Call
from fxlint.ops.casts import promote
from fxlint.ops.float8 import storable
from fxlint.ops.table import OpModel, find_complex_model
from fxlint.ops.traits import Trait


def evaluate(
    model: OpModel | None, op: Call, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Range | None]:
    """The range of each result of a call, with its shape. Numpy's warnings must be off."""
    given = list(ranges_in([args, list(kwargs.values())]))
    if filled := {id(r): _filled(r) for r in given if not (r.dtype.is_float or everywhere(r.lo <= r.hi))}:
        kwargs = {name: _replaced(value, filled) for name, value in kwargs.items()}
        results = evaluate(model, op, _replaced(args, filled), kwargs)
        op.axis_maps.update({key: op.axis_maps[id(r)] for key, r in filled.items() if id(r) in op.axis_maps})
        return results
    dtypes = {each.dtype for each in given} | {result.dtype for result in op.results if result}
    model = model_for_dtypes(model, op.name, dtypes)
    if model is None:
        outcome = op.anything()
    elif all(result is None or 0 in result.shape for result in op.results):
        outcome = [result and Range.exactly(result.dtype, 0) for result in op.results]
    else:
        if model.operands:
            operands = [None if arg is None else promote(op, arg) for arg in args[: model.operands]]
            args = [*operands, *args[model.operands :]]
        outcome = model.apply(op, *args, **kwargs)
        if Trait.POINTWISE in model.traits:
            for each in given:
                op.map_axes(each, ((axis,) for axis in range(len(op.shape) - len(each.shape), len(op.shape))))
    ranges = outcome if isinstance(outcome, list | tuple) else [outcome]
    shaped: list[Range | None] = []
    for each, result in zip(ranges, op.results, strict=True):
        if result is None:
            shaped.append(None)
            continue
        if each.dtype is not result.dtype:
            raise TypeError(f"the model of {op.name} gave {each.dtype} for {result.dtype}")
        if len(each.layout) > len(result.shape):
            raise TypeError(f"the model of {op.name} gave bounds of shape {each.layout} for {result.shape}")
        if op.proving and each.dtype.kind == "complex" and model and not model.saturates:
            # Even a sum multiplies by a complex 1, whose 0 meets the infinity of the other part.
            each = each.but(nan=each.nan | each.inf) if anywhere(each.inf) else each
        shaped.append(storable(each).but(shape=result.shape))
    return shaped


def _filled(r: Range) -> Range:
    """An integer range without its empty positions, whose bounds a model would read as sizes or indices."""
    # A value that the tensor holds anyway raises no new flag.
    known = Range.exactly(r.dtype, 0) if r.is_empty else r.merged()
    return intersection_or_nearest(known.but(shape=r.shape), r)


def _replaced(value: Any, by_id: Mapping[int, Range]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_replaced(item, by_id) for item in value)
    return by_id.get(id(value), value)


def model_for_dtypes(model: OpModel | None, name: str, dtypes: Collection[DType]) -> OpModel | None:
    """The model that holds for a call with tensors of these dtypes, if there is one."""
    if OPAQUE in dtypes:
        return None
    if model and not model.complex and any(dtype.kind == "complex" for dtype in dtypes):
        return find_complex_model(name)
    return model


def ranges_in(value: Any) -> Iterator[Range]:
    for item in value if isinstance(value, (list, tuple)) else (value,):
        if type(item) is Range:
            yield item
        elif isinstance(item, (list, tuple)):
            yield from ranges_in(item)
