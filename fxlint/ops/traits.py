"""What kind of op each one is. The analysis asks for a trait, and never for a list of names."""

from __future__ import annotations

from enum import Enum, auto


class Trait(Enum):
    __hash__ = object.__hash__  # Enum's own hash is slow, and each op is asked for many traits.

    # Where the elements go.
    POINTWISE = auto()
    """Each element of the result depends only on the elements of the arguments at its position."""
    MOVEMENT = auto()
    """Each element of the result is a copy of an element of the first argument."""
    VIEW = auto()
    """A movement that keeps every element, as `permute` and `clone` do."""
    BROADCAST = auto()
    """A view that repeats elements, and may do so 0 times."""
    SLICE = auto()
    """A movement that picks fixed positions along the axis in its second argument."""
    SPLIT = auto()
    """A movement whose results are the slices of one axis."""
    GATHER = auto()
    SCATTER = auto()
    INDEXED_BY_AXIS = auto()
    """A gather or scatter whose first arguments are the tensor, the axis and the index."""
    JOIN = auto()
    """`cat` or `stack`."""
    SELECTION = auto()
    """It chooses between two operands by a mask."""
    PARTIAL = auto()
    """It may leave some elements of an argument out, and so their NaN."""
    CAST = auto()
    FILL = auto()
    """The result is filled with a number among the arguments."""

    # Whether equal calls give equal results.
    RANDOM = auto()
    """Each call draws anew."""
    UNDETERMINED = auto()
    """The result depends on more than the arguments' values, such as on their strides."""

    # Ops on whole axes.
    REDUCTION = auto()
    TOTAL = auto()
    """A reduction that adds up its terms."""
    LINEAR = auto()
    """Each element of the result is a weighted sum of elements of the arguments."""
    CONTRACTION = auto()
    """A matrix or dot product of the two arguments that `factors` names."""
    MAXIMUM = auto()
    """The first result is the greatest operand, or the greatest element along the reduced axes."""
    MINIMUM = auto()
    ORDER_STATISTIC = auto()
    """A reduction that picks one element by its rank."""
    ORDERED = auto()
    """A scan or a sort, in whose result each element is related to the next."""
    DEVIATION = auto()
    """A variance or its root."""
    NORM = auto()
    """It takes the order of a norm, which may be infinite."""
    NORMALIZATION = auto()
    """A layer that divides by a norm or a deviation."""
    SOFTMAX = auto()
    ATTENTION = auto()
    HISTOGRAM = auto()
    POSITIONS = auto()
    """The result tells where elements are, and so does not grow with them."""
    FACTORIZATION = auto()
    """A matrix factorization, or what is computed from one."""
    NEEDS_FULL_RANK = auto()
    LOSS = auto()
    ELEMENTWISE_LOSS = auto()
    """A loss that is pointwise unless it is reduced."""
    DISTANCE = auto()
    """It is 0 where its two operands are equal."""

    # Functions of single elements.
    ARITHMETIC = auto()
    """Correctly rounded, and so the same for an element wherever it lies."""
    ADDITION = auto()
    DIVISION = auto()
    CLAMP = auto()
    STEP = auto()
    """Its slope is 0 wherever it has one."""
    KEEPS_ZERO = auto()
    """It gives 0 for 0, or for nothing but zeros."""
    EXPONENTIAL = auto()
    LOGARITHM = auto()
    PERIODIC = auto()
    ENDS_AT_ONE = auto()
    """Its domain ends at 1, with an infinite slope."""
    TAKES_LOGITS = auto()
    """Its first argument is a score of either sign and any size, whatever an example holds."""
    COMPARISON = auto()
    PREDICATE = auto()
    """A test of one operand, such as `isnan`."""
    EXPECTS_NAN = auto()
    """A program that calls it expects NaN in the first argument."""
    EXPECTS_INF = auto()
    HASHING = auto()
    """An integer that goes into it has wrapped on purpose."""
    FAKE_QUANTIZER = auto()
