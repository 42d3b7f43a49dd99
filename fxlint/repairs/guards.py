"""Keeping an operand from the point at which its op fails, such as a divisor from 0."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from fxlint.analysis import match
from fxlint.analysis.ir import Value, number_in
from fxlint.domain.dtypes import DType
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.repairs.code import Code, plain_name
from fxlint.repairs.fault import Fault, call_of, code_of, operand_of
from fxlint.repairs.proposal import Draft, Proposal
from fxlint.rules._words import margin

_BOUNDS = {
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), ("-1 + {m}", "1 - {m}")),
    "logit": ("{m}", "1 - {m}"),
    "acosh": ("1 + {m}", None),
    "log1p": ("-1 + {m}", None),
}
_LARGEST_EXPONENT = {"float16": 5}
"""Or else 40. The result can still be squared."""


def proposals(fault: Fault) -> Iterator[Proposal]:
    value, operand, hazard = fault.value, fault.operand, fault.hazard
    if hazard is Hazard.BAD_INDEX:
        yield from _index(fault)
    if operand is None or value.dtype.kind == "complex" or value.has(Trait.NEEDS_FULL_RANK):
        return
    code, exponent = operand_of(value, fault.position), match.exponent_of(value)
    if fault.alarm and fault.alarm.cancellation:
        yield from _difference_at_zero(fault, fault.alarm.cancellation)
    if hazard is Hazard.ZERO_DIVISOR and code and not (fault.alarm and fault.alarm.cancellation):
        yield from _divisor(fault, operand, code)
    elif hazard is Hazard.OVERFLOW and value.name == "exp" and code:
        yield _exponent(fault, code)
    elif (
        hazard is Hazard.BAD_CAST
        and code
        and fault.alarm
        and fault.alarm.flag.reach
        and value.dtype.max < 2**24
    ):
        (draft := Draft(code)).append(code, f".clamp({value.dtype.min}, {value.dtype.max})")
        yield draft.proposal("clamp before the cast", "what does not fit becomes the nearest end")
    elif hazard in (Hazard.POLE, Hazard.OUT_OF_DOMAIN) or fault.is_slope:
        if value.name in _BOUNDS:
            yield from _inside_domain(fault, operand, code)
        elif value.name in ("log", "log2", "log10") and code:
            yield from _logarithm(fault, code)
        elif exponent is not None and exponent % 1 and code:
            yield from _root(fault, code)
        elif fault.is_slope:
            yield from _smooth_norm(value)


def _epsilon(dtype: DType) -> str:
    """One that the dtype can hold, and whose reciprocal it can hold too."""
    return "1e-4" if dtype.is_narrow else "1e-12"


def _divisor(fault: Fault, divisor: Value, code: Code) -> Iterator[Proposal]:
    if fault.underflows:
        return  # The quotient has a true value, which no guard gives.
    choice = "an empty mean becomes 0" if fault.value.name == "div" else "none counts as one"
    if found := _count_in(divisor, code):
        count, code = found
        draft = Draft(code)
        if count.info.symbol is not None or count.dtype.name == "int":
            draft.surround(code, "max(", ", 1)")
        else:
            draft.append(code, ".clamp(min=1)")
        yield draft.proposal("clamp the count", choice)
        return
    is_signed = divisor.fact.likely.min < 0 and not divisor.fact.imprecision
    # A constant over a vanishing divisor is huge, as the PSNR of equal images is, and no 1 may hide that.
    is_inverse = fault.value.name != "div" or not (fault.value.first and fault.value.first.origins)
    if is_signed or not is_inverse:
        draft = Draft(code)
        name = draft.variable(code, "divisor")
        draft.replace(code, f"{draft.torch}.where({name} == 0, 1, {name})")
        yield draft.proposal("replace a divisor of 0", "it becomes 1, so 0/0 is 0", is_advice=not is_inverse)
    if divisor.dtype.is_float and not is_signed:
        (draft := Draft(code)).append(code, f".clamp(min={_epsilon(divisor.dtype)})")
        choice = f"one below {_epsilon(divisor.dtype)} is raised to that"
        yield draft.proposal("keep the divisor from 0", choice, is_advice=is_inverse)


def _count_in(value: Value, code: Code) -> tuple[Value, Code] | None:
    """The count that a divisor is, or is a function of, as in `log(degree + 1)`."""
    likely = value.fact.likely
    if likely.whole and likely.min == 0:
        return value, code
    varying = [each for each in value.inputs if not each.fact.is_constant]
    written = [each for each in code.operands if each.number is None]
    is_function = value.is_pointwise and code.name == plain_name(value.info.name)
    return _count_in(varying[0], written[0]) if is_function and len(varying) == len(written) == 1 else None


def _difference_at_zero(fault: Fault, difference: Value) -> Iterator[Proposal]:
    """A divisor that has cancelled is wrong as well as negative, and a clamp would only hide that."""
    code = call_of(difference)
    is_accurate = fault.value.name not in ("div", "reciprocal") or difference.dtype.name == "float64"
    if code and not code.is_in_place and is_accurate:
        (draft := Draft(code)).append(code, ".clamp(min=0)")
        yield draft.proposal("clamp the difference, which only rounding makes negative")


def _exponent(fault: Fault, code: Code) -> Proposal:
    masked_at = fault.alarm.masked_at if fault.alarm else None
    is_clamped = masked_at is not None and masked_at.has(Trait.CLAMP)
    limit = _LARGEST_EXPONENT.get(fault.value.dtype.name, 40)
    (draft := Draft(code)).append(code, f".clamp(max={limit})")
    if is_clamped:
        return draft.proposal("clamp before `exp` as well as after it")
    return draft.proposal("bound the exponent", f"one above {limit} is lowered to that", is_advice=False)


def _inside_domain(fault: Fault, operand: Value, code: Code | None) -> Iterator[Proposal]:
    gap = margin(operand.dtype)
    low, high = (each and each.format(m=gap) for each in _BOUNDS[fault.value.name])
    choice = f"the argument stays {gap} from the end"
    clamp = match.through(operand, lambda each: each.is_copy)
    if clamp.name == "clamp" and (call := call_of(clamp)) and low and high:
        ends = call.argument(1, "min"), call.argument(2, "max")
        if ends[0] and ends[1] and [number_in(clamp.argument(n)) for n in (1, 2)] == [-1, 1]:
            draft = Draft(call)
            draft.replace(ends[0], low)
            draft.replace(ends[1], high)
            yield draft.proposal("clamp short of the ends", choice)
    if code:
        (draft := Draft(code)).append(code, f".clamp({low}, {high})" if high else f".clamp(min={low})")
        yield draft.proposal("clamp the argument", choice)


def _logarithm(fault: Fault, code: Code) -> Iterator[Proposal]:
    guard = fault.alarm.lost_guard if fault.alarm else None
    if fault.underflows and not guard:
        return  # The logarithm has a true value, and a floor would take its gradient away.
    floor = _epsilon(fault.value.dtype)
    if guard and guard.rounded and not fault.value.dtype.is_narrow:
        floor = f"{abs(guard.written - guard.rounded):.1g}".replace("e-0", "e-")
    (draft := Draft(code)).append(code, f".clamp(min={floor})")
    choice = f"the logarithm of 0 becomes that of {floor}"
    yield draft.proposal("clamp the argument", choice)


def _root(fault: Fault, code: Code) -> Iterator[Proposal]:
    if fault.hazard is Hazard.OUT_OF_DOMAIN and not fault.carries_gradient and fault.value.name != "rsqrt":
        (draft := Draft(code)).append(code, ".clamp(min=0)")
        yield draft.proposal("clamp the argument", "the root of a negative number becomes 0")
    floor = "1e-6" if fault.value.dtype.is_narrow else "1e-12"
    (draft := Draft(code)).append(code, f".clamp(min={floor})")
    yield draft.proposal("put an epsilon inside the root", f"below {floor} the slope becomes 0")


def _smooth_norm(value: Value) -> Iterator[Proposal]:
    call = call_of(value)
    if call is None or not call.operands or len(call.operands) > 1 + (call.name == "std"):
        return
    if call.name == "std":
        squares = f"var({', '.join(call.arguments_from(1))})"
    elif call.name in ("norm", "vector_norm") and value.argument(1, "ord", 2) == 2:
        kept = [each for each in call.arguments_from(1) if not each.startswith(("p=", "ord="))]
        squares = f"square().sum({', '.join(kept)})"
    else:
        return
    floor, draft = "1e-6" if value.dtype.is_narrow else "1e-12", Draft(call)
    draft.replace(call, f"{call.operands[0].atom}.{squares}.clamp(min={floor}).sqrt()")
    yield draft.proposal("put an epsilon inside the root", f"below {floor} the slope becomes 0")


def _index(fault: Fault) -> Iterator[Proposal]:
    """For an index that is one too large, as the cell of a point on the border is."""
    flag, code = fault.alarm.flag if fault.alarm else None, code_of(fault.value)
    if not (flag and code and isinstance(flag.limit, int) and flag.reach == flag.limit + 1):
        return
    if not (isinstance(code.node, ast.Subscript) and (table := code.of(code.node.value)).is_variable):
        return
    indices = code.node.slice.elts if isinstance(code.node.slice, ast.Tuple) else [code.node.slice]
    written = [(axis, code.of(each)) for axis, each in enumerate(indices) if not isinstance(each, ast.Slice)]
    given = match.indices_of(fault.value)
    if len(written) != len(given):
        return
    draft = Draft(code)
    for (axis, index), (place, value) in zip(written, given, strict=True):
        size = fault.value.args[0].shape[place]
        is_cell = any(each.dtype.is_float for each in match.producers([value], lambda each: each.is_copy))
        if isinstance(size, int) and value.fact.likely.max == size and is_cell:
            draft.append(index, f".clamp(max={table.text}.size({axis}) - 1)")
    yield draft.proposal("clamp the index", "a point on the far border goes in the last cell")
