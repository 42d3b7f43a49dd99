"""Sums of products, as in a matrix product, a convolution or an interpolation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import NO, YES, Array, anywhere, everywhere, floats, greatest, least, pick
from fxlint.domain.dtypes import BFLOAT16, FLOAT64
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import INF, Range, aligned
from fxlint.domain.sizes import Span
from fxlint.ops.call import Call

Contraction = Callable[[Array, Array], Array]
"""Sums the products of two arrays of bounds as the op does those of its operands."""

ONCE = (1, 1)
_ZERO = np.float64(0)
_ONE = Range.exactly(FLOAT64, 1.0)


@dataclass(slots=True)
class Terms:
    """A sum before it is rounded, with the totals of its positive and of its negative terms apart.

    Rounding errors grow with those totals, not with their difference. Apart, they also show that a
    sum of terms of one sign keeps it.
    """

    gain_lo: Array
    gain_hi: Array
    loss_lo: Array
    loss_hi: Array
    count: int
    whole: bool = False
    finite: Array = YES
    nan: Array = NO
    pinf: Array = NO
    ninf: Array = NO
    peak: Array = _ZERO
    """The largest value that a kernel may hold on the way, if that is not a partial sum."""
    leverage: Array = _ZERO
    """The most by which a value that underflowed on the way may then be multiplied."""

    @staticmethod
    def of(op: Call, x: Range, count: Span = ONCE) -> Terms:
        """At each position, some number of terms that each lie in `x`."""
        if count == ONCE:
            lo, hi = _ends(op, x)
            return Terms(*_split(lo, hi), 1, x.whole, x.has_finite, x.nan, x.pinf, x.ninf)
        return Terms.of_products(op, x, _ONE, count)

    @staticmethod
    def of_products(op: Call, a: Range, b: Range, count: Span = ONCE, operands: Span = (0, 1)) -> Terms:
        """At each position, some number of products of a value in `a` and one in `b`."""
        a, b = aligned(a, b)
        (a_lo, a_hi), (b_lo, b_hi) = _ends(op, a), _ends(op, b)
        corners = a_lo * b_lo, a_lo * b_hi, a_hi * b_lo, a_hi * b_hi
        gain_lo, gain_hi, loss_lo, loss_hi = _split(least(*corners), greatest(*corners))
        fewest, most = count
        terms = Terms(
            gain_lo * fewest if fewest else _ZERO, gain_hi * most if most else _ZERO,
            loss_lo * fewest if fewest else _ZERO, loss_hi * most if most else _ZERO,
            most, a.whole and b.whole,
        )  # fmt: skip
        if most and not (a.is_finite and b.is_finite):
            terms._add_nonfinite(op, a, b, lambda x, y: x & y, fewest > 0, operands)
        return terms

    @staticmethod
    def contracted(op: Call, a: Range, b: Range, contract: Contraction, count: int, operands: Span) -> Terms:
        """Sums of up to `count` products whose factors vary along the summed axes."""
        (a_lo, a_hi), (b_lo, b_hi) = _ends(op, a), _ends(op, b)
        a_up_lo, a_up_hi, a_down_lo, a_down_hi = _split(a_lo, a_hi)
        b_up_lo, b_up_hi, b_down_lo, b_down_hi = _split(b_lo, b_hi)

        def summed(x: Array, y: Array) -> Array:
            return contract(floats(x), floats(y)) if anywhere(x) and anywhere(y) else _ZERO

        terms = Terms(
            summed(a_up_lo, b_up_lo) + summed(a_down_lo, b_down_lo),
            summed(a_up_hi, b_up_hi) + summed(a_down_hi, b_down_hi),
            summed(a_up_lo, b_down_lo) + summed(a_down_lo, b_up_lo),
            summed(a_up_hi, b_down_hi) + summed(a_down_hi, b_up_hi),
            count, a.whole and b.whole,
        )  # fmt: skip
        if anywhere((a_lo < 0) & (a_hi > 0)) and anywhere((b_lo < 0) & (b_hi > 0)):
            # A product of two factors of either sign was counted twice.
            mass = summed(greatest(a_up_hi, a_down_hi), greatest(b_up_hi, b_down_hi))
            terms.gain_hi, terms.loss_hi = least(terms.gain_hi, mass), least(terms.loss_hi, mass)
        if not (a.is_finite and b.is_finite):
            terms._add_nonfinite(op, a, b, lambda x, y: summed(x, y) > 0, True, operands)
        return terms

    def _add_nonfinite(
        self, op: Call, a: Range, b: Range, meet: Contraction, has_terms: bool, operands: Span
    ) -> None:
        """Fill in the flags. `meet` tells where a flag of `a` and one of `b` hold for the same term."""
        self.pinf = meet(a.pinf, b.has_positive) | meet(a.ninf, b.has_negative)
        self.pinf = self.pinf | meet(a.has_positive, b.pinf) | meet(a.has_negative, b.ninf)
        self.ninf = meet(a.pinf, b.has_negative) | meet(a.ninf, b.has_positive)
        self.ninf = self.ninf | meet(a.has_negative, b.pinf) | meet(a.has_positive, b.ninf)
        invalid = (
            meet(a.inf, b.has_zero) | meet(a.has_zero, b.inf) | (self.pinf & self.ninf & (self.count > 1))
        )
        self.nan = meet(a.nan, YES) | meet(YES, b.nan) | invalid
        certain = (meet(~a.has_finite, b.is_only(0)) | meet(a.is_only(0), ~b.has_finite)) & has_terms
        op.flag(Hazard.INVALID, invalid, certain, operands[0] if anywhere(a.inf) else operands[1])
        if op.proving:
            # Some kernels skip factors of 0, and others pad or flush a factor to 0.
            self.nan = self.nan | ((self.pinf | self.ninf) & (self.count > 1 or op.dtype is BFLOAT16))
        elif has_terms:
            self.finite = ~(meet(~a.has_finite, YES) | meet(YES, ~b.has_finite))
            spoilt = certain | meet(a.is_only(np.nan), YES) | meet(YES, b.is_only(np.nan))
            self.pinf, self.ninf = self.pinf & ~spoilt, self.ninf & ~spoilt

    @property
    def mass(self) -> Array:
        """A bound on the magnitude of every partial sum."""
        return greatest(self.gain_hi, self.loss_hi)

    def moved(self, move: Callable[[Array], Array]) -> Terms:
        """The same sums at other positions."""
        arrays_by_name = {name: value for name in _MERGES if arrays.varies(value := getattr(self, name))}
        return replace(self, **{name: move(value) for name, value in arrays_by_name.items()})

    def merged(self, axes: tuple[int, ...]) -> Terms:
        """Forget how the sums vary along some axes, counted from the right."""
        changes = {
            name: merge(value, axis=tuple(axis for axis in axes if -axis <= value.ndim), keepdims=True)
            for name, merge in _MERGES.items()
            if arrays.varies(value := getattr(self, name))
        }
        return replace(self, **changes)

    def times(self, factor: Range) -> Terms:
        """The sums scaled by one number, before or after they are added up."""
        if not factor.is_finite:
            return Terms(_ZERO, INF, _ZERO, INF, self.count, nan=YES, pinf=YES, ninf=YES)
        up_lo, up_hi, down_lo, down_hi = _split(floats(factor.min), floats(factor.max))

        # A least total that has overflowed here may come back into range.
        gain_lo, loss_lo = least(self.gain_lo, FLOAT64.max), least(self.loss_lo, FLOAT64.max)

        def scaled(total: Array, by: Array) -> Array:
            return total * by if by else _ZERO

        return Terms(
            scaled(gain_lo, up_lo) + scaled(loss_lo, down_lo),
            scaled(self.gain_hi, up_hi) + scaled(self.loss_hi, down_hi),
            scaled(loss_lo, up_lo) + scaled(gain_lo, down_lo),
            scaled(self.loss_hi, up_hi) + scaled(self.gain_hi, down_hi),
            self.count, self.whole and factor.whole, self.finite | factor.has_zero,
            self.nan | ((self.pinf | self.ninf) & factor.has_zero),
            (self.pinf & (up_hi > 0)) | (self.ninf & (down_hi > 0)),
            (self.ninf & (up_hi > 0)) | (self.pinf & (down_hi > 0)),
            greatest(self.peak, self.mass), greatest(self.leverage, up_hi, down_hi),
        )  # fmt: skip

    def plus(self, op: Call, other: Terms | Range | None, operand: int = 0) -> Terms:
        if other is None:
            return self
        a, b = self, Terms.of(op, other) if isinstance(other, Range) else other
        if (ours := a._shapes) and (theirs := b._shapes):
            excess = arrays.excess_axes(np.broadcast_shapes(*ours, *theirs))
            a, b = a.merged(excess), b.merged(excess)
        invalid = (a.pinf & b.ninf) | (a.ninf & b.pinf)
        finite = a.finite & b.finite
        pinf = (a.pinf & (b.finite | b.pinf)) | (b.pinf & a.finite)
        ninf = (a.ninf & (b.finite | b.ninf)) | (b.ninf & a.finite)
        if anywhere(invalid):
            op.flag(Hazard.INVALID, invalid, ~(finite | pinf | ninf), operand)
        return Terms(
            a.gain_lo + b.gain_lo, a.gain_hi + b.gain_hi, a.loss_lo + b.loss_lo, a.loss_hi + b.loss_hi,
            a.count + b.count, a.whole and b.whole, finite, a.nan | b.nan | invalid, pinf, ninf,
            greatest(a.peak, b.peak), greatest(a.leverage, b.leverage),
        )  # fmt: skip

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [value.shape for name in _MERGES if arrays.varies(value := getattr(self, name))]

    def rounded(
        self, op: Call, *, narrow_sums: bool = False, slack: float = 0.0, error: Array = 0.0
    ) -> Range:
        """The result in the call's dtype.

        With `narrow_sums`, a 16-bit kernel may keep every partial sum in 16 bits. `slack` is a further
        relative error in each term, and `error` an absolute one in the result.
        """
        dtype = op.dtype
        totals = self.gain_lo, self.gain_hi, self.loss_lo, self.loss_hi
        nan, pinf, ninf = self.nan, self.pinf, self.ninf
        if op.proving:
            exact_up_to = min(dtype.exact_integers, 1 / slack) if slack else dtype.exact_integers
            if not (self.whole and everywhere(greatest(self.mass, self.peak) <= exact_up_to)):
                totals = self._widened(op, narrow_sums, slack)
            if op.may_overflow or dtype.is_narrow:
                over, under, spills = self._overflows(op, totals[1], totals[3], narrow_sums)
                pinf, ninf = pinf | over | spills, ninf | under | spills
                nan = nan | (((over & ninf) | (under & pinf)) & (self.count > 1)) | spills
        gain_lo, gain_hi, loss_lo, loss_hi = totals
        lo, hi = pick(self.finite, gain_lo - loss_hi, INF), pick(self.finite, gain_hi - loss_lo, -INF)
        return op.floats(lo, hi, nan=nan, pinf=pinf, ninf=ninf, whole=self.whole, error=error)

    def _widened(self, op: Call, narrow_sums: bool, slack: float) -> tuple[Array, Array, Array, Array]:
        # n half-ulps of the mass bound the error of n terms in any order (Jeannerod and Rump). The
        # other halves cover the arithmetic here.
        dtype, steps = op.dtype, self.count + 4
        share = steps * dtype.opmath.eps + slack
        underflow = steps * dtype.opmath.smallest_normal
        if dtype is not dtype.opmath:
            # Even kernels that add in float32 store partial sums a few times, as before adding a bias.
            stores = steps if narrow_sums else 2
            share, underflow = share + stores * dtype.eps, underflow + stores * dtype.smallest
        underflow = underflow * (1 + self.leverage)

        def grown(total: Array) -> Array:
            return pick(total > 0, total * (1 + share) + underflow, total)

        def shrunk(total: Array) -> Array:
            return greatest(least(total, dtype.opmath.max) * (1 - share) - underflow, _ZERO)

        return shrunk(self.gain_lo), grown(self.gain_hi), shrunk(self.loss_lo), grown(self.loss_hi)

    def _overflows(self, op: Call, gain: Array, loss: Array, narrow_sums: bool) -> tuple[Array, Array, Array]:
        """Where a partial sum can overflow upward, downward, and where some other value on the way can."""
        dtype = op.dtype
        floor, roof = op.relational_bound or (-INF, INF)
        over, under = (gain > dtype.max) & (roof > dtype.max), (loss > dtype.max) & (floor < dtype.min)
        growth = 1 + (self.count + 4) * (dtype if narrow_sums else dtype.opmath).eps
        spills = self.peak * growth > (dtype if narrow_sums else dtype.opmath).max
        if anywhere(over | under | spills):
            reach = arrays.highest(greatest(gain, loss, self.peak))
            op.flag(
                Hazard.OVERFLOW,
                over | under | spills,
                self._is_beyond(dtype.max),
                reach=reach,
                limit=dtype.max,
            )
        return over, under, spills

    def _is_beyond(self, limit: float) -> Array:
        return (self.gain_lo - self.loss_hi > limit) | (self.loss_lo - self.gain_hi > limit)


_MERGES: dict[str, Callable[..., Array]] = {
    "gain_lo": np.min, "gain_hi": np.max, "loss_lo": np.min, "loss_hi": np.max, "peak": np.max,
    "leverage": np.max, "finite": np.any, "nan": np.any, "pinf": np.any, "ninf": np.any,
}  # fmt: skip


def _ends(op: Call, x: Range) -> tuple[Array, Array]:
    """The finite bounds as floats, with 0 where there are none."""
    lo, hi = floats(x.lo), floats(x.hi)
    if anywhere(empty := lo > hi):
        lo, hi = pick(empty, _ZERO, lo), pick(empty, _ZERO, hi)
    if op.proving and x.dtype is BFLOAT16:
        # The bfloat16 dot product instructions read subnormal numbers as 0.
        tiny = BFLOAT16.smallest_normal
        lo, hi = pick(lo < tiny, least(lo, _ZERO), lo), pick(hi > -tiny, greatest(hi, _ZERO), hi)
    return lo, hi


def _split(lo: Array, hi: Array) -> tuple[Array, Array, Array, Array]:
    """Bounds on the positive part of a value, and on the size of its negative part."""
    return greatest(lo, _ZERO), greatest(hi, _ZERO), greatest(-hi, _ZERO), greatest(-lo, _ZERO)


def between(lo: Array, hi: Array) -> Range:
    """Real bounds on a factor."""
    return Range(FLOAT64, lo, hi)


def blend(
    op: Call, x: Range, count: int, weight: tuple[Array, Array] = (1.0, 1.0), overshoot: float = 0.0
) -> Terms:
    """A mix of up to `count` values that each lie in `x`, with weights whose sum lies in `weight`.

    `overshoot` is the most that the negative weights add up to, as a share of that sum.
    """
    quiet = op.step(quiet=True)
    lightest, heaviest = weight
    terms = Terms.of_products(quiet, x, between(lightest * (1 + overshoot), heaviest * (1 + overshoot)))
    if overshoot:
        negative = between(-overshoot * heaviest, -overshoot * lightest)
        terms = terms.plus(quiet, Terms.of_products(quiet, x, negative))
        # The axes are mixed one after the other, so an overflow can meet a negative weight.
        terms.peak = terms.mass
    terms.count, terms.whole = count, False
    if not x.is_finite and count > 1:
        op.flag(Hazard.INVALID, x.pinf & x.ninf)
        # Any one weight may be 0.
        terms.nan = terms.nan | (x.inf if op.proving else x.pinf & x.ninf)
    return terms
