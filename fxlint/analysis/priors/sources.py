"""The facts on what enters a graph: inputs, parameters, buffers, sizes and the incoming gradient."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import sympy

from fxlint.analysis.context import Context
from fxlint.analysis.ir import Alarm, Fact, Imprecision, Value
from fxlint.analysis.priors.examples import axes_that_sum_to_one, first_zero_row, seen_in
from fxlint.analysis.priors.hints import Hints, Table
from fxlint.analysis.specials.causes import special
from fxlint.analysis.specials.scenarios import all_within
from fxlint.capture.core.graph import Source
from fxlint.capture.core.program import Declaration
from fxlint.domain import sizes
from fxlint.domain.arrays import NO, YES, anywhere, highest
from fxlint.domain.dtypes import DType
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, intersection
from fxlint.domain.specials import Special
from fxlint.ops.call import Flag
from fxlint.ops.tensors import range_of

_LIKELY_INTEGER_BITS = {"int64": 40, "uint64": 40, "int32": 28, "uint32": 28}
"""How large an integer input of which nothing is known is likely to get; narrower types are used in full."""
_LARGEST_HANDMADE_TABLE = 1024
_LIKELY_GRADIENT = 100.0
"""How large an element of a weight's gradient is likely to get, in a spike."""


def source_fact(value: Value, hints: Hints, context: Context) -> Fact:
    source, dtype = value.info.source, value.dtype
    assert source is not None
    if source.kind == "size":
        low, high = context.options.dims[source.name]
        span = Range(dtype, low, high)
        specials = [special(value, each, f"{source.name} can be {each}") for each in (0, 1)]
        return Fact(span, span, all_within(specials, span))
    if source.kind == "unknown":  # Code that capture did not see made it, so it is evidence for nothing.
        return _shaped(
            value,
            Fact(
                Range.anything(dtype), Range.finite(dtype), imprecision=Imprecision.ALL, is_unconstrained=True
            ),
        )
    if source.example is None:
        return _shaped(value, Fact(Range.finite(dtype), Range(dtype, -1, 1)))
    if source.kind == "draw":
        drawn = _declared(source.declared, dtype, context) or Range.finite(dtype)
        return _shaped(value, Fact(drawn, drawn))
    if dtype.name == "opaque":
        return _shaped(value, Fact(Range.anything(dtype), Range.finite(dtype)))
    if source.kind in ("gradient", "state"):
        return _shaped(value, _in_update(value, source))
    if source.kind == "input":
        fact = (
            _float_input(value, source, hints, context)
            if dtype.is_float
            else _integer_input(value, source, hints, context)
        )
        if _is_positive_by_contract(value, source, hints):
            value.is_positive_by_contract = True
            fact = replace(fact, specials=tuple(each for each in fact.specials if each.value != 0))
    elif source.kind == "parameter":
        seen = seen_in(source.example)
        fact = Fact(Range.finite(dtype).but(nan=seen.nan, pinf=seen.pinf, ninf=seen.ninf), _near(seen))
        if value.node in hints.must_not_be_negative and fact.likely.min > 0:
            # No optimizer knows that it must stay positive.
            fact = replace(fact, likely=fact.likely.but(lo=-fact.likely.hi))
    elif value.info.is_made_up:
        fact = _sampled(source, seen_in(source.example))
    else:
        by_position = source.kind != "frozen" or source.example.numel() <= _LARGEST_HANDMADE_TABLE
        constant = range_of(source.example, by_position=by_position)
        fact = Fact(constant, constant)
    if source.kind in ("parameter", "frozen") and not fact.is_constant:
        fact = replace(fact, specials=_present_zeros(value, source, fact))
    if source.allocated_at is not None:
        value.alarm = Alarm(value, Flag(Hazard.UNINITIALIZED, YES, 0), by_range=True)
        fact = Fact(Range.anything(dtype), fact.likely.but(nan=YES), taint=frozenset({value.alarm}))
    elif not (fact.proven.is_finite or value.info.is_made_up):
        fact = _with_non_finite(value, source, fact, hints)
    return _shaped(value, fact)


