"""The one way to read the graph: looking through views, walking producers, and reading an op's form.

Each reader accepts every spelling of its pattern, so that its callers need to know none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fxlint.analysis import index_maps
from fxlint.analysis.index_maps import Element, IndexMap
from fxlint.analysis.ir import Value, number_in
from fxlint.domain.sizes import Shape
from fxlint.ops.traits import Trait

DEPTH = 12
"""How many ops a pattern may span."""
NEAR = 4
"""The same, for a pattern that is about one expression."""

Test = Callable[[Value], bool]


# Walking the graph.


def through(value: Value, passes: Test) -> Value:
    """Follow first arguments for as long as the op passes the test."""
    while value.first and passes(value):
        value = value.first
    return value


def unmoved(value: Value) -> Value:
    """The value that this one is a view, a part or a cast of."""
    return through(value, lambda each: each.is_copy)


def unviewed(value: Value) -> Value:
    """The value that this one is a view or a cast of in full. Two slices of one tensor stay different."""
    return through(value, lambda each: each.has(Trait.VIEW, Trait.CAST))


def producers(starts: Iterable[Value], passes: Test, depth: float = DEPTH) -> list[Value]:
    """These, and the operands of each value found that passes the test, the nearest first."""
    return _reached(starts, lambda each: each.inputs if passes(each) else (), depth)


def consumers(starts: Iterable[Value], passes: Test, depth: float = DEPTH) -> list[Value]:
    """These, and the forward ops that read them or a value found that passes the test, the nearest first."""
    starts = list(starts)

    def users(value: Value) -> Iterable[Value]:
        is_open = value in starts or passes(value)
        return (each for each in value.users if is_open and each.info.phase == "forward")

    return _reached(starts, users, depth)


def _reached(starts: Iterable[Value], step: Callable[[Value], Iterable[Value]], depth: float) -> list[Value]:
    distances = dict.fromkeys(starts, 0)
    found = list(distances)
    for value in found:
        for each in step(value) if distances[value] < depth else ():
            if each not in distances:
                distances[each] = distances[value] + 1
                found.append(each)
    return found


# Sums and multiples.


def linear_step(value: Value) -> list[tuple[Any, float]] | None:
    """A pointwise op as a weighted sum of its arguments: `x - 2 * y` gives `[(x, 1), (2 * y, -1)]`."""
    name, args = value.name, value.args
    if value.has(Trait.ADDITION) or name == "lerp":
        if (w := number_in(value.argument(2, "alpha", 1))) is None:
            return None
        weights = {"add": (1, w), "sub": (1, -w), "rsub": (-w, 1), "lerp": (1 - w, w)}[name]
        return list(zip(args, weights, strict=False))
    if name == "neg":
        return [(args[0], -1)]
    if name in ("mul", "div") and not value.kwargs and (scale := number_in(args[1])) and math.isfinite(scale):
        return [(args[0], scale if name == "mul" else 1 / scale)]
    return None


def multiple_of(value: Value) -> tuple[Value, float] | None:
    """For `c * x`, `x / c` or `-x`: `x`, and the factor."""
    step = linear_step(value)
    return step[0] if step and len(step) == 1 and value.first else None


class Term(NamedTuple):
    factor: float
    value: Value
    joined_at: Value | None
    """The addition or subtraction that brings it in."""


@dataclass
class LinearForm:
    terms: list[Term] = field(default_factory=list)
    constant: float = 0.0


def linear_form(value: Value, is_transparent: Test, depth: int = DEPTH) -> LinearForm:
    """An expression as a weighted sum. A transparent op counts as its first argument."""
    form = LinearForm()

    def visit(part: Any, factor: float, joined_at: Value | None, depth: int) -> None:
        is_pending = part is value and not hasattr(value, "fact")  # As the op that a relation bounds is.
        if not is_pending and (constant := number_in(part)) is not None:
            form.constant += factor * float(constant)
        elif isinstance(part, Value):
            step = (linear_step(part) or ([(part.first, 1)] if is_transparent(part) else [])) if depth else []
            if depth and part.has(Trait.CONTRACTION) and (bias := bias_of(part)):
                form.terms.append(Term(factor * bias.alpha, part, part))
                step = [(bias.value, bias.beta)]
            elif not step:
                form.terms.append(Term(factor, part, joined_at))
            for each, weight in step:
                visit(each, factor * weight, part if len(step) > 1 else joined_at, depth - 1)

    visit(value, 1.0, None, depth)
    return form


def difference_of(value: Value) -> tuple[Element, Element] | None:
    """The sides of `a - b`, also where `b` was negated before a view and is then added."""
    sides = operand_pair(value) if value.has(Trait.ADDITION) else None
    if sides is None or value.argument(2, "alpha", 1) != 1:
        return None
    if value.name == "sub":
        return sides
    for kept, other in (sides, sides[::-1]) if value.name == "add" and value.dtype.is_float else ():
        negation, index_map = index_maps.original(*other)
        if negation.name == "neg" and negation.dtype is negation.args[0].dtype is value.dtype:
            return kept, (negation.args[0], index_map)
    return None


def passed_straight_through(value: Value) -> Value | None:
    """The `y` of `x + (y - x)`, which has the values of `y` and the gradient of `x`."""
    pairs = (
        (value.inputs, value.inputs[::-1])
        if value.name == "add" and len(value.inputs) == 2 and not value.kwargs
        else ()
    )
    found = (
        step.args[0] for x, step in pairs if step.name == "sub" and not step.kwargs and step.args[1] is x
    )
    return next((each for each in found if isinstance(each, Value) and each.shape == value.shape), None)


def operand_pair(value: Value) -> tuple[Element, Element] | None:
    """The two operands of a pointwise op, if both are tensors of one dtype."""
    a, b = value.args[:2]
    if not (isinstance(a, Value) and isinstance(b, Value)) or a.dtype is not b.dtype:
        return None
    own = index_maps.identity_map(value)
    return (a, index_maps.broadcast_map(own, a)), (b, index_maps.broadcast_map(own, b))


# Products and powers.


def factors_of(value: Value) -> Sequence[Value]:
    """The two factors of a pointwise or a matrix product of tensors, or nothing."""
    if value.model and value.has(Trait.CONTRACTION):
        return [value.args[position] for position in value.model.factors]
    is_product = value.name == "mul" and all(isinstance(each, Value) for each in value.args)
    return value.args if is_product else ()


class Bias(NamedTuple):
    """`beta * value + alpha * product`."""

    value: Value
    beta: float
    alpha: float


def bias_of(product: Value) -> Bias | None:
    """What a matrix product such as `addmm` adds. A weight that is no constant counts as infinite."""
    if not (product.model and product.has(Trait.CONTRACTION) and product.model.factors[0]):
        return None
    beta, alpha = (number_in(product.kwargs.get(name, 1)) for name in ("beta", "alpha"))
    return Bias(product.args[0], math.inf if beta is None else beta, math.inf if alpha is None else alpha)


_EXPONENTS = {"fxlint::square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}


def exponent_of(value: Value) -> float | None:
    """The constant power to which an op raises its first argument."""
    if value.name == "pow" and value.first:
        return number_in(value.args[1])
    return _EXPONENTS.get(value.name)


def is_square(value: Value) -> bool:
    return exponent_of(value) == 2


def divisor_of(value: Value) -> Value | None:
    divisor = value.args[1] if value.name == "div" else value.first if (exponent_of(value) or 0) < 0 else None
    return divisor if isinstance(divisor, Value) else None


# Choices.


def selection_of(value: Value) -> tuple[Value, Any, Any] | None:
    """For `where` or `masked_fill`: the mask, and what is chosen where it is true and where it is false."""
    if not value.has(Trait.SELECTION) or len(value.args) < 3:
        return None
    first, second, third = value.args[:3]
    return (first, second, third) if value.name == "where" else (second, third, first)


def is_choice(value: Value, *, largest: bool) -> bool:
    """Whether each element is the greatest of the op's operands, or else the least."""
    if value.name == "clamp":
        return value.argument(2 if largest else 1) is None
    return value.is_pointwise and value.has(Trait.MAXIMUM if largest else Trait.MINIMUM)


