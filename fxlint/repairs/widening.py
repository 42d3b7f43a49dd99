"""Computing in a wider dtype: `.long()` before index arithmetic, and one region of a function in float32."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fxlint.analysis import match
from fxlint.analysis.ir import Value, values_in
from fxlint.domain.dtypes import FLOAT32
from fxlint.domain.hazards import Hazard
from fxlint.ops.traits import Trait
from fxlint.repairs.code import NAMESPACES, Code
from fxlint.repairs.fault import Fault, call_of, code_of
from fxlint.repairs.proposal import Draft, Proposal
from fxlint.source.syntax import nodes_on_line

_RULES = ("half-overflow", "fp16-attention", "inexact-integer", "lossy-accumulation", "vanishing-epsilon")
_CASTS = ("half", "bfloat16", "float", "to", "type", "type_as")
_ENDS_THE_REGION = (*_CASTS, "double", "long", "int", "bool", "size", "numel", "argmax", "argsort", "len")
_PRODUCTS = ("matmul", "mm", "bmm", "einsum", "dot", "outer", "conv1d", "conv2d", "conv3d", "linear", "cdist")
_METADATA = ("shape", "dtype", "device", "ndim")


def proposals(fault: Fault) -> Iterator[Proposal]:
    value, code = fault.value, code_of(fault.value)
    if code is None or (fault.alarm and fault.alarm.flag.raises):
        return
    if any(each.is_weight for each in value.inputs) and call_of(value) is None and code.name not in _PRODUCTS:
        return  # It is a layer, whose weights no cast of its argument reaches.
    if fault.hazard is Hazard.WRAP:
        yield from _long(value)
        return
    if fault.alarm and (difference := fault.alarm.cancellation) and difference.dtype.name != "float64":
        yield from _against_cancellation(fault, difference)
    is_exact = fault.rule == "inexact-integer"
    is_small = value.dtype.is_float and value.dtype.eps > FLOAT32.eps
    is_for_range = fault.rule in _RULES or (fault.rule == "exp-overflow" and value.dtype.is_narrow)
    if not (is_for_range and (is_small or is_exact)) or value.dtype.is_float8:
        return
    reach = fault.alarm.flag.reach if fault.alarm and is_exact else 0
    wide = "double" if not is_small or abs(reach or 0) > FLOAT32.exact_integers else "float"
    earlier = _earlier_in_function(value, code)
    # A phase or a position is as coarse as the first op that rounded it.
    is_phase = any(each.has(Trait.PERIODIC) for each in match.consumers([value], lambda _: True))
    for starts in ([earlier, [value]] if is_phase else [[value], earlier])[: 1 + (len(earlier) > 1)]:
        for casts_back in (not is_exact, is_exact):
            if proposal := _Region(fault, code, wide).proposal(starts, casts_back=casts_back):
                yield proposal


def _against_cancellation(fault: Fault, difference: Value) -> Iterator[Proposal]:
    """The squares must be wide from the start. Float64 is slow on most GPUs, so it is never mere advice."""
    if code := code_of(difference):
        region = _Region(fault, code, "double" if difference.dtype is FLOAT32 else "float")
        if proposal := region.proposal(_earlier_in_function(difference, code), casts_back=True):
            yield replace(proposal, is_advice=False)


def _long(value: Value) -> Iterator[Proposal]:
    call = call_of(value)
    if call and not call.is_in_place and value.dtype.name != "int64" and not value.is_cast:
        for operand in _tensors_of(call, value)[:1]:
            (draft := Draft(call)).append(operand, ".long()")
            yield draft.proposal("widen before the arithmetic", "it is done in int64")


def _operands(code: Code) -> list[Code]:
    """With lists taken apart, and without literals."""
    if isinstance(code.node, ast.Subscript):
        return [code.of(code.node.value)]
    parts = (getattr(each.node, "elts", [each.node]) for each in code.operands)
    found = (code.of(node) for each in parts for node in each if not isinstance(node, ast.Constant))
    return [each for each in found if each.number is None]


def _tensors_of(code: Code, value: Value) -> list[Code]:
    """Its operands, without one that the recording shows to be a Python number."""
    operands = _operands(code)
    if isinstance(code.node, ast.BinOp) and len(operands) == 2 and len(list(values_in(value.node.args))) < 2:
        numbers = [each for each in value.node.args[:2] if isinstance(each, int | float)]
        # Either order of `2 * x` is recorded the same, so the form must tell.
        return sorted(operands, key=_looks_like_a_setting)[: 2 - len(numbers)]
    return operands


def _looks_like_a_setting(code: Code) -> bool:
    return code.is_variable and (code.text.isupper() or code.text.partition(".")[0] in ("self", "math"))


def _earlier_in_function(value: Value, code: Code) -> list[Value]:
    """The op, and those of its dtype that lead to it in its function, short of any layer."""
    scope = set(code.scope)

    def is_inside(each: Value) -> bool:
        is_own = code_of(each) in scope and not any(part.is_weight for part in each.inputs)
        return is_own and each.dtype is value.dtype and call_of(each) is not None

    return sorted(
        filter(is_inside, match.producers([value], is_inside, 4 * match.DEPTH)), key=lambda e: e.index
    ) or [value]


class _Region:
    """A wide value spreads by type promotion. Casts go where it starts, at products, and at its ends."""

    def __init__(self, fault: Fault, code: Code, wide: str) -> None:
        self._fault, self._code, self._wide = fault, code, wide
        self._draft, self._scope = Draft(code), code.scope
        self._widened: list[Code] = []
        self._narrowed: set[Code] = set()
        self._dtype: str | None = None
        """What the code calls the dtype that it had."""

    def proposal(self, starts: Sequence[Value], *, casts_back: bool) -> Proposal | None:
        if self._code.is_in_place:  # It would write to the wide copy.
            return None
        for value in starts:
            self._start(value)
        if not self._widened:
            return None
        products = [
            each
            for each in self._scope
            if each.name in _PRODUCTS and each.start >= self._code.statement.start
        ]
        if self._is_under_autocast():
            self._without_autocast(products)
        else:
            self._narrowed = set(self._exits())
            for product in products:
                self._match_operands(product)
            returned = (
                each for part in self._scope if isinstance(part.node, ast.Return) for each in _results(part)
            )
            ends = [*self._narrowed, *filter(self._is_wide, returned if casts_back else ())]
            for each in ends:
                self._draft.append(each, f".to({self._narrow_dtype()})")
        dtype = "float32" if self._wide == "float" else "float64"
        return self._draft.proposal(f"compute this in {dtype}", f"it was {self._fault.value.dtype}")

    def _start(self, value: Value) -> None:
        code = code_of(value)
        if code is None or (self._is_wide(code) and code.name not in _PRODUCTS):
            return
        if value.is_cast and code.name in _CASTS and code.is_method:
            self._recast(code, value)
        elif code.name in _PRODUCTS:
            self._match_operands(code, is_start=True)
        elif operands := _tensors_of(code, value):
            given = list(values_in(value.args))
            whole = [each for each, its in zip(operands, given, strict=False) if not its.dtype.is_float]
            self._widen(whole[0] if whole and self._fault.rule == "inexact-integer" else operands[0])
            if whole and (floats := [each for each in operands if each not in whole and each.is_variable]):
                self._dtype = f"{floats[0].text}.dtype"

    def _recast(self, call: Code, value: Value) -> None:
        source, target = call.operands[0], call.argument(1, "dtype")
        self._dtype = f"{self._draft.torch}.{value.dtype}"
        if target is not None:
            is_dtype = call.name != "type_as" and ("dtype" in target.text or "torch." in target.text)
            self._dtype = target.text if is_dtype or "dtype" in call.keywords else f"{target.atom}.dtype"
        if "dtype" in call.keywords:
            dtype = "float32" if self._wide == "float" else "float64"
            self._draft.replace(call.keywords["dtype"], f"{self._draft.torch}.{dtype}")
        else:
            is_wide_enough = value.args[0].dtype is FLOAT32 and self._wide == "float"
            self._draft.replace(call, source.text if is_wide_enough else f"{source.atom}.{self._wide}()")
        self._widened.append(call)

    def _widen(self, code: Code) -> None:
        self._draft.append(code, f".{self._wide}()")
        self._widened.append(code)

    def _match_operands(self, product: Code, *, is_start: bool = False) -> None:
        operands = _operands(product)[
            : None if product.name == "einsum" else 3 if "conv" in product.name else 2
        ]
        if is_start or any(map(self._is_wide, operands)):
            for each in [each for each in operands if not self._is_wide(each)]:
                self._widen(each)

    def _is_wide(self, code: Code) -> bool:
        node = code.node
        if code in self._narrowed:
            return False
        if code in self._widened:
            return True
        if isinstance(node, ast.Name):
            stores = [
                each.statement
                for each in self._scope
                if each.text == node.id
                and isinstance(getattr(each.node, "ctx", None), ast.Store)
                and each.statement.end <= code.start
            ]
            value = getattr(stores[-1].node, "value", None) if stores else None
            return value is not None and self._is_wide(code.of(value))
        if (
            code.name in _ENDS_THE_REGION
            or getattr(node, "attr", "") in _METADATA
            or isinstance(node, ast.Compare)
        ):
            return False
        inside = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        return any(self._is_wide(code.of(each)) for each in inside)

    def _exits(self) -> Iterator[Code]:
        """The last expression of this function on each way to a layer, which would refuse a wide input."""
        start, scope = self._fault.value, set(self._scope)
        last = {start: self._code}
        for value in self._fault.analysis.values[start.index + 1 :]:
            wide = next((each for each in value.inputs if each in last), None)
            if wide is None or value.info.phase != "forward" or value.dtype is not start.dtype:
                continue
            code = code_of(value)
            is_layer = not (value.is_pointwise or value.is_movement) and any(
                each.is_weight for each in value.inputs
            )
            is_called = any(Code.at(each) in scope for each in value.info.site.stack)
            if is_layer and not (code and code.name in _PRODUCTS and code in scope):
                yield from [last[wide]] * is_called
            elif is_called and not (value.is_cast and code and code.name in _CASTS):
                is_own = code in scope and code and (call_of(value) or isinstance(code.node, ast.Subscript))
                last[value] = code if code and is_own else last[wide]

    def _is_under_autocast(self) -> bool:
        frames = self._fault.value.info.site.stack
        blocks = (node for each in frames for node in nodes_on_line(each.file, each.line))
        items = (ast.unparse(item) for node in blocks if isinstance(node, ast.With) for item in node.items)
        return bool(self._fault.analysis.options.autocast) or any("autocast" in each for each in items)

    def _without_autocast(self, products: Sequence[Code]) -> None:
        """Autocast would narrow each product again. After a softmax it may."""
        first = self._code.statement
        block = [
            each
            for each in self._scope
            if isinstance(each.node, ast.stmt) and each.start[1] == first.start[1]
        ]
        softmax = min(
            (each.start for each in self._scope if "softmax" in each.name and self._is_wide(each)),
            default=None,
        )
        last = None
        for product in products:
            if product.statement in block and not (softmax and product.start > softmax):
                self._match_operands(product)
                last = product.statement if self._is_wide(product) else last
        if last is not None:
            header = f"with {self._draft.torch}.autocast({self._tensor_name()}.device.type, enabled=False):"
            self._draft.enclose([first, last], header)

    def _tensor_name(self) -> str:
        code = self._widened[0]
        while not code.is_variable or (getattr(code.node, "attr", "") in ("T", "mT")):
            inner = _operands(code) or [
                code.of(each) for each in ast.iter_child_nodes(code.node) if isinstance(each, ast.expr)
            ]
            code = next((each for each in inner if each.text not in NAMESPACES), inner[0])
        return code.text

    def _narrow_dtype(self) -> str:
        if self._dtype is None:
            name, start = self._tensor_name(), self._widened[0]
            is_kept = not any(
                each.text == name
                and isinstance(getattr(each.node, "ctx", None), ast.Store)
                and each.start >= start.statement.start
                for each in self._scope
            )
            self._dtype = (
                f"{name}.dtype" if is_kept else self._draft.assign(start, "input_dtype", f"{name}.dtype")
            )
        return self._dtype


def _results(statement: Code) -> list[Code]:
    value = getattr(statement.node, "value", None)
    return [] if value is None else [statement.of(each) for each in getattr(value, "elts", [value])]