def _in_update(value: Value, source: Source) -> Fact:
    assert source.example is not None
    dtype, seen = value.dtype, seen_in(source.example)
    if source.kind == "state" or not dtype.is_float:
        present = Range(dtype, seen.min, seen.max)
        return Fact(
            present, present, imprecision=Imprecision.NONE if present.is_constant else Imprecision.ENDS
        )
    reach = min(max(_LIKELY_GRADIENT, 4 * float(highest(seen.magnitude))), dtype.max)
    specials = []
    for zeros in source.zeros:
        part = "partly" if zeros.unfillable else "all"
        text = f"`{source.name}` can be {part} 0: {zeros.cause}"
        specials.append(special(value, 0, text, zeros.unfillable, condition=f"`{source.name}` is {part} 0"))
    return Fact(Range.finite(dtype), Range(dtype, -reach, reach), tuple(specials))


def _present_zeros(value: Value, source: Source, fact: Fact) -> tuple[Special, ...]:
    """A bias that starts at 0, or a dead row, is there on the very next step."""
    assert source.example is not None
    if value.info.is_made_up or not fact.likely.contains(0) or not value.dtype.is_float:
        return ()
    if (row := first_zero_row(source.example)) is None:
        return ()
    if len(value.shape) > 1 and seen_in(source.example).value != 0:
        when = f"row {row} of `{source.name}` is all 0"
        return (special(value, 0, f"{when} now", [0], condition=f"{when}, as it is now"),)
    # One cause for all of them, or each layer would add another.
    when = "the weights that start at 0 are still 0"
    return (special(value, 0, f"`{source.name}` starts at 0", subject="weights at 0", condition=when),)


def _is_positive_by_contract(value: Value, source: Source, hints: Hints) -> bool:
    """Whether 0 is the caller's fault, as for `std.log()`. Masks, counts and probabilities do reach it."""
    assert source.example is not None
    # Only an argument has a declaration. Other inputs are computed, by way of NumPy or a list.
    is_bare = value.node in hints.must_be_positive and source.declared is not None
    if not (is_bare or value.node in hints.packed_lengths) or value.node in hints.thresholds:
        return False
    seen = seen_in(source.example)
    is_declared = source.declared is not None and source.declared.low is not None
    is_count = value.dtype.kind != "int" and seen.whole
    return bool(seen.min > 0) and not (is_declared or is_count or axes_that_sum_to_one(source.example))


def carried_into(value: Value, fact: Fact) -> Fact:
    """The fact on a piece of state over all steps, in place of that on its present value."""
    first, later = value.fact.proven.merged(), fact.proven.merged()
    is_new = (later.nan & ~first.nan) | (later.pinf & ~first.pinf) | (later.ninf & ~first.ninf)
    value.is_meant_non_finite &= not anywhere(is_new)
    return fact if fact.proven.shape == value.shape else _shaped(value, replace(fact, specials=()))


def _with_non_finite(value: Value, source: Source, fact: Fact, hints: Hints) -> Fact:
    """Tell a mask, and what the program tests for, from a weight that has gone bad."""
    assert source.example is not None
    seen = seen_in(source.example)
    is_expected = (not seen.nan or value.node in hints.tested_for_nan) and (
        not seen.inf or value.node in hints.tested_for_inf or _is_mask(seen, source, value, hints)
    )
    value.is_meant_non_finite = is_expected or source.kind == "literal"
    is_bad = seen.nan or (seen.pinf and source.kind != "buffer")
    if value.is_meant_non_finite or source.kind == "input" or not is_bad:
        return fact
    value.alarm = Alarm(value, Flag(Hazard.NON_FINITE_SOURCE, YES, 0), by_range=True)
    likely = fact.likely.but(nan=seen.nan, pinf=seen.pinf, ninf=seen.ninf)
    return replace(fact, likely=likely, taint=frozenset({value.alarm}))


def _is_mask(seen: Range, source: Source, value: Value, hints: Hints) -> bool:
    is_additive = seen.min == 0 == seen.max
    if source.kind == "buffer":  # A running minimum starts at inf, and a table of logarithms may hold -inf.
        return bool(is_additive or (seen.has_finite and not seen.pinf) or value.node in hints.written)
    return bool(source.kind != "parameter" and is_additive and not seen.pinf)


