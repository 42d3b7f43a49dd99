"""Matrix and vector products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import Array, greatest
from fxlint.domain.dtypes import FLOAT64
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import Span
from fxlint.ops.arithmetic import add, mul
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, as_range, promote
from fxlint.ops.estimates import or_zero, product, size_of, within
from fxlint.ops.table import model
from fxlint.ops.terms import Terms
from fxlint.ops.tf32 import as_factor, product_error
from fxlint.ops.traits import Trait


def matrix_terms(op: Call, a: Range, b: Range, operands: Span = (0, 1)) -> Terms:
    """The sums in `a @ b`, for matrices or batches of them."""
    length = op.span(a.shape[-1])
    a, b = as_factor(op, a), as_factor(op, b)
    if not (a.layout or b.layout):
        return Terms.of_products(op, a, b, length, operands)
    a, b = _under_cap(a, b)
    if a.layout[-1:] in ((), (1,)) and b.layout[-2:-1] in ((), (1,)):
        return Terms.of_products(op, a, b, length, operands)

    def contract(left: Array, right: Array) -> Array:
        left, right = np.atleast_2d(left), np.atleast_2d(right)
        if left.shape[-1] == right.shape[-2]:
            return left @ right * (length[1] // left.shape[-1])
        return left.sum(-1, keepdims=True) * right.sum(-2, keepdims=True)

    return Terms.contracted(op, a, b, contract, length[1], operands)


def _under_cap(a: Range, b: Range) -> tuple[Range, Range]:
    """The factors, merged just enough that their product's bounds stay under the cap."""
    rows, columns = (*a.layout[:-1], 1), (*b.layout[:-2], 1, *b.layout[-1:])
    excess = arrays.excess_axes(np.broadcast_shapes(rows, columns))
    if not excess:
        return a, b
    return (
        a.merged(axis for axis in excess if axis != -1 and -axis <= len(a.layout)),
        b.merged(axis for axis in excess if axis != -2 and -axis <= len(b.layout)),
    )


def _map_matrices(op: Call, a: Range, b: Range) -> None:
    batch = [(axis,) for axis in range(len(a.shape) - 2)]
    op.map_axes(a, [*batch, (len(batch),), None])
    op.map_axes(b, [*batch, None, (len(batch) + 1,)])


def _as_row(vector: Range) -> Range:
    return vector.but(shape=(1, *vector.shape))


def _as_column(vector: Range) -> Range:
    return vector.rearranged(lambda bound: bound[:, None]).but(shape=(*vector.shape, 1))


def _without_column(terms: Terms) -> Terms:
    return terms.moved(lambda bound: bound[..., 0])


def _result(
    op: Call,
    terms: Terms,
    a: Range,
    b: Range,
    addend: Range | None = None,
    beta: Operand = 1,
    alpha: Operand = 1,
    narrow_sums: bool = False,
) -> Range:
    """`beta * addend + alpha * terms`, where the terms are products of `a` and `b`."""
    if addend is not None:
        op.map_axes(addend, ((axis,) for axis in range(len(op.shape) - len(addend.shape), len(op.shape))))
    if _is(beta, 0):
        addend = None
    if op.dtype.kind == "complex":
        return _complex_result(op, terms.count, as_factor(op, a), as_factor(op, b), addend, beta, alpha)
    if not op.dtype.is_float:
        return _integer_result(op, terms, a, b, addend, beta, alpha)
    if not _is(alpha, 1):
        factor = promote(op, alpha)
        terms = terms.times(factor)
        # A kernel may also scale one of the factors first.
        larger = max(size_of(a), size_of(b))
        terms.peak = greatest(terms.peak, larger * size_of(factor))
        terms.leverage = greatest(terms.leverage, larger)
    if addend is not None:
        scaled = Terms.of(op, addend)
        terms = terms.plus(op, scaled if _is(beta, 1) else scaled.times(promote(op, beta)))
    return terms.rounded(op, narrow_sums=narrow_sums)


