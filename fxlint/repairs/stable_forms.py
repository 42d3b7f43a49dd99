"""The same function in a form that neither overflows nor underflows: `log_softmax`, `softmax`, a shift."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from fxlint.analysis import match
from fxlint.analysis.index_maps import reduced_axes
from fxlint.analysis.ir import Value
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.repairs.code import Code, atom
from fxlint.repairs.fault import Fault, call_of, operand_of
from fxlint.repairs.proposal import Draft, Proposal

_PICKS = ("gather", "view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute")


def proposals(fault: Fault) -> Iterator[Proposal]:
    overflows = [fault.value] if fault.hazard is Hazard.OVERFLOW else []
    exponentials = [each for each in (*overflows, *fault.underflows) if each.name == "exp"]
    later = match.consumers(overflows, lambda each: each.dtype.is_float, match.DEPTH)
    for value in (fault.value, *later):
        if value.has(Trait.LOGARITHM) and (call := call_of(value)):
            yield from _in_log_space(call)
        elif exponentials and (call := call_of(value)):
            yield from _as_softmax(call)
            yield from _as_sigmoid(call)
    for each in exponentials:
        yield from _shifted(each)


class _Inliner:
    """Looks through variables. One that is used nowhere else goes, and the others' arguments get a name."""

    def __init__(self, site: Code) -> None:
        self.draft, self._site = Draft(site), site
        self._moved = {site.statement}
        self._looked_through: set[Code] = set()

    def open(self, code: Code) -> Code:
        if (definition := code.definition) is None:
            return code
        self._looked_through.add(code)
        return definition

    def finish(self, replaced: Code, text: str) -> Draft:
        self.draft.replace(replaced, text)
        return self.draft

    def settle(self) -> None:
        """Call once the shape is known to match, and before asking for any text."""
        gone = set(self._looked_through)
        for name in sorted(self._looked_through, key=lambda each: each.start, reverse=True):
            statement = name.resolved.statement
            uses = (each for each in name.scope if each.text == name.text and each.start >= statement.end)
            is_unused = all(each in gone and each.statement in self._moved for each in uses)
            if is_unused and statement not in self._moved:
                self._moved.add(statement)
                self.draft.remove(statement)

    def text(self, code: Code) -> str:
        if code.statement in self._moved or not any(isinstance(each.node, ast.Call) for each in code.parts()):
            return code.text
        name = self.draft.variable(code, "logits")
        self.draft.replace(code, name)
        return name


def _in_log_space(call: Code) -> Iterator[Proposal]:
    if call.name not in ("log", "log1p") or not call.operands:
        return
    inliner, argument = _Inliner(call), call.operands[0]
    form: Form | None
    if call.name == "log1p":
        inner = inliner.open(argument)
        form = ("softplus", inner.operands[0]) if inner.name == "exp" else None
    else:
        form = _log_form(argument, inliner)
    if form is not None:
        inliner.settle()
        text = _spelled(form, inliner)
        named = re.findall(r"logsumexp|logaddexp|log_softmax|logsigmoid|softplus", text)
        yield inliner.finish(call, text).proposal(f"use `{named[-1]}`" if named else "stay in log space")


Form = tuple[object, ...]
"""A logarithm that is worked out: what to do, and its parts, which are forms or code."""


def _log_form(code: Code, inliner: _Inliner) -> Form | None:
    """None unless an exponential cancels somewhere inside."""
    form = _form_of(code.resolved, inliner)
    if form is not None:
        inliner.open(code)
    return form


def _form_of(code: Code, inliner: _Inliner) -> Form | None:
    name, operands = code.name, code.operands
    if isinstance(code.node, ast.Subscript):
        inner = _log_form(code.of(code.node.value), inliner)
        return inner and ("method", inner, f"[{ast.unparse(code.node.slice).strip('()')}]")
    if not operands:
        return None
    if name in ("exp", "sigmoid", "softmax"):
        return name, operands[0], code
    if name in ("add", "sub") and len(operands) == 2:
        one, other = operands if name == "sub" or operands[0].number == 1 else operands[::-1]
        if one.number == 1 and other.resolved.name == ("exp" if name == "add" else "sigmoid"):
            return "softplus" if name == "add" else "complement", inliner.open(other).operands[0]
        if name == "add" and all(each.resolved.name == "exp" for each in operands):
            return "logaddexp", *(inliner.open(each).operands[0] for each in operands)
    is_dot = (
        name == "einsum"
        and len(operands) == 3
        and re.fullmatch(r"""['"](\w*)(\w),\1\2->\1['"]""", operands[0].text)
    )
    if is_dot or (name in ("mul", "div") and len(operands) == 2):
        parts = [_log_form(each, inliner) or ("log", each) for each in operands[-2:]]
        if all(each[0] == "log" for each in parts):
            return None
        product = ("-" if name == "div" else "+", *parts)
        return ("method", product, ".logsumexp(-1)") if is_dot else product
    if name in ("sum", "prod", *_PICKS) and (inner := _log_form(operands[0], inliner)):
        arguments = ", ".join(code.arguments_from(1))
        if name == "sum":
            return "method", inner, f".logsumexp({arguments})" if arguments else ".flatten().logsumexp(0)"
        return "method", inner, f".{'sum' if name == 'prod' else name}({arguments})"
    return None


