"""What it takes for an alarm to happen: an input, a size or other weights, and the same in words."""

from __future__ import annotations

import ast
import math
from typing import TYPE_CHECKING

from fxlint.analysis import match
from fxlint.analysis.ir import Alarm, CauseSet, Value
from fxlint.analysis.priors.layers import is_trained
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.rules._rule import ALWAYS, Condition
from fxlint.rules._stories import origin_of_range, plainest_cause_set
from fxlint.rules._words import from_which_size, op_name, operand_code, result_name, subject
from fxlint.source.syntax import expression_at, short_text
from fxlint.spelling import number

if TYPE_CHECKING:
    from fxlint.analysis.result import Analysis
    from fxlint.domain.specials import Cause

_PASS_AT_THE_RESULT = (Hazard.OVERFLOW, Hazard.WRAP, Hazard.INEXACT, Hazard.STALL)
_WORTH_SAYING = 1.5
"""From how many times its present size a message says how far a value has to grow."""


def condition_of(alarm: Alarm, analysis: Analysis) -> Condition | None:
    if when := from_which_size(alarm, analysis.options.dims):
        return Condition("size", when)
    if alarm.is_certain:
        return ALWAYS
    if alarm.by_range and alarm.hazard.is_a_limit:
        return _past_a_limit(alarm, analysis)
    if alarm.cause_sets:
        return _of_causes(plainest_cause_set(alarm, analysis), analysis)
    if alarm.cancellation:
        return Condition("input", "when the terms that are subtracted are nearly equal")
    if alarm.hazard is Hazard.EMPTY and alarm.by_range:
        return Condition("size", "when there are too few elements")
    if alarm.hazard is Hazard.UNINITIALIZED or not alarm.has_evidence:
        return None
    if alarm.hazard is Hazard.NAN_INPUT:
        return Condition("input", f"when {_name(alarm.value)} holds NaN")
    op = alarm.slope_of or alarm.value
    operand = op.first if alarm.slope_of else alarm.operand
    if alarm.by_range or operand is None:
        return ALWAYS if alarm.by_range else Condition("input", None)
    point = "±1" if op.has(Trait.ENDS_AT_ONE) else number(0 if alarm.slope_of else alarm.flag.limit or 0)
    return Condition("input", f"when {_name(operand)} is {point}")


def _past_a_limit(alarm: Alarm, analysis: Analysis) -> Condition:
    value, flag = alarm.value, alarm.flag
    if flag.limit is None or flag.reach is None:
        return Condition("input", None)
    if alarm.hazard is Hazard.OVERFLOW and value.has(Trait.EXPONENTIAL) and value.first:
        limit = math.log(value.dtype.max, 2 if value.name == "exp2" else math.e)
        return _growing(value, limit, analysis)
    if alarm.hazard in _PASS_AT_THE_RESULT and not flag.raises:
        limit = -abs(flag.limit) if flag.reach < 0 else flag.limit
        return growth(value, _name(value), _passing(limit), limit, analysis)
    who = _name(alarm.operand) if alarm.operand and alarm.hazard is not Hazard.BAD_INDEX else "the index"
    verb = "passes" if flag.reach > flag.limit else "falls below"
    if alarm.operand and (origin := origin_of_range(alarm.operand)).is_weight and is_trained(origin):
        return Condition("weights", f"if {who} {verb} {number(flag.limit)}")
    return Condition("input", f"when {who} {verb} {number(flag.limit)}")


def _growing(op: Value, limit: float, analysis: Analysis) -> Condition:
    """The condition that an op's argument passes a limit, told of the variable that it is a multiple of."""
    operand, code = op.args[0], operand_code(op)
    if operand.is_cast and operand.location == op.location:  # Autocast's, which has the name of the result.
        operand = operand.args[0]
    while (multiple := match.multiple_of(operand)) and (inner := _scaled_code(operand)):
        operand, code, limit = multiple[0], inner, limit / multiple[1]
    who = subject(code, _name(operand))
    told = f"spreads over {_rounded(abs(limit))}" if op.has(Trait.SOFTMAX) else _passing(limit)
    return growth(operand, who, told, limit, analysis)