def _is(number: Operand, value: int) -> bool:
    return not isinstance(number, Range) and number == value


def _complex_result(
    op: Call, count: int, a: Range, b: Range, addend: Range | None, beta: Operand, alpha: Operand
) -> Range:
    # Each part of a complex product is a sum of two real ones.
    unscaled = product(2 * count, size_of(a), size_of(b))
    size = unscaled if _is(alpha, 1) else product(2, unscaled, size_of(as_range(alpha)))
    size = size + product(2, size_of(addend, 0), size_of(as_range(beta)))
    peak = greatest(2 * unscaled, 2 * size, 2 * max(size_of(a), size_of(b)))
    return within(op, size, a, b, addend, as_range(alpha), as_range(beta), count=2 * count, peak=peak)


def _integer_result(
    op: Call, terms: Terms, a: Range, b: Range, addend: Range | None, beta: Operand, alpha: Operand
) -> Range:
    if arrays.everywhere(terms.mass < FLOAT64.exact_integers):
        lo = arrays.integers(terms.gain_lo - terms.loss_hi)
        hi = arrays.integers(terms.gain_hi - terms.loss_lo)
    else:
        corners = [terms.count * x * y for x in (a.min, a.max) for y in (b.min, b.max)]
        lo, hi = min(0, *corners), max(0, *corners)
    if addend is None and _is(alpha, 1):
        return op.integers(lo, hi)
    inner = op.step()
    total = mul(inner, inner.integers(lo, hi), promote(op, alpha))
    return total if addend is None else add(op, total, addend, beta)


@model(
    "mm", "bmm", "_int_mm", "hspmm", "_sparse_sparse_matmul", Trait.CONTRACTION, factors=(0, 1), complex=True
)
def mm(op: Call, a: Range, b: Range, out_dtype: Any = None) -> Range:
    _map_matrices(op, a, b)
    return _result(op, matrix_terms(op, a, b), a, b)


@model("addmm", "baddbmm", "_sparse_addmm", "sspaddmm", Trait.CONTRACTION, factors=(1, 2), complex=True)
def addmm(
    op: Call,
    addend: Range,
    a: Range,
    b: Range,
    out_dtype: Any = None,
    *,
    beta: Operand = 1,
    alpha: Operand = 1,
) -> Range:
    _map_matrices(op, a, b)
    return _result(op, matrix_terms(op, a, b, (1, 2)), a, b, addend, beta, alpha)


@model("sparse_sampled_addmm", factors=(1, 2), complex=True)
def sampled_addmm(
    op: Call, pattern: Range, a: Range, b: Range, *, beta: Operand = 1, alpha: Operand = 1
) -> Range:
    return or_zero(addmm(op, pattern, a, b, beta=beta, alpha=alpha))


@model("_sparse_mm_reduce_impl", factors=(0, 1))
def sparse_mm_reduce(op: Call, a: Range, b: Range, reduce: str) -> list[Range]:
    _map_matrices(op, a, b)
    length = op.span(a.shape[-1])[1]
    terms = Terms.of_products(op, a.merged(), b.merged([0]), (0, length if reduce in ("sum", "mean") else 1))
    if reduce == "mean":
        terms = terms.times(Range.exactly(FLOAT64, 1 / max(length, 1)))
    # A row of nothing but NaN or infinities can leave the value that an extreme starts from.
    result = terms.rounded(op) if a.is_finite and b.is_finite else Range.anything(op.dtype)
    return [result, *(Range.anything(each.dtype) for each in op.results[1:] if each)]