def is_extreme(value: Value, *, largest: bool) -> bool:
    """Whether a value is the greatest element of its argument along the reduced axes, or else the least."""
    if value.name == "aminmax":
        return value.position == largest
    if value.name == "topk":
        return not value.position and value.args[1] == 1 and value.argument(3, "largest", True) == largest
    is_kind = value.has(Trait.MAXIMUM if largest else Trait.MINIMUM)
    return is_kind and value.has(Trait.REDUCTION) and not value.position


def unguarded(value: Value) -> Value:
    """A size without the epsilon or the lower limit that keeps it from 0."""

    def is_guard(each: Value) -> bool:
        is_floor = each.name == "add" or each.has(Trait.CLAMP)
        return each.is_copy or (is_floor and (low := number_in(each.argument(1))) is not None and low >= 0)

    return through(value, is_guard)


# Reductions.


def averaged_by(value: Value) -> Value | None:
    """The `x` of `x.mean(axes)` or `x.sum(axes) / n`."""
    if value.name == "mean":
        return value.first
    scaled = multiple_of(value)
    total = unviewed(scaled[0]) if scaled else None
    if scaled is None or total is None or total.name != "sum":
        return None
    count = math.prod(total.args[0].shape[axis] for axis in index_maps.reduced_axes(total))
    return total.first if isinstance(count, int) and math.isclose(scaled[1] * count, 1) else None


# Scatters and gathers.


