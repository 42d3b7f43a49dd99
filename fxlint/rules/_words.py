"""Wording that several rules share."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from fxlint.analysis.ir import Alarm, Value
from fxlint.analysis.relations.wrapping import first_sizes
from fxlint.domain.dtypes import DType
from fxlint.source.syntax import assigned_name, expression_at, short_text
from fxlint.spelling import number

_MODULES = {"torch", "F", "math", "special", "linalg", "functional"}
_OPERATORS = {
    ast.Div: {"div", "reciprocal"}, ast.FloorDiv: {"floor_divide"}, ast.Mod: {"remainder"}, ast.Pow: {"pow"},
}  # fmt: skip
_SPOKEN = {
    "fxlint::square": "square", "fxlint::add_square": "sum of squares",
    "mul": "product", "add": "sum", "sub": "difference", "rsub": "difference",
    "div": "quotient", "reciprocal": "quotient", "pow": "power", "prod": "product",
    "cumprod": "running product",
    "cumsum": "running sum", "mm": "matrix product", "bmm": "matrix product", "addmm": "matrix product",
    "baddbmm": "matrix product", "linalg_vector_norm": "norm", "_to_copy": "cast", "fxlint::cast": "cast",
    "amax": "max", "amin": "min", "__lshift__": "shift", "bitwise_left_shift": "shift", "neg": "negation",
    "scatter_add": "sum", "index_add": "sum",
}  # fmt: skip


def op_name(value: Value) -> str:
    """An op as a sentence names it."""
    name = value.info.decomposed_from or value.name
    return _SPOKEN.get(name, name.rpartition(":")[2].strip("_").removeprefix("special_"))


def operand_code(value: Value, position: int = 0) -> str | None:
    """The source of an op's argument, where the line shows the op itself and not a function around it."""
    node = expression_at(value.location)
    if isinstance(node, ast.BinOp | ast.AugAssign) and value.name in _OPERATORS.get(type(node.op), ()):
        sides = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)
        return _atom(sides[1 if value.name == "reciprocal" else position])
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None
    if node.func.attr.strip("_").removeprefix("arc") not in (value.name.strip("_"), value.name[1:]):
        return None
    receiver = node.func.value
    is_function = (
        receiver.id if isinstance(receiver, ast.Name) else getattr(receiver, "attr", "")
    ) in _MODULES
    operands = node.args if is_function else [receiver, *node.args]
    return _atom(operands[position]) if position < len(operands) else None


def _atom(node: ast.AST) -> str | None:
    """Source to which a method call can be appended."""
    text = short_text(node)
    return text and (
        text if isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript) else f"({text})"
    )


def subject(code: str | None, otherwise: str) -> str:
    """The code in backticks, or else a description."""
    if code is None:
        return otherwise
    node = ast.parse(code, mode="eval").body
    while (inner := _reshaped(node)) is not None:
        node = inner
    return f"`{ast.unparse(node)}`"


def _reshaped(node: ast.expr) -> ast.expr | None:
    """The `count` of `count[:, None]` or `count.unsqueeze(1)`, which reads better in a sentence."""
    if isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        return node.value if {ast.unparse(part) for part in parts} <= {":", "None", "..."} else None
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return node.func.value if is_method and node.func.attr in ("unsqueeze", "expand_as", "float") else None  # type: ignore[attr-defined]


def result_name(value: Value, otherwise: str) -> str:
    """The variable that holds an op's result, if the line assigns it directly."""
    name = value.info.source.name if value.info.source else assigned_name(value.location)
    return f"`{name}`" if name else otherwise


def can(alarm: Alarm, verb: str = "be", *, plural: bool = False) -> str:
    """ "is", "can be" or "may be", by the strength of the evidence."""
    if alarm.is_certain and plural:
        return "are" if verb == "be" else verb
    if alarm.is_certain:
        return "is" if verb == "be" else f"{verb}es" if verb.endswith(("ch", "ss")) else f"{verb}s"
    return f"can {verb}" if alarm.has_cause else f"may {verb}"


def epsilon(dtype: DType) -> str:
    """A guard against 0 that the dtype can hold, and whose reciprocal it can hold too."""
    return "1e-4" if dtype.is_narrow else "1e-8"


def off_the_pole(code: str | None) -> str:
    """The repair for a complex argument, which has no `clamp`."""
    name = code if code and code.isidentifier() else "z"
    return f"replace the zeros first, as in `torch.where({name} == 0, 1e-8, {name})`"


def margin(dtype: DType) -> str:
    """A guard that survives being taken from 1."""
    return {"float16": "1e-3", "bfloat16": "1e-2"}.get(dtype.name, "1e-6")


def from_which_size(alarm: Alarm, dims: Mapping[str, tuple[int, int]]) -> str | None:
    """Such as "from N = 46,341", for a limit that a named size passes."""
    sizes = first_sizes(alarm, dims)
    if sizes is None:
        return None
    first, *others = (f"{name} = {number(size)}" for name, size in sizes.items())
    return f"from {first}" + (f" when {' and '.join(others)}" if others else "")


def likely_span(value: Value) -> str:
    likely = value.fact.likely
    return f"[{number(likely.min)}, {number(likely.max)}]"
