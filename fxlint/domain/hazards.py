"""The ways in which an operation can go wrong, after the IEEE 754 exception flags."""

from __future__ import annotations

from enum import Enum, auto


class Hazard(Enum):
    """Listed from the most telling to the least: an op that raises several is known by the first."""

    EMPTY = auto()
    """A mean, an extreme or a deviation of too few elements."""
    ALL_MASKED = auto()
    """A softmax over nothing but -inf."""
    ZERO_DIVISOR = auto()
    POLE = auto()
    """An infinite result at the very edge of a domain, such as log(0)."""
    OUT_OF_DOMAIN = auto()
    INVALID = auto()
    """inf - inf, 0 * inf, and the like."""
    BAD_CAST = auto()
    """NaN, inf or too large a float cast to an integer."""
    BAD_INDEX = auto()
    WRAP = auto()
    OVERFLOW = auto()
    INEXACT = auto()
    """A whole number that the float it is put in cannot tell from its neighbours."""
    STALL = auto()
    """A count that stops growing, because adding to it rounds away."""
    UNINITIALIZED = auto()
    INFINITE_TERM = auto()
    """A sum or mean that takes in an infinity which was put there on purpose, as a mask's is."""
    NON_FINITE = auto()
    """A NaN or inf for which no model gives a more telling reason."""
    NON_FINITE_SOURCE = auto()
    """A weight, a buffer or an input that holds NaN or inf already."""
    NAN_INPUT = auto()
    """Not the program's fault: an input that is expected to hold NaN or inf."""

    @property
    def is_a_limit(self) -> bool:
        """Whether a whole stretch of values is bad, so that a range reaching it is evidence.

        The other hazards are single points, and a range that contains one does not show that it occurs.
        """
        return self in _LIMITS

    @property
    def gives_non_finite(self) -> bool:
        """False for the hazards whose result is finite but wrong."""
        return self not in _STAY_FINITE


_STAY_FINITE = {Hazard.BAD_CAST, Hazard.BAD_INDEX, Hazard.WRAP, Hazard.INEXACT, Hazard.STALL}
_LIMITS = {
    Hazard.OUT_OF_DOMAIN, Hazard.BAD_CAST, Hazard.BAD_INDEX, Hazard.WRAP, Hazard.OVERFLOW,
    Hazard.INEXACT, Hazard.STALL,
}  # fmt: skip
