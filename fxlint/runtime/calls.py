"""Reading the calls in dynamo's graphs: what they write to, and which arguments are indices."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxlint.capture.dynamo.graphs import name_of
from fxlint.torch_compat.dynamo import example_of, has_elements

_AUGMENTED = {
    "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul", "ilshift", "irshift",
}  # fmt: skip
_ALONG_AN_AXIS = {
    "gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy",
    "index_fill", "index_reduce",
}  # fmt: skip
_ARITHMETIC = {
    "add", "sub", "subtract", "rsub", "mul", "multiply", "neg", "negative", "abs", "pow", "square", "addcmul",
    "sum", "prod", "cumsum", "cumprod", "matmul", "mm", "bmm", "mv", "dot", "outer", "einsum", "diff",
    "scatter_add", "index_add",
}  # fmt: skip
_SHIFTS = {"lshift", "bitwise_left_shift"}
_DIVISIONS = {
    "truediv",
    "true_divide",
    "divide",
    "floordiv",
    "floor_divide",
    "div",
    "mod",
    "remainder",
    "fmod",
}
_MASKS = (torch.bool, torch.uint8)


def example(argument: Any) -> Any:
    """An argument of a node, with dynamo's fake tensor for each node in it."""
    return fx.node.map_arg(argument, example_of)


def plain_name(node: fx.Node) -> str:
    """The name of a call, the same for its in-place forms."""
    name = name_of(node).strip("_")
    return name[1:] if name in _AUGMENTED else name


def destination(node: fx.Node) -> fx.Node | None:
    """The tensor that a call writes its result to."""
    name = name_of(node)
    is_in_place = name.strip("_") in (*_AUGMENTED, "setitem") or (name.endswith("_") and name[-2:] != "__")
    if name in ("and_", "or_", "not_") or not node.args:
        return None
    written = node.args[0] if is_in_place or node.kwargs.get("inplace") else node.kwargs.get("out")
    return written if isinstance(written, fx.Node) else None


def operands(node: fx.Node) -> list[fx.Node]:
    """The arguments whose values a call reads."""
    unread = node.kwargs.get("out")
    if plain_name(node) in ("type_as", "to"):
        return node.all_input_nodes[:1]
    return [each for each in node.all_input_nodes if each is not unread]


def cast_operand(node: fx.Node) -> Any:
    """The tensor that a call converts to another dtype."""
    position = {"setitem": 2, "copy": 1, "index_put": 2, "new_tensor": 1}.get(plain_name(node), 0)
    return node.args[position] if position < len(node.args) else None


def divisor(node: fx.Node) -> Any:
    return _argument(node, 1, "other") if plain_name(node) in _DIVISIONS else None