def _spelled(form: Form, inliner: _Inliner) -> str:
    draft = inliner.draft
    match form:
        case ("exp", Code() as argument, _):
            return inliner.text(argument)
        case ("sigmoid", Code() as argument, _):
            return f"{draft.functional}.logsigmoid({inliner.text(argument)})"
        case ("complement", Code() as argument):
            return f"{draft.functional}.logsigmoid(-{atom(inliner.text(argument))})"
        case ("softplus", Code() as argument):
            return f"{draft.functional}.softplus({inliner.text(argument)})"
        case ("softmax", Code() as argument, Code() as call):
            return f"{atom(inliner.text(argument))}.log_softmax({', '.join(call.arguments_from(1))})"
        case ("logaddexp", Code() as first, Code() as second):
            return f"{draft.torch}.logaddexp({inliner.text(first)}, {inliner.text(second)})"
        case ("log", Code() as factor) if factor.number is not None:
            return f"{draft.math}.log({factor.text})"
        case ("log", Code() as factor):
            return f"{draft.torch}.log({inliner.text(factor)})"
        case ("method", tuple(inner), str(call)):
            return atom(_spelled(inner, inliner)) + call
        case (str(sign), tuple(first), tuple(second)):
            return f"{_spelled(first, inliner)} {sign} {atom(_spelled(second, inliner))}"
    raise AssertionError(form)


def _as_softmax(quotient: Code) -> Iterator[Proposal]:
    """`e / e.sum(dim)`, where `e` is `exp(x)` or that times a mask, with or without an epsilon."""
    if quotient.name != "div" or isinstance(quotient.node, ast.stmt) or len(quotient.operands) != 2:
        return
    inliner = _Inliner(quotient)
    terms, total = quotient.operands[0], inliner.open(quotient.operands[1])
    has_epsilon = total.name == "add" and total.operands[0].resolved.name == "sum"
    total = inliner.open(total.operands[0]) if has_epsilon else total
    axis = total.argument(1, "dim", "axis")
    if total.name != "sum" or total.operands[0].text != terms.text:
        return
    if axis is not None and (isinstance(axis.node, ast.Tuple | ast.List) or len(total.arguments_from(1)) < 2):
        return
    inliner.open(total.operands[0])
    terms, mask = inliner.open(terms), None
    if terms.name == "mul":
        factor, mask = sorted(terms.operands, key=lambda each: each.resolved.name != "exp")
        terms = inliner.open(factor)
    if terms.name != "exp" or (mask and not mask.is_variable) or axis is None:
        return
    inliner.settle()
    draft, logits = inliner.draft, inliner.text(terms.operands[0])
    if mask is None:
        choice = "the epsilon goes" if has_epsilon else None
        yield inliner.finish(quotient, f"{atom(logits)}.softmax({axis.text})").proposal(
            "use `softmax`", choice
        )
    else:
        logits = logits if logits.isidentifier() else draft.assign(quotient, "logits", logits)
        masked = f"{logits}.masked_fill({mask.text} == 0, {draft.torch}.finfo({logits}.dtype).min)"
        inliner.finish(quotient, f"{masked}.softmax({axis.text}) * {mask.text}")
        yield draft.proposal("use `softmax`", "a row that is all masked becomes 0")


def _as_sigmoid(quotient: Code) -> Iterator[Proposal]:
    """`1 / (1 + exp(-x))` and `exp(x) / (1 + exp(x))`."""
    if quotient.name != "div" or isinstance(quotient.node, ast.stmt) or len(quotient.operands) != 2:
        return
    inliner, (top, bottom) = _Inliner(quotient), quotient.operands
    match _log_form(bottom, inliner):
        case ("softplus", Code() as exponent):
            is_ratio = top.resolved.name == "exp" and inliner.open(top).operands[0].text == exponent.text
            if is_ratio or top.number == 1:
                inliner.settle()
                text = inliner.text(exponent)
                if not is_ratio:
                    is_negated = isinstance(exponent.node, ast.UnaryOp) and text.startswith("-")
                    text = text[1:] if is_negated else f"-{atom(text)}"
                yield inliner.finish(quotient, f"{inliner.draft.torch}.sigmoid({text})").proposal(
                    "use `sigmoid`"
                )


def _shifted(exponential: Value) -> Iterator[Proposal]:
    """Subtract the maximum over whatever the terms are summed over, if they are then divided by that sum."""
    argument = operand_of(exponential, 0)
    for total in exponential.users if argument else ():
        later = match.consumers([total], lambda each: each.is_copy or each.name == "add", match.NEAR)
        quotients = (each for each in later if each.name == "div" and each.args[0] is not total)
        if argument is None or total.info.phase != "forward" or not any(quotients):
            continue
        draft = Draft(argument)
        name = draft.variable(argument, "logits")
        if peak := _peak(name, total, argument):
            draft.replace(argument, f"{name} - {draft.assign(argument, 'peak', peak[0])}{peak[1]}")
            yield draft.proposal("subtract the maximum")


def _peak(name: str, total: Value, argument: Code) -> tuple[str, str] | None:
    """The maximum, and the index that gives each term its own."""
    if total.name == "sum":
        axes = [axis - len(total.args[0].shape) for axis in reduced_axes(total)]
        return f"{name}.detach().amax({axes[0] if len(axes) == 1 else tuple(axes)}, keepdim=True)", ""
    call = call_of(total)
    if call is None or call.name not in ("index_add", "scatter_add") or len(call.operands) != 4:
        return None
    start, axis, index, _ = call.operands
    start = start.resolved
    shape = ", ".join(each.text for each in start.operands[start.is_method :])
    if start.name not in ("zeros", "new_zeros") or not index.holds_at(argument):
        return None
    reduce = "index_reduce" if call.name == "index_add" else "scatter_reduce"
    arguments = f'{axis.text}, {index.text}, {name}.detach(), "amax", include_self=False'
    pick = "index_select" if call.name == "index_add" else "gather"
    picked = (
        f"[{index.text}]"
        if (pick, axis.number) == ("index_select", 0)
        else f".{pick}({axis.text}, {index.text})"
    )
    return f"{name}.new_zeros({shape}).{reduce}({arguments})", picked