@dataclass(frozen=True)
class Scatter:
    """The elements of `source` go to the slots of `start` that `index` names along one axis."""

    start: Value | float
    axis: int
    index: Value
    source: Value | float
    reduce: str | None
    """`sum`, `amax` or another of torch's names; None if a slot is overwritten."""
    shape: Shape
    """That of the elements that arrive."""
    by_slices: bool = True
    """Whether the index is a list of whole slices, and does not name a slot for each element."""


_REDUCTIONS = {"add": "sum", "multiply": "prod"}


def scatter_of(value: Value) -> Scatter | None:
    """Reads `index_add`, `scatter_add`, `index_put`, `bincount`, `one_hot(index).sum(0)` and their kin."""
    if value.name == "bincount":
        weights = value.argument(1)
        return Scatter(0, 0, value.args[0], 1 if weights is None else weights, "sum", value.args[0].shape)
    if value.name == "sum":
        return _counted_by_one_hot(value)
    if not (value.has(Trait.SCATTER) and value.shape):
        return None
    start = value.args[0]
    if value.has(Trait.INDEXED_BY_AXIS):
        axis, index, source = value.args[1] % len(value.shape), *value.args[2:4]
        reduce = "add" if value.name.endswith("_add") else value.argument(4, "reduce")
        by_slices = value.name.startswith("index")
    elif only := _only_index(value):
        (axis, index), source, by_slices = only, value.args[2], True
        reduce = "add" if value.argument(3, "accumulate") else None
    else:
        return None
    if value.kwargs.get("alpha", 1) != 1 or not index.shape or (by_slices and len(index.shape) > 1):
        return None
    shape = (*start.shape[:axis], *index.shape, *start.shape[axis + 1 :]) if by_slices else index.shape
    return Scatter(start, axis, index, source, _REDUCTIONS.get(reduce, reduce), shape, by_slices)


def _counted_by_one_hot(total: Value) -> Scatter | None:
    code = through(total.args[0], lambda each: each.is_cast)
    if code.name != "fxlint::one_hot" or len(code.shape) != 2 or len(total.shape) != 1:
        return None
    is_by_class = index_maps.reduced_axes(total) == {0}
    return Scatter(0, 0, code.args[0], 1, "sum", code.args[0].shape) if is_by_class else None


def gather_of(value: Value) -> tuple[int, Value] | None:
    """For a gather along one axis, that axis and the index."""
    if not (value.has(Trait.GATHER) and value.args[0].shape):
        return None
    if value.has(Trait.INDEXED_BY_AXIS):
        return value.args[1] % len(value.args[0].shape), value.args[2]
    return _only_index(value)


def indices_of(value: Value) -> list[tuple[int, Value]]:
    """For `x[i, :, j]`, read or written: each index with its axis."""
    is_indexing = value.has(Trait.GATHER, Trait.SCATTER) and not value.has(Trait.INDEXED_BY_AXIS)
    return [(axis, each) for axis, each in enumerate(value.args[1] if is_indexing else ()) if each]


def _only_index(value: Value) -> tuple[int, Value] | None:
    """The one index, if it holds positions. A tensor of bytes is a mask."""
    indices = indices_of(value)
    return indices[0] if len(indices) == 1 and indices[0][1].dtype.name not in ("bool", "uint8") else None


def arriving_element(scatter: Scatter, index_map: IndexMap) -> Element | None:
    """The element of the source behind one of those that arrive."""
    source = scatter.source
    if not isinstance(source, Value) or not (scatter.by_slices or source.shape == scatter.shape):
        return None
    is_aligned = len(source.shape) <= len(index_map)
    return (source, index_maps.broadcast_map(index_map, source)) if is_aligned else None


def is_histogram(value: Value, depth: int = NEAR) -> bool:
    """Whether a value holds counts by slot, which share one total and so cannot all be low or high."""
    value = unmoved(value)
    if value.has(Trait.HISTOGRAM) or (is_unique(value) and value.position == 2):
        return True
    if (scatter := scatter_of(value)) and scatter.reduce:
        return not isinstance(scatter.source, Value) or scatter.source.fact.is_constant
    is_sum = bool(depth) and value.name in ("sum", "add")
    return is_sum and all(is_histogram(each, depth - 1) for each in value.inputs)


def is_count(value: Value) -> bool:
    """Whether a whole number counts things, and is no position or id."""
    value = through(value, lambda each: each.is_copy or each.has(Trait.CLAMP))
    is_total = value.name in ("sum", "count_nonzero", "fxlint::size") or value.has(Trait.HISTOGRAM)
    is_total |= value.has(Trait.SCATTER) and (value.has(Trait.LINEAR) or is_histogram(value))
    return is_total or value.dtype.name == "int"


def is_unique(value: Value) -> bool:
    """Whether an op gives distinct values, then the group of each element, and then the groups' sizes."""
    return "unique" in value.name
