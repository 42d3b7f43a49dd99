"""Repairs for a reduction over too few elements, and for memory that holds nothing yet."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.repairs.code import Code
from fxlint.repairs.fault import Fault, call_of, code_of
from fxlint.repairs.proposal import Draft, Proposal

_ZEROED = {"empty": "zeros", "empty_like": "zeros_like", "new_empty": "new_zeros"}


def proposals(fault: Fault) -> Iterator[Proposal]:
    value = fault.value
    if fault.hazard is Hazard.UNINITIALIZED:
        yield from _zeros(Code.at(fault.flagged.finding.location))
    elif fault.hazard is Hazard.EMPTY and value.name.startswith("nll_loss"):
        yield from _mean_loss(code_of(value))
    elif fault.hazard is Hazard.EMPTY and (call := call_of(value)) and call.operands:
        if value.has(Trait.DEVIATION):
            yield from _deviation(call)
        elif call.name == "mean":
            yield _mean(call)
        elif call.name in ("min", "max", "amin", "amax"):
            yield from _extreme(call)


def _zeros(call: Code | None) -> Iterator[Proposal]:
    match call.node if call else None:
        case ast.Call(ast.Attribute(owner, name) as function) if call:
            draft = Draft(call)
            if zeroed := _ZEROED.get(name) or ("zeros" if name in ("Tensor", "FloatTensor") else None):
                draft.replace(call.of(function), f"{call.of(owner).atom}.{zeroed}")
                yield draft.proposal("start from zeros", "what is never written becomes 0")


def _count(name: str, call: Code) -> str:
    axis = call.argument(1, "dim", "axis")
    return f"{name}.size({axis.text})" if axis else f"{name}.numel()"


def _mean(call: Code) -> Proposal:
    draft = Draft(call)
    name = draft.variable(call.operands[0], "terms")
    draft.replace(call, f"{name}.sum({', '.join(call.arguments_from(1))}) / max({_count(name, call)}, 1)")
    return draft.proposal("divide the sum by a count of at least 1", "an empty mean becomes 0")


def _deviation(call: Code) -> Iterator[Proposal]:
    if call.name in ("std", "var") and call.keywords.keys().isdisjoint(("correction", "unbiased")):
        draft = Draft(call)
        name = draft.variable(call.operands[0], "samples")
        arguments = [*call.arguments_from(1), f"correction=1 if {_count(name, call)} > 1 else 0"]
        draft.replace(call, f"{name}.{call.name}({', '.join(arguments)})")
        yield draft.proposal("drop Bessel's correction for a single element", "its deviation becomes 0")


def _extreme(call: Code) -> Iterator[Proposal]:
    """`x[mask].min()`, with the shape kept."""
    picked = call.operands[0]
    if not isinstance(picked.node, ast.Subscript) or call.arguments_from(1):
        return
    draft, mask = Draft(call), picked.of(picked.node.slice)
    is_inverted = isinstance(mask.node, ast.UnaryOp) and isinstance(mask.node.op, ast.Invert)
    name, end = draft.variable(picked.of(picked.node.value), "values"), "max" if "min" in call.name else "min"
    dropped = mask.text[1:] if is_inverted else f"~{mask.atom}"
    draft.replace(picked, f"{name}.masked_fill({dropped}, {draft.torch}.finfo({name}.dtype).{end})")
    yield draft.proposal("mask instead of selecting", f"over nothing, it gives the dtype's {end}")


def _mean_loss(call: Code | None) -> Iterator[Proposal]:
    if call is None or not isinstance(call.node, ast.Call) or len(call.operands) != 2:
        return
    (scores, labels), draft = call.operands, Draft(call)
    name = draft.variable(labels, "targets")
    if call.name in ("cross_entropy", "nll_loss"):
        if not call.keywords.keys().isdisjoint(("weight", "reduction")):
            return
        ignored = call.keywords["ignore_index"].text if "ignore_index" in call.keywords else "-100"
        arguments = [scores.text, name, *call.arguments_from(2), 'reduction="sum"']
        total = f"{call.of(call.node.func).text}({', '.join(arguments)})"
        draft.replace(call, f"{total} / ({name} != {ignored}).sum().clamp(min=1)")
        title = "divide the sum by a count of at least 1"
    elif (criterion := call.of(call.node.func)).is_variable:
        logits = draft.variable(scores, "scores")
        kept = f"({name} != {criterion.text}.ignore_index).any()"
        draft.replace(call, f"{criterion.text}({logits}, {name}) if {kept} else 0 * {logits}.sum()")
        title = "skip a batch that has no label"
    else:
        return
    yield draft.proposal(title, "its loss becomes 0")
