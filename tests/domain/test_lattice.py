"""The lattice laws of ranges: for every range of a tiny type, and for random ones of real types."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxlint.domain.arrays import anywhere, everywhere
from fxlint.domain.dtypes import BOOL, FLOAT16, FLOAT32, INT64, PYTHON_INT, DType, dtype_named
from fxlint.domain.ranges import (
    INF,
    Range,
    intersection,
    intersection_or_nearest,
    is_within,
    overlap,
    union,
)
from fxlint.domain.sizes import size_symbol
from tests.ops.harness import run_model

INT2 = DType("int2", "int", -2, 1)
TINY_FLOAT = DType("tiny", "float", -1.0, 1.0, digits=2, min_exponent=0)
"""It holds -1, -0.5, 0, 0.5 and 1."""
TINY_VALUES = {BOOL: [0, 1], INT2: [-2, -1, 0, 1], TINY_FLOAT: [-1.0, -0.5, 0.0, 0.5, 1.0]}
NON_FINITE = [math.nan, math.inf, -math.inf]
POSITIONS = 2


def holds(r, value):
    """At each position, whether a value is in a range. This is what the fields mean, read directly."""
    if not math.isfinite(value):
        inside = r.nan if math.isnan(value) else r.pinf if value > 0 else r.ninf
    else:
        is_excluded = (r.nonzero and value == 0) or (r.whole and value != int(value))
        inside = (r.lo <= value) & (r.hi >= value) & (not is_excluded)
    return np.broadcast_to(inside, POSITIONS)


def members(r, values):
    return {(index, at) for index, value in enumerate(values) for at in np.flatnonzero(holds(r, value))}


def same(a, b):
    return is_within(a, b) and is_within(b, a)


def assert_laws_of_one(a):
    empty, anything = Range.empty(a.dtype), Range.anything(a.dtype)
    assert is_within(empty, a)
    assert is_within(a, anything)
    for identical in (union(a, a), intersection(a, a), union(a, empty), intersection(a, anything)):
        assert same(identical, a)
    assert intersection(a, empty).is_empty
    assert not anywhere(overlap(a, empty))
    assert same(union(a, anything), anything)


def assert_laws_of_two(a, b, values):
    either, both = union(a, b), intersection(a, b)
    assert same(either, union(b, a))
    assert same(both, intersection(b, a))
    assert same(union(a, both), a)
    assert same(intersection(a, either), a)
    assert is_within(both, a)
    assert is_within(a, either)
    assert is_within(a, b) == same(either, b) == same(both, a)
    assert everywhere(overlap(a, b) == both.has_value)

    in_a, in_b = members(a, values), members(b, values)
    assert members(either, values) >= in_a | in_b
    assert members(both, values) == in_a & in_b
    assert in_a <= in_b or not is_within(a, b)

    stand_in = intersection_or_nearest(a, b)
    assert is_within(both, stand_in)
    assert a.dtype.is_float or everywhere(overlap(stand_in, stand_in))


def assert_laws_of_three(a, b, c):
    assert same(union(union(a, b), c), union(a, union(b, c)))
    assert same(intersection(intersection(a, b), c), intersection(a, intersection(b, c)))
    assert is_within(union(a, b), c) == (is_within(a, c) and is_within(b, c))
    assert is_within(a, intersection(b, c)) == (is_within(a, b) and is_within(a, c))


def is_tight(lo, hi, nonzero, whole):
    """Whether both bounds are values of the range."""
    return all((end != 0 or not nonzero) and (end == int(end) or not whole) for end in (lo, hi))


def every_range(dtype, nans=(False,)):
    ends = itertools.combinations_with_replacement(TINY_VALUES[dtype], 2)
    choices = itertools.product(ends, (False, True), {True, not dtype.is_float})
    finite = [
        Range(dtype, lo, hi, nonzero=nonzero, whole=whole)
        for (lo, hi), nonzero, whole in choices
        if is_tight(lo, hi, nonzero, whole) and (lo < 0 < hi or not nonzero)
    ]
    return [each.but(nan=nan) for each in (Range.empty(dtype), *finite) for nan in nans]


def every_range_by_position(dtype):
    plain = [each for each in every_range(dtype) if not each.nonzero]
    return [
        Range(dtype, np.array([a.lo, b.lo]), np.array([a.hi, b.hi]), shape=(POSITIONS,))
        for a, b in itertools.product(plain, repeat=2)
    ]


TINY = {
    "bool": every_range(BOOL),
    "int2": every_range(INT2),
    "float": every_range(TINY_FLOAT),
    "bool by position": every_range_by_position(BOOL),
}
LARGER = {"float with NaN": every_range(TINY_FLOAT, nans=(False, True))}


@pytest.mark.parametrize("kind", TINY | LARGER)
def test_every_pair_of_a_tiny_type(kind):
    ranges = (TINY | LARGER)[kind]
    values = TINY_VALUES[ranges[0].dtype] + NON_FINITE
    for a in ranges:
        assert_laws_of_one(a)
        assert a.is_empty == (not members(a, values))
        for b in ranges:
            assert_laws_of_two(a, b, values)
            in_a, in_b = members(a, values), members(b, values)
            assert anywhere(overlap(a, b)) == bool(in_a & in_b)
            assert a.dtype.is_float or is_within(a, b) == (in_a <= in_b)


@pytest.mark.parametrize("kind", TINY)
def test_every_triple_of_a_tiny_type(kind):
    for a, b, c in itertools.product(TINY[kind], repeat=3):
        assert_laws_of_three(a, b, c)


def values_of(dtype):
    """Any value, and often one of the few at which bounds meet or change their meaning."""
    edges = st.sampled_from([dtype.min, -2, -1, -dtype.smallest, 0, dtype.smallest, 1, 2, dtype.max])
    if not dtype.is_float:
        return edges | st.integers(dtype.min, dtype.max)
    return edges | st.floats(allow_nan=False, allow_infinity=False, width=16 if dtype is FLOAT16 else 32)


@st.composite
def ranges_of(draw, dtype):
    nonzero, whole = draw(st.booleans()), draw(st.booleans())
    values = values_of(dtype).map(np.trunc) if whole and dtype.is_float else values_of(dtype)
    values = values.map(lambda value: value or 1) if nonzero else values
    empty = Range.empty(dtype)
    spans = st.tuples(values, values).map(sorted)
    flag = st.booleans() if dtype.is_float else st.just(False)
    position = st.tuples(spans | spans | st.just((empty.lo, empty.hi)), flag, flag, flag)
    rows = [(*span, *flags) for span, *flags in draw(st.lists(position, min_size=1, max_size=POSITIONS))]
    lo, hi, nan, pinf, ninf = (np.array(column) for column in zip(*rows, strict=True))
    return Range(
        dtype, lo, hi, nan=nan, pinf=pinf, ninf=ninf, nonzero=nonzero, whole=whole, shape=(POSITIONS,)
    )


@pytest.mark.parametrize("dtype", [INT64, FLOAT16, FLOAT32], ids=str)
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_random_ranges_of_a_real_type(dtype, data):
    a, b, c = (data.draw(ranges_of(dtype)) for _ in range(3))
    ends = [end for r in (a, b) for bound in (r.lo, r.hi) for end in np.ravel(bound).tolist()]
    assert_laws_of_one(a)
    assert_laws_of_two(a, b, [*ends, 0, data.draw(values_of(dtype)), *NON_FINITE])
    assert_laws_of_three(a, b, c)


@pytest.mark.parametrize("dtype", [INT64, dtype_named("uint8"), dtype_named("uint64"), PYTHON_INT], ids=str)
def test_integers_that_share_nothing_are_empty_at_that_position(dtype):
    low, high = Range(dtype, 0, 1), Range(dtype, 5, 9)
    assert intersection(low, high).is_empty
    assert intersection(high, low).is_empty
    both = intersection(Range(dtype, 0, np.array([1, 7]), shape=(2,)), high)
    assert both.has_value.tolist() == [False, True]
    assert (both.min, both.max) == (5, 7)
    assert same(union(both, high), high)
    assert same(both, Range(dtype, 5, 7).only_where(np.array([False, True])))


def test_the_empty_range_leaves_symbolic_bounds_as_they_are():
    index = Range(INT64, 0, 99, symbolic=(0, size_symbol("N") - 1))
    assert union(index, Range.empty(INT64)).symbolic == index.symbolic
    assert union(Range.empty(INT64), index).symbolic == index.symbolic


def test_whole_numbers_miss_a_range_between_them():
    assert not overlap(Range(FLOAT32, 0, 9, whole=True), Range(FLOAT32, 0.25, 0.75))
    assert union(Range(FLOAT32, 0, 9, whole=True), Range(FLOAT32, INF, -INF, nan=True)).whole


@pytest.mark.parametrize(
    ("a", "b", "nearest"),
    [
        (Range(INT64, 0, 1), Range(INT64, 5, 9), 1),
        (Range(INT64, 5, 9), Range(INT64, 0, 1), 5),
        (Range(INT64, -9, 9, nonzero=True), Range(INT64, 0, 0), 1),
        (Range(INT64, 0, 0), Range(INT64, -9, 9, nonzero=True), 0),
        (Range.empty(INT64), Range(INT64, 5, 9), 5),
    ],
)
def test_the_stand_in_keeps_to_the_first_range(a, b, nearest):
    assert intersection_or_nearest(a, b).value == nearest


@pytest.mark.parametrize("has_value", [[False, True], [False, False]])
def test_an_op_model_does_not_read_crossed_bounds_as_numbers(has_value):
    x = Range(INT64, 2, 3, shape=(2,)).only_where(np.array(has_value))
    call, (product,) = run_model(torch.ops.aten.mul.Tensor, (x, x), {}, [torch.zeros(2, dtype=torch.int64)])
    assert not call.flags
    assert product.max == (9 if any(has_value) else 0)
    assert call.axis_maps[id(x)] == ((0,),)