def growth(value: Value, who: str, told: str, limit: float, analysis: Analysis) -> Condition:
    """Such as "if `logvar` passes 177, about 60 times its size now"."""
    varying = [each for each in value.inputs if not each.fact.is_constant]
    origins = [origin_of_range(each) for each in (value, *varying * (not is_trained(value)))]
    size = analysis.size_now(value) if value.dtype.is_float and not value.fact.likely.whole else None
    factor = abs(limit) / size if size else 0
    times = f", about {number(float(f'{factor:.1g}'))} times its size now" * (factor >= _WORTH_SAYING)
    is_learned = value.dtype.is_float and any(map(is_trained, origins))
    return Condition("weights" if is_learned else "input", f"if {who} {told}{times}")


def _scaled_code(multiple: Value) -> str | None:
    """The `x` of `0.5 * x`, `x / 2` or `-x`, as the source spells it."""
    node = expression_at(multiple.location)
    if isinstance(node, ast.UnaryOp):
        return ast.unparse(node.operand)
    sides = [node.left, node.right] if isinstance(node, ast.BinOp) else []
    varying = [each for each in sides if not isinstance(getattr(each, "operand", each), ast.Constant)]
    return ast.unparse(varying[0]) if len(varying) == 1 else None


def _passing(limit: float) -> str:
    return f"{'passes' if limit > 0 else 'falls below'} {_rounded(limit)}"


def _rounded(limit: float) -> str:
    return number(float(f"{limit:.3g}") if abs(limit) < 1000 else round(limit))


def _of_causes(cause_set: CauseSet, analysis: Analysis) -> Condition:
    causes = sorted(cause_set.causes, key=lambda each: (each.origin, each.text))
    parts = [_of_cause(each, cause_set.extent, analysis) for each in causes]
    first, *others = dict.fromkeys(each.text or "" for each in parts)
    text = (", and " if "," in first else " and ").join(
        [first, *(each.partition(" ")[2] for each in others[:2])]
    )
    return Condition("weights" if any(each.trigger == "weights" for each in parts) else "input", text)


def _of_cause(cause: Cause, extent: int, analysis: Analysis) -> Condition:
    origin = analysis.values[cause.origin]
    if cause.condition is not None:
        return Condition("input", f"when {cause.condition}")
    if cause.onset is not None and origin.first:
        return _growing(origin, cause.onset, analysis)
    if cause.outcome == "empty" and (scatter := match.scatter_of(origin)):
        return Condition("input", f"when {_name(scatter.index)} leaves a slot empty")
    if origin.info.symbol is not None and origin.info.source:
        return Condition("size", f"when {origin.info.source.name} is {cause.outcome}")
    own = (each.value for each in origin.fact.specials if each.causes == {cause})
    taken = next(own, cause.outcome)
    if not isinstance(taken, str):
        taken = str(bool(taken)).lower() if origin.dtype.kind == "bool" else number(taken)  # type: ignore[arg-type]
    elements = math.prod(size if isinstance(size, int) else 2 for size in origin.shape)
    part = "" if extent >= elements else "an element of " if extent == 1 else "a row of "
    return Condition("input", f"when {part}{_name(origin)} is {'all ' * (min(extent, elements) > 1)}{taken}")


def _name(value: Value) -> str:
    """The variable that holds a value or a view of it, or else its code, or its op and line."""
    steps = match.producers([value], lambda each: each.is_copy)
    named = (result_name(each, "") for each in steps if each is value or each.dtype is value.dtype)
    line = f" on line {value.location.line}" if value.location else ""
    kind = "test" if value.dtype.kind == "bool" else op_name(value)
    code = (
        short_text(node) if value.dtype.kind == "bool" and (node := expression_at(value.location)) else None
    )
    return next(filter(None, named), f"`{code}`" if code else f"the {kind}{line}")