def _sampled(source: Source, seen: Range) -> Fact:
    """A constant of which only a sample is known. That proves nothing."""
    dtype = seen.dtype
    proven = Range.finite(dtype) if source.kind == "frozen" and seen.is_finite else Range.anything(dtype)
    # A sample of a mask easily misses the few positions that differ.
    return Fact(
        proven, proven if dtype.kind == "bool" else seen, imprecision=Imprecision.SIGN | Imprecision.ENDS
    )


def _shaped(value: Value, fact: Fact) -> Fact:
    proven = fact.proven.but(shape=value.shape)
    likely = proven if fact.likely is fact.proven else fact.likely.but(shape=value.shape)
    return replace(fact, proven=proven, likely=likely, specials=all_within(fact.specials, likely))


def _near(present: Range) -> Range:
    """Where a parameter is likely to stay. Powers of two keep it the same for every random initialisation."""
    dtype = present.dtype
    size = float(highest(present.magnitude))
    if not size or present.min < 0 < present.max or present.min == 0 or present.max == 0:
        reach = min(2.0 ** math.ceil(math.log2(max(2 * size, 1))), dtype.max)
        return Range(dtype, -reach, reach)
    inner = 2.0 ** math.floor(math.log2(min(abs(present.min), abs(present.max)) / 2))
    outer = min(2.0 ** math.ceil(math.log2(2 * size)), dtype.max)
    return Range(dtype, inner, outer) if present.min > 0 else Range(dtype, -outer, -inner)


def _declared(declared: Declaration | None, dtype: DType, context: Context) -> Range | None:
    if declared is None or (declared.low is None and declared.high is None):
        return None
    ends: list[Any] = [
        dtype.min if declared.low is None else declared.low,
        dtype.max if declared.high is None else declared.high,
    ]
    numbers = [
        _span(end, context)[side] if isinstance(end, sympy.Expr) else end for side, end in enumerate(ends)
    ]
    lo, hi = (min(max(number, dtype.min), dtype.max) for number in numbers)
    if dtype.is_float:
        return Range(dtype, min(lo, dtype.round(lo)), max(hi, dtype.round(hi)))
    is_symbolic = any(isinstance(end, sympy.Expr) for end in ends)
    return Range(dtype, math.ceil(lo), math.floor(hi), symbolic=(ends[0], ends[1]) if is_symbolic else None)


def _span(size: sizes.Size, context: Context) -> sizes.Span:
    return sizes.span_of(size, lambda symbol: context.options.dims.get(symbol.name, (0, sizes.MAX_SIZE)))


def _float_input(value: Value, source: Source, hints: Hints, context: Context) -> Fact:
    assert source.example is not None
    dtype, seen = value.dtype, seen_in(source.example)
    classes = axes_that_sum_to_one(source.example)
    verb = "hold exactly" if classes else "be all" if value.shape else "be"
    blank = special(value, 0, f"`{source.name}` can {verb} 0", classes)
    if (declared := _declared(source.declared, dtype, context)) is not None:
        reach = [abs(end) for end in (declared.min, declared.max) if abs(end) < dtype.max]
        scale = max([context.options.scale, *reach])
        ends = [
            special(value, end, f"`{source.name}` can be {{value}}")
            for end in (declared.min, declared.max)
            if end
        ]
        return Fact(declared, intersection(declared, Range(dtype, -scale, scale)), (blank, *ends))

    specials = [blank]
    scale = min(max(context.options.scale, float(highest(seen.magnitude))), dtype.max)
    if value.node in hints.logits and not (seen.whole or classes):
        likely = Range(dtype, -scale, scale)
    elif seen.min >= 0 and 0 < seen.max <= 1:
        likely = Range(dtype, 0, 1, whole=seen.whole)
        if not seen.whole:
            specials.append(special(value, 1, f"`{source.name}` can hold exactly 1", range(len(value.shape))))
        else:
            specials.append(special(value, 1, f"`{source.name}` can be all 1", classes))
    else:
        likely = Range(
            dtype, 0 if seen.min >= 0 < seen.max else -scale, 0 if seen.max <= 0 > seen.min else scale
        )

    nan = anywhere(seen.nan) or value.node in hints.tested_for_nan
    tested = value.node in hints.tested_for_inf
    proven = Range(dtype, dtype.min, dtype.max, nan=nan, pinf=seen.pinf | tested, ninf=seen.ninf | tested)
    fact = Fact(proven, likely.but(nan=nan, pinf=seen.pinf, ninf=seen.ninf), tuple(specials))
    if not nan:
        return fact
    value.alarm = Alarm(value, Flag(Hazard.NAN_INPUT, NO, 0), by_range=True)
    return replace(fact, taint=frozenset({value.alarm}))


