"""Factorisations, inverses and solvers.

Whether a matrix is near singular does not show in the range of its entries. So nothing is proven of
what divides by one, and ordinarily the result is taken to be about as large as the arguments.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fxlint.domain.arrays import anywhere, everywhere
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.ops.call import Call
from fxlint.ops.estimates import any_nonfinite, mixes_last, output, product, size_of, within
from fxlint.ops.evaluation import ranges_in
from fxlint.ops.table import model
from fxlint.ops.traits import Trait


def _side(op: Call, a: Range) -> int:
    """The longer side of a matrix."""
    return max(op.span(length)[1] for length in a.shape[-2:])


def _norm(op: Call, a: Range) -> Any:
    """A bound on the Frobenius norm, and so on every singular value and eigenvalue."""
    parts = 2 if a.dtype.kind == "complex" else 1
    return product(math.sqrt(parts * op.count(a, [-2, -1])[1]), size_of(a))


def _stable(op: Call, position: int, size: Any, a: Range, signed: bool = True) -> Range:
    """A result of an orthogonal method, whose error is a small multiple of its size."""
    side = _side(op, a)
    # Complex kernels take the reciprocal of a column's norm, which may be subnormal.
    wild, peak = op.proving and a.dtype.kind == "complex", 4 * side * _norm(op, a)
    return within(output(op, position), size, a, count=32 * side * side, peak=peak, wild=wild, signed=signed)


def _unproven(op: Call, a: Range, *sources: Range, size: Any = None) -> list[Range | None]:
    """Every result of an op on `a`: floats of an ordinary size, and pivots, ranks and error codes."""
    if size is None:
        size = max(size_of(x) for x in (a, *sources, None))
    if op.proving and not op.flags:
        # A subnormal pivot is inverted, and what each step of an elimination adds is multiplied by the next.
        op.flag(Hazard.OVERFLOW, True, limit=op.dtype.max)
    results: list[Range | None] = []
    for position, result in enumerate(op.results):
        if result is None:
            results.append(None)
        elif not result.dtype.is_float:
            # The pivots of a symmetric factorisation are negative for blocks of two.
            side = _side(op, a)
            results.append(Range(result.dtype, -side if "ldl" in op.name else 0, min(side, result.dtype.max)))
        elif op.proving:
            results.append(Range.anything(result.dtype))
        else:
            results.append(within(output(op, position), size, a, *sources))
    return results


def _flag_singular(op: Call, a: Range, hazard: Hazard, operand: int = 0, raises: bool = False) -> bool:
    """Flag that a matrix may be singular. Only one of nothing but zeros is known to be."""
    is_zero = anywhere(a.merged([-2, -1]).is_only(0))
    op.flag(hazard, op.proving or is_zero, is_zero, operand, raises=raises)
    return is_zero


@model("_linalg_check_errors")
def check_errors(op: Call, *_: Any, **__: Any) -> list[Range]:
    """It has no result, and the op whose error code it reads has flagged what makes it raise."""
    return []


@model("_linalg_svd", Trait.FACTORIZATION, complex=True)
def svd(op: Call, a: Range, *_: Any, **__: Any) -> list[Range]:
    return [_stable(op, 0, 1.0, a), _stable(op, 1, _norm(op, a), a, signed=False), _stable(op, 2, 1.0, a)]


@model("_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_eigvals", Trait.FACTORIZATION, complex=True)
def eigenvalues(op: Call, a: Range, *_: Any) -> list[Range]:
    return [
        _stable(op, position, size, a) for position, size in enumerate((_norm(op, a), 1.0)[: len(op.results)])
    ]


@model("linalg_qr", Trait.FACTORIZATION, complex=True)
def qr(op: Call, a: Range, mode: str = "reduced") -> list[Range]:
    return [_stable(op, 0, 1.0, a), _stable(op, 1, _norm(op, a), a)]


@model("geqrf", Trait.FACTORIZATION, complex=True)
def reflectors(op: Call, a: Range) -> list[Range]:
    return [_stable(op, 0, max(_norm(op, a), 1.0), a), _stable(op, 1, 2.0, a)]


@model("linalg_householder_product", Trait.FACTORIZATION, complex=True)
def product_of_reflectors(op: Call, a: Range, scales: Range) -> list[Range | None]:
    """It is orthogonal only if the arguments come from `geqrf`."""
    return _unproven(op, a, scales, size=1.0)


@model(
    "ormqr",
    "linalg_lu",
    "linalg_lu_factor_ex",
    "linalg_ldl_factor_ex",
    "linalg_pinv",
    "linalg_matrix_exp",
    Trait.FACTORIZATION,
    complex=True,
)
def without_singular_point(op: Call, a: Range, *args: Any, **kwargs: Any) -> list[Range | None]:
    results = _unproven(op, a, *ranges_in(args))
    if op.name == "linalg_lu":
        results[0] = Range(op.dtype, 0, 1, whole=True)
    return results


@model("lu_unpack", complex=True)
def lu_unpack(op: Call, factors: Range, pivots: Range, *_: Any) -> list[Range]:
    entries = factors.merged()
    triangle = entries.but(lo=min(entries.lo, 0.0), hi=max(entries.hi, 1.0), nonzero=False)
    return [Range(op.dtype, 0, 1, whole=True), triangle, triangle]


@model("linalg_cholesky_ex", "cholesky", Trait.FACTORIZATION, Trait.NEEDS_FULL_RANK, complex=True)
def cholesky(op: Call, a: Range, *_: Any, **__: Any) -> list[Range | None]:
    never_definite = everywhere(a.top <= 0)
    op.flag(Hazard.OUT_OF_DOMAIN, op.proving or never_definite, never_definite, raises=True, limit=0)
    mixes_last(op, a, 2)
    return _unproven(op, a, size=np.sqrt(size_of(a)))


@model("linalg_inv_ex", Trait.FACTORIZATION, Trait.NEEDS_FULL_RANK, complex=True)
@model("cholesky_inverse", Trait.FACTORIZATION, complex=True)
def inverse(op: Call, a: Range, *_: Any, **__: Any) -> list[Range | None]:
    _flag_singular(op, a, Hazard.ZERO_DIVISOR, raises=True)
    mixes_last(op, a, 2)
    return _unproven(op, a)


@model("_linalg_solve_ex", Trait.FACTORIZATION, Trait.NEEDS_FULL_RANK, complex=True)
@model("linalg_lu_solve", "linalg_ldl_solve", "linalg_solve_triangular", Trait.FACTORIZATION, complex=True)
def solve(op: Call, a: Range, *others: Range, unitriangular: bool = False, **_: Any) -> list[Range | None]:
    if not unitriangular:
        _flag_singular(op, a, Hazard.ZERO_DIVISOR, raises=op.name == "_linalg_solve_ex")
    return _unproven(op, a, others[-1])


@model("triangular_solve", "cholesky_solve", "_cholesky_solve_helper", Trait.FACTORIZATION, complex=True)
def solve_with_matrix_last(op: Call, b: Range, a: Range, *options: bool) -> list[Range | None]:
    if not any(options[2:]):
        _flag_singular(op, a, Hazard.ZERO_DIVISOR, operand=1)
    return _unproven(op, a, b)


@model("linalg_lstsq", Trait.FACTORIZATION, complex=True)
def least_squares(op: Call, a: Range, b: Range, *_: Any, **__: Any) -> list[Range | None]:
    op.flag(Hazard.ZERO_DIVISOR, op.proving)
    results = _unproven(op, a, b)
    if not op.proving:
        results[1] = within(output(op, 1), product(_side(op, a), size_of(b) ** 2), a, b, signed=False)
        results[3] = _stable(op, 3, _norm(op, a), a, signed=False)
    return results


@model("_linalg_det", Trait.FACTORIZATION, complex=True)
def determinant(op: Call, a: Range) -> list[Range | None]:
    results = _unproven(op, a)
    if not op.proving:
        # Hadamard's bound, which ordinary matrices stay far below once they have a few rows.
        side = _side(op, a)
        bound = (_norm(op, a) / math.sqrt(max(side, 1))) ** side
        results[0] = within(op, min(bound, op.dtype.max**0.25), a)
    return results


@model("_linalg_slogdet", Trait.FACTORIZATION, Trait.NEEDS_FULL_RANK, complex=True)
def log_determinant(op: Call, a: Range) -> list[Range | None]:
    is_zero = _flag_singular(op, a, Hazard.POLE)
    results = _unproven(op, a)
    if not op.proving:
        side, nan = _side(op, a), any_nonfinite(a)
        size = side * math.log(2 + _norm(op, a))
        results[0] = op.floats(-1.0, 1.0, nan=nan)
        results[1] = output(op, 1).floats(-size, size, nan=nan, ninf=is_zero)
    return results