def softmax_arguments(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The scores and the axis, for a softmax that keeps their dtype and has something in each row."""
    scores, axis = _argument(node, 0, "input"), _argument(node, 1, "dim")
    if plain_name(node) not in ("softmax", "log_softmax") or type(axis) is not int:
        return None
    given, result = example(scores), example(node)
    is_plain = isinstance(given, torch.Tensor) and given.dim() and given.dtype == result.dtype
    return (scores, axis) if is_plain and has_elements(given.shape[axis]) else None


def arithmetic(node: fx.Node) -> tuple[str, bool] | None:
    """The name of a call that can wrap and that `in_float64` can repeat, and whether it is an operator."""
    name = plain_name(node)
    if name not in _ARITHMETIC | _SHIFTS or "out" in node.kwargs:
        return None
    return name, getattr(node.target, "__module__", None) == "_operator"


def in_float64(name: str, is_operator: bool, args: Any, kwargs: Any) -> Any:
    """The result that integer arithmetic would have if nothing wrapped."""

    def widened(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float64
        return value.to(torch.float64) if isinstance(value, torch.Tensor) else value

    index = 2 if name in _ALONG_AN_AXIS else None
    args = [arg if position == index else widened(arg) for position, arg in enumerate(args)]
    named = {key: arg if key == "index" else widened(arg) for key, arg in kwargs.items()}
    if name in _SHIFTS:
        x, bits = args + list(named.values())
        return x * 2.0**bits
    return getattr(operator if is_operator else torch, name)(*args, **named)


def has_sparse_gradient(node: fx.Node) -> bool:
    position = {"embedding": 6, "embedding_bag": 7}.get(plain_name(node), len(node.args))
    return bool(_argument(node, position, "sparse") or node.kwargs.get("sparse_grad"))


def write_back(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return tensor.copy_(value)


def replace_last(node: fx.Node, old: fx.Node, new: fx.Node) -> None:
    """Replace one use of an argument: in `x[i, i]` each has its own axis, and in `x[x]` one is no index."""
    uses: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), lambda each: uses.append(each) if each is old else None)
    is_value = plain_name(node) == "setitem" and node.args[2] is old
    skipped = iter([False] * (len(uses) - 1 - is_value) + [True, False])
    node.args, node.kwargs = fx.node.map_arg(
        (node.args, node.kwargs), lambda each: new if each is old and next(skipped) else each
    )


@dataclass(frozen=True)
class Index:
    """An argument that picks positions along one axis of another."""

    index: fx.Node
    table: fx.Node | int
    """The tensor that is indexed, or its length."""
    axis: Any = 0
    """None if the tensor counts as flat."""
    from_end: bool = False
    ignored: int | None = None


def indices(node: fx.Node) -> list[Index]:
    found = _indices(node, plain_name(node))
    return [each for each in found if isinstance(each.index, fx.Node) and _is_index(example(each.index))]


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.int32)


def _indices(node: fx.Node, name: str) -> Iterator[Index]:
    first = _argument(node, 0, "input")
    if name in ("getitem", "setitem", "index_put") and isinstance(example(first), torch.Tensor):
        yield from _subscripts(first, _argument(node, 1, "indices"))
    elif name in _ALONG_AN_AXIS:
        yield Index(_argument(node, 2, "index"), first, _argument(node, 1, "dim"), name == "index_fill")
    elif name == "take_along_dim":
        yield Index(_argument(node, 1, "indices"), first, _argument(node, 2, "dim"), from_end=True)
    elif name in ("take", "put"):
        yield Index(_argument(node, 1, "index"), first, None, from_end=True)
    elif node.target is torch.embedding:
        yield Index(_argument(node, 1, "indices"), _argument(node, 0, "weight"))
    elif name in ("embedding", "embedding_bag"):
        yield Index(first, _argument(node, 1, "weight"))
    elif name == "one_hot" and _argument(node, 1, "num_classes", -1) != -1:
        yield Index(_argument(node, 0, "tensor") or first, _argument(node, 1, "num_classes"))
    elif name in ("nll_loss", "cross_entropy"):
        axis, ignored = min(example(first).dim() - 1, 1), _argument(node, 4, "ignore_index", -100)
        yield Index(_argument(node, 1, "target"), first, axis, ignored=ignored)


def _subscripts(table: fx.Node, subscript: Any) -> Iterator[Index]:
    parts = list(subscript) if isinstance(subscript, tuple | list) else [subscript]

    def axes_of(part: Any) -> int:
        value = example(part)
        if isinstance(value, torch.Tensor) and value.dtype in _MASKS:
            return value.dim()
        return 0 if value is None or value is Ellipsis or isinstance(value, bool) else 1

    axis = 0
    for part in parts:
        yield Index(part, table, axis, from_end=True)
        axis += example(table).dim() - sum(map(axes_of, parts)) if part is Ellipsis else axes_of(part)


def length_of(table: Any, axis: int | None) -> Any:
    if not isinstance(table, torch.Tensor):
        return table
    return table.numel() if axis is None or not table.dim() else table.shape[axis]


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)