def _integer_input(value: Value, source: Source, hints: Hints, context: Context) -> Fact:
    assert source.example is not None
    dtype, seen = value.dtype, seen_in(source.example)
    tables = [table for table in hints.tables.get(value.node, ()) if _is_known(table, context)]
    is_mask = dtype.kind == "bool" or (not tables and seen.min >= 0 and seen.max == 1)
    words = ("false", "true") if dtype.kind == "bool" else ("0", "1")
    specials: list[Special] = [
        special(value, each, f"`{source.name}` can be all {words[each]}") for each in range(1 + is_mask)
    ]
    proven = Range.finite(dtype)
    # A label that the program tests for or has ignored does occur, though it is no valid index.
    expected = {table.ignored for table in tables} | hints.markers.get(value.node, set())
    longest = max((_span(table.length, context)[1] for table in tables), default=math.inf)
    outside = {
        each for each in expected if each is not None and proven.contains(each) and not 0 <= each <= longest
    }
    if not tables or any(table.is_vocabulary and table.is_binding for table in tables):
        outside = set()
    for table in tables:
        if table.is_binding and not outside:
            length = _span(table.length, context)[1]
            proven = intersection(
                proven,
                _below(table, dtype, context).but(lo=max(-length, dtype.min) if table.negative_ok else 0),
            )
    if (declared := _declared(source.declared, dtype, context)) is not None:
        # A declared end stands even where it passes a table: that is a fault to report.
        assert source.declared is not None
        low, high = source.declared.low, source.declared.high
        lo, hi = proven.min if low is None else declared.min, proven.max if high is None else declared.max
        declared = declared.but(lo=min(lo, hi), hi=hi)
        specials += [
            special(value, end, f"`{source.name}` can be all {end}")
            for end in (low, high)
            if isinstance(end, int) and end
        ]
        reach = 1 << _LIKELY_INTEGER_BITS.get(dtype.name, 64)
        likely = declared.but(
            lo=declared.min if low is not None else min(hi, max(lo, 0)),
            hi=hi if high is not None else max(lo, min(hi, reach)),
        )
        return Fact(
            declared, likely, tuple(specials), is_unconstrained=(low is None or high is None) and not tables
        )
    if is_mask:
        return Fact(proven, Range(dtype, 0, 1), tuple(specials))
    if not tables:
        reach = min(dtype.max, 1 << _LIKELY_INTEGER_BITS.get(dtype.name, 64))
        likely = Range(dtype, min(seen.min, 0), max(reach, seen.max))
        return Fact(proven, likely, tuple(specials), is_unconstrained=True)

    shortest = min(tables, key=lambda table: _span(table.length, context)[1])
    likely = _below(replace(shortest, negative_ok=False), dtype, context)
    # A value outside the table is a marker, such as an ignored label.
    markers = {end for end in (seen.min, seen.max) if not likely.contains(end)}
    markers |= outside | {
        table.ignored for table in tables if table.ignored is not None and proven.contains(table.ignored)
    }
    specials += [special(value, marker, f"`{source.name}` can be all {marker}") for marker in sorted(markers)]
    if all(likely.contains(marker) for marker in markers):
        return Fact(proven, likely, tuple(specials))
    return Fact(
        proven,
        Range(dtype, min(0, *markers), max(likely.max, *markers)),
        tuple(specials),
        is_unconstrained=True,
    )


def _is_known(table: Table, context: Context) -> bool:
    return isinstance(table.length, int) or all(
        each.name in context.options.dims for each in table.length.free_symbols
    )


def _below(table: Table, dtype: DType, context: Context) -> Range:
    last = min(max(_span(table.length, context)[1] - 1, 0), dtype.max)
    symbolic = (
        None
        if isinstance(table.length, int)
        else (-table.length if table.negative_ok else 0, table.length - 1)
    )
    return Range(dtype, 0, last, symbolic=symbolic)
