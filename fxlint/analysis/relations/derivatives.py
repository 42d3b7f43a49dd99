"""What is known of torch's own derivative formulas: where they are singular, and what bounds them."""

from __future__ import annotations

from fxlint.analysis.ir import Value, number_in
from fxlint.analysis.match import unmoved
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.domain.arrays import anywhere
from fxlint.domain.ranges import INF
from fxlint.ops.traits import Trait

_NORMS = {"linalg_vector_norm": 1, "norm": 1, "dist": 2}
"""Each with the position of its order."""

_SINGULAR_SLOPES = {
    "sqrt", "pow", "acos", "asin", "acosh", "logsumexp", "logaddexp", "logaddexp2", "logcumsumexp", "hypot",
    "xlogy", "special_xlog1py", "special_entr", "atan2",
}  # fmt: skip
"""The ops whose slope can be infinite or NaN where their value is not."""
KINKED = {*_NORMS, "std", "std_mean", "_euclidean_dist"}
"""The ops whose formula divides by 0 and masks the result, which protects the first derivative only."""


def origin_of(step: Value) -> tuple[Value, int]:
    """The op that someone wrote, and which of its derivatives a step belongs to."""
    order = 0
    while step.derivative_of is not None:
        step, order = step.derivative_of, order + 1
    return step, order


def singular_op(step: Value) -> Value | None:
    """The op behind a step of a derivative, if that derivative can fail where the op does not."""
    op, order = origin_of(step)
    if op.name == "pow" and (exponent := number_in(op.args[1])) is not None:
        return op if exponent < order and (exponent < 0 or exponent % 1) else None
    if op.name in KINKED:
        return op if order > 1 and step.name in ("div", "pow") else None
    if op.name == "binary_cross_entropy":
        return op if order == 1 else None  # The gradient of its target is a logit.
    if op.name.startswith("log") and all(each.fact.proven.is_finite for each in op.inputs):
        return None
    return op if op.name in _SINGULAR_SLOPES else None


def is_at_kink(step: Value) -> bool:
    """Whether a step belongs to a derivative of a kinked op, and so must hand its special values on."""
    return step.derivative_of is not None and origin_of(step)[0].name in KINKED


@relation("sum", "scatter_add", "index_add", in_derivatives=True)
def count_of_ties(step: Value, known: Known) -> Bound | None:
    forward = _real_forward(step)
    return (1.0, INF) if forward and _counts_ties(step, forward, known) else None


@relation("div", in_derivatives=True)
def element_over_its_norm(step: Value, known: Known) -> Bound | None:
    forward = _real_forward(step)
    limit = 1.25 if known.proving else 1.0  # A square that is subnormal can round down by a third.
    is_related = forward and _order_of(forward) == 2 and _relates_operand_to_result(step, forward)
    return (-limit, limit) if is_related else None


@relation("sub", in_derivatives=True)
def element_minus_its_logsumexp(step: Value, known: Known) -> Bound | None:
    forward = _real_forward(step)
    is_related = forward and forward.name == "logsumexp" and _relates_operand_to_result(step, forward)
    return (-INF, 0.0) if is_related else None


def _real_forward(step: Value) -> Value | None:
    forward = step.derivative_of
    return (
        None
        if not forward or any(each.dtype.kind == "complex" for each in (forward, *forward.inputs))
        else forward
    )


def _order_of(forward: Value) -> float | None:
    if forward.name not in _NORMS:
        return None
    order = forward.argument(_NORMS[forward.name])
    return 2 if order is None else number_in(order)


def _relates_operand_to_result(step: Value, forward: Value) -> bool:
    operand, result = step.args[:2]
    if not isinstance(result, Value) or unmoved(result) is not forward:
        return False
    if forward.name == "dist":
        return bool(operand.name == "sub" and operand.args == forward.args[:2])
    return unmoved(operand) is unmoved(forward.args[0]) and forward.dtype.holds(operand.dtype)


def _counts_ties(total: Value, forward: Value, known: Known) -> bool:
    """Whether a total counts the elements that equal a maximum. Without NaN there is at least one."""
    if forward.has(Trait.SCATTER):
        picks = total.name != "sum" and forward.argument(4) in ("amax", "amin")
    else:
        picks = forward.has(Trait.ORDER_STATISTIC) or _order_of(forward) in (INF, -INF)
    if not picks or unmoved(total.args[0]).name not in ("eq", "logical_or"):
        return False
    operands = [each for each in forward.inputs if each.dtype.is_float]
    # Of all these ops, only a norm or a median takes no elements at all.
    has_elements = forward.name not in (*_NORMS, "median", "nanmedian") or all(
        type(size) is int and size for each in operands for size in each.shape
    )
    return has_elements and all(
        forward.dtype.holds(each.dtype) and not anywhere(known.range_of(each).nan) for each in operands
    )