@model("addbmm", factors=(1, 2), complex=True)
def addbmm(op: Call, addend: Range, a: Range, b: Range, *, beta: Operand = 1, alpha: Operand = 1) -> Range:
    op.map_axes(a, [None, (0,), None])
    op.map_axes(b, [None, None, (1,)])
    rows = as_factor(op, a).merged([0, 2]).rearranged(lambda bound: bound[0])
    columns = as_factor(op, b).merged([0, 1]).rearranged(lambda bound: bound[0])
    terms = Terms.of_products(op, rows, columns, op.count(a, [0, 2]), (1, 2))
    return _result(op, terms, a, b, addend, beta, alpha, narrow_sums=True)


def _vector_terms(op: Call, matrix: Range, vector: Range, operands: Span) -> Terms:
    op.map_axes(matrix, [(0,), None])
    op.map_axes(vector, [None])
    return _without_column(matrix_terms(op, matrix, _as_column(vector), operands))


@model("mv", Trait.CONTRACTION, factors=(0, 1), complex=True)
def mv(op: Call, matrix: Range, vector: Range) -> Range:
    return _result(op, _vector_terms(op, matrix, vector, (0, 1)), matrix, vector)


@model("addmv", Trait.CONTRACTION, factors=(1, 2), complex=True)
def addmv(
    op: Call, addend: Range, matrix: Range, vector: Range, *, beta: Operand = 1, alpha: Operand = 1
) -> Range:
    return _result(op, _vector_terms(op, matrix, vector, (1, 2)), matrix, vector, addend, beta, alpha)


@model("dot", "vdot", Trait.TOTAL, Trait.CONTRACTION, factors=(0, 1), complex=True)
def dot(op: Call, a: Range, b: Range) -> Range:
    op.map_axes(a, [None])
    op.map_axes(b, [None])
    terms = matrix_terms(op, _as_row(a), _as_column(b))
    return _result(op, terms.moved(lambda bound: bound.flat[0]), a, b)


@model("_grouped_mm", factors=(0, 1))
def grouped_mm(
    op: Call,
    a: Range,
    b: Range,
    offsets: Range | None = None,
    bias: Range | None = None,
    out_dtype: Any = None,
) -> Range:
    """The rows past the last offset are never written. Programs drop them, and so does this model."""
    longest = op.span(a.shape[-1])[1]
    terms = Terms.of_products(op, as_factor(op, a.merged()), as_factor(op, b.merged()), (0, longest))
    return terms.plus(op, bias and bias.merged()).rounded(op)


@model("_trilinear", factors=(0, 1, 2))
def trilinear(
    op: Call,
    a: Range,
    b: Range,
    c: Range,
    expand_a: Sequence[int],
    expand_b: Sequence[int],
    expand_c: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int = 1,
) -> Range:
    rank = len(a.shape) + len(expand_a)
    longest = [0] * rank
    for x, added in ((a, expand_a), (b, expand_b), (c, expand_c)):
        axes = [axis for axis in range(rank) if axis not in {each % rank for each in added}]
        for axis, length in zip(axes, x.shape, strict=True):
            longest[axis] = max(longest[axis], op.span(length)[1])
    count = math.prod(max(longest[axis], 1) for axis in summed)
    if not op.dtype.is_float:
        size = count * math.prod(int(arrays.highest(x.magnitude)) for x in (a, b, c))
        return op.integers(-size, size)
    partial = product(count, size_of(a), size_of(b))
    size = product(partial, size_of(c), (1 + product_error(op)) ** 2)
    return within(
        op, size, a, b, c, count=count, peak=greatest(partial, count * size_of(c)), narrow_sums=True
    )


@model("linalg_cross", complex=True)
def cross(op: Call, a: Range, b: Range, *, dim: int = -1) -> Range:
    op.mixes(a, dim)
    op.mixes(b, dim)
    if not op.dtype.is_float:
        size = 2 * int(arrays.highest(a.magnitude)) * int(arrays.highest(b.magnitude))
        return op.integers(-size, size)
    op.propose(0, "the cross product of parallel vectors is 0")
    size = product(4 if op.dtype.kind == "complex" else 2, size_of(a), size_of(b))
    return within(op, size, a, b, narrow_sums=True)
