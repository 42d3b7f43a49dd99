"""Repairs for masks: selecting before computing, and a mask's infinity where it does harm."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator

from fxlint.analysis import match
from fxlint.analysis.ir import Value
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.repairs.code import Code
from fxlint.repairs.fault import Fault, call_of, code_of, operand_of
from fxlint.repairs.proposal import Draft, Proposal

_MINUS_INFINITY = re.compile(r"""-\s*(\w+\.inf|inf|float\(["']inf["']\))|float\(["']-inf["']\)""")
_HARMLESS_AT_ZERO = (Trait.EXPONENTIAL, Trait.ENDS_AT_ONE)


def proposals(fault: Fault) -> Iterator[Proposal]:
    alarm, value = fault.alarm, fault.value
    if alarm is None:
        return
    if alarm.hazard is Hazard.NAN_INPUT:
        yield from _without_nan(fault, alarm.value)
    elif fault.rule == "masked-nan-gradient":
        yield from _double_where(fault)
    elif fault.hazard is Hazard.OVERFLOW and alarm.flag.raises:
        yield from _least_of_dtype(value, alarm.flag.reach)
    elif fault.hazard is Hazard.OVERFLOW and value.name == "add":
        yield from _added_mask(value)
    elif fault.hazard is Hazard.INVALID:
        yield from _infinite_operand(value)
    if fault.hazard is Hazard.ALL_MASKED:
        yield from _fused_attention(value)
        yield from _finite_mask(value, "a row that is all masked gets equal weights", is_summed=False)
    elif fault.hazard is Hazard.INVALID or (fault.is_slope and value.name.startswith("log")):
        yield from _finite_mask(value, "what is impossible becomes very unlikely", is_summed=True)


def _without_nan(fault: Fault, source: Value) -> Iterator[Proposal]:
    """Replace an input's NaN at the op that first computes with it."""
    for user in match.producers([fault.value], lambda each: each.is_pointwise or each is fault.value):
        code = code_of(user)
        for position, operand in enumerate(user.args) if code and not user.is_copy else ():
            is_source = isinstance(operand, Value) and match.unmoved(operand) is source
            if code and is_source and (written := operand_of(user, position) or code.argument(position)):
                (draft := Draft(written)).append(written, ".nan_to_num()")
                is_masked = fault.rule != "float-to-int"
                yield draft.proposal(
                    "replace the NaN before computing", None if is_masked else "NaN becomes 0"
                )
                return


def _double_where(fault: Fault) -> Iterator[Proposal]:
    value, effects = fault.value, fault.flagged.diagnosis.effects
    selection = effects[0][0] if effects else None
    if not (isinstance(selection, Value) and (parts := match.selection_of(selection))):
        return
    call, argument = call_of(selection), operand_of(value, fault.position)
    if call is None or argument is None or len(call.operands) < 3:
        return
    condition = call.operands[call.is_method or call.name == "masked_fill"]
    if not condition.holds_at(argument):
        return
    is_chosen = isinstance(parts[1], Value) and value in match.producers([parts[1]], lambda _: True)
    harmless, draft = "0" if value.has(*_HARMLESS_AT_ZERO) and value.name != "acosh" else "1", Draft(call)
    choices = (argument.text, harmless) if is_chosen else (harmless, argument.text)
    draft.replace(argument, f"{draft.torch}.where({condition.text}, {', '.join(choices)})")
    yield draft.proposal("mask the argument as well as the result")


def _least_of_dtype(value: Value, fill: float) -> Iterator[Proposal]:
    code = code_of(value)
    if code is None:
        return
    if isinstance(code.node, ast.Subscript) and isinstance(code.statement.node, ast.Assign):
        tensor, literal = code.of(code.node.value), code.of(code.statement.node.value)
    elif len(code.operands) > 1:
        tensors = (each for each in code.operands[code.name == "where" :] if each.resolved.number is None)
        tensor, literal = next(tensors, code), code.keywords.get("value") or code.operands[-1]
    else:
        return
    draft = Draft(code)
    if tensor != code and tensor != literal:
        name = _named_in_place(draft, tensor)
        draft.replace(literal, f"{draft.torch}.finfo({name}.dtype).{'min' if fill < 0 else 'max'}")
        yield draft.proposal("fill with the end of the dtype's range")


def _added_mask(value: Value) -> Iterator[Proposal]:
    call = call_of(value)
    for position, bias in enumerate(value.args[:2]):
        is_mask = (
            isinstance(bias, Value) and bias.fact.likely.min == value.dtype.min and bias.fact.likely.max <= 0
        )
        if call and is_mask and isinstance(call.node, ast.BinOp):
            draft = Draft(call)
            name, scores = draft.variable(call.operands[position], "bias"), call.operands[1 - position]
            draft.replace(call, f"{draft.torch}.where({name} < 0, {name}, {scores.text})")
            yield draft.proposal("select the mask's value instead of adding it", "masked scores become equal")


def _infinite_operand(value: Value) -> Iterator[Proposal]:
    """In `0 * -inf` the infinite factor, and in `-inf - -inf` the one that is taken away."""
    for position in (1, 0) if value.name == "mul" else (1,) if value.name == "sub" else ():
        operand, code = value.args[position], operand_of(value, position)
        if code and isinstance(operand, Value) and _can_be_minus_infinity(operand):
            draft = Draft(code)
            name = draft.variable(code, "term" if value.name == "mul" else "shift")
            draft.replace(code, f"{name}.masked_fill({name} == -{draft.torch}.inf, 0)")
            what = "0 * -inf becomes 0" if value.name == "mul" else "-inf - -inf becomes -inf"
            yield draft.proposal("replace the infinity first", what)
            return


def _can_be_minus_infinity(value: Value) -> bool:
    return anywhere(value.fact.likely.ninf) or any(each.value == -math.inf for each in value.fact.specials)


def _fused_attention(value: Value) -> Iterator[Proposal]:
    """`nn.MultiheadAttention` keeps such a row finite, unless it is asked for its weights."""
    call = code_of(value) if value.info.called_as == "multi_head_attention_forward" else None
    if call is None or not call.operands or "need_weights" in call.keywords:
        return
    match call.statement.node:
        case ast.Assign([ast.Tuple([_, ast.Name("_")])]):
            pass
        case _ if next(call.around()).text.endswith("[0]"):
            pass
        case _:
            return
    (draft := Draft(call)).add_argument(call, "need_weights=False")
    yield draft.proposal("use the fused attention", "a row that is all masked becomes 0")


def _finite_mask(value: Value, choice: str, *, is_summed: bool) -> Iterator[Proposal]:
    """The dtype's least value would overflow in a sum, so a mask that is added up gets a round number."""
    fills = [
        (each, code)
        for each in match.producers([value], lambda _: True, 4 * match.DEPTH)
        if (code := code_of(each)) and (each.has_non_finite_literal or each.fact.proven.value == -math.inf)
    ]
    literals: dict[Code, tuple[Value, Code]] = {}
    for fill, code in fills:
        is_stored = isinstance(code.node, ast.Subscript)
        for part in (code.statement if is_stored else code).parts():
            if isinstance(part.node, ast.expr) and _MINUS_INFINITY.fullmatch(part.resolved.text):
                literals.setdefault(part.resolved, (fill, code))
    if len({each.file for each in literals}) != 1:
        return
    draft = Draft(next(iter(literals)))
    for literal, (fill, code) in literals.items():
        tensors = (
            code.operands[code.name == "where" :]
            if code.operands
            else [code.of(code.node.value)]
            if isinstance(code.node, ast.Subscript)
            else []
        )
        tensor = next((each for each in tensors if each.is_variable and each.resolved != literal), None)
        if is_summed or tensor is None or literal.statement != code.statement or code.name.startswith("full"):
            draft.replace(literal, "-1e4" if fill.dtype.is_narrow else "-1e30")
        else:
            draft.replace(literal, f"{draft.torch}.finfo({tensor.text}.dtype).min")
    yield draft.proposal("mask with a finite value", choice)


def _named_in_place(draft: Draft, code: Code) -> str:
    name = draft.variable(code, "scores")
    if name != code.text:
        draft.replace(code, name)
    return name
