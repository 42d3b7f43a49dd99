"""The descriptions of inputs that users write, such as `labels=int64[B] in 0..18`."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from fxlint.config import DTYPE_SPELLINGS, FLOAT8_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, dtype_name
from fxlint.errors import UsageError
from fxlint.limits import (
    MAX_DEPTH,
    MAX_DIGITS,
    LimitError,
    check_name,
    check_value,
    limited,
    too_deep,
    too_many_digits,
)
from fxlint.spelling import excerpt
from fxlint.targets.expressions import Quantity, parse_quantity, size_names
from fxlint.targets.paths import canonical

_TENSOR = re.compile(r"(?P<dtype>[A-Za-z][\w.]*)\s*(?:\[(?P<square>[^\]]*)\]|\((?P<round>.*?)\)(?=\s+\w|$))")
_GRAD = re.compile(r"(?<!\S)(?:requires_)?grad(?!\S)")
_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf, "-inf": -math.inf}
_EXAMPLE = "x=float32[B,3,224,224]"
_MAX_AXES = 32
"""Numpy broadcasts no more."""


@dataclass(frozen=True)
class TensorSpec:
    """`logits=float32[B,19] in -10..10 grad`. A bound of None is open."""

    name: str
    dtype: str
    shape: tuple[Quantity, ...]
    low: Quantity | None = None
    high: Quantity | None = None
    grad: bool = False


@dataclass(frozen=True)
class SizeSpec:
    """`n=N`: a Python int that follows the named sizes."""

    name: str
    size: Quantity


@dataclass(frozen=True)
class ValueSpec:
    """`gamma=0.5`: a constant."""

    name: str
    value: Any


Spec: TypeAlias = TensorSpec | SizeSpec | ValueSpec


def parse_specs(texts: Iterable[str], dims: Collection[str] = ()) -> tuple[Spec, ...]:
    """Parse the specs of one call. `dims` names the sizes that were given a range."""
    pairs = assignments(texts, "input", _EXAMPLE, nested=True)
    specs: dict[str, Spec] = {}
    sizes = set(dims)
    # Tensors first: whether `n=edges` is a size or a word depends on the shapes.
    for name in sorted(pairs, key=lambda name: not _is_tensor(pairs[name])):
        text = pairs[name]
        try:
            specs[name] = _tensor(name, text) if _is_tensor(text) else _scalar(name, text, sizes)
        except UsageError as error:
            raise UsageError(f"in the input `{name}={excerpt(text)}`: {error}") from None
        sizes.update(sizes_in(specs[name]))
    return tuple(specs[name] for name in pairs)


def spec_text(spec: Spec) -> str:
    """The text that parses to this spec."""
    if isinstance(spec, ValueSpec):
        return f"{spec.name}={spec.value!r}"
    if isinstance(spec, SizeSpec):
        return f"{spec.name}={_written(spec.size)}"
    text = f"{spec.name}={spec.dtype}[{','.join(map(_written, spec.shape))}]"
    if spec.low is not None or spec.high is not None:
        text += f" in {_written(spec.low)}..{_written(spec.high)}"
    return f"{text} grad" if spec.grad else text


def _written(quantity: Quantity | None) -> str:
    return "" if quantity is None else str(quantity).replace(" ", "")


def sizes_in(spec: Spec) -> list[str]:
    """The named sizes that a spec uses, in order of appearance."""
    return list(dict.fromkeys(name for part in quantities_in(spec) for name in size_names(part)))


def quantities_in(spec: Spec) -> list[Quantity]:
    """A spec's axes and bounds, or its size."""
    if isinstance(spec, ValueSpec):
        return []
    parts = [spec.size] if isinstance(spec, SizeSpec) else [*spec.shape, spec.low, spec.high]
    return [part for part in parts if part is not None]


def assignments(
    texts: Iterable[str], what: str, example: str, *, dotted: bool = False, nested: bool = False
) -> dict[str, str]:
    """Split each `NAME=VALUE`. A name may be such as `config.width` if `dotted`, and `xs[0]` if `nested`."""
    pairs = {}
    for text in limited(texts, f"{what}s"):
        check_value(text, f"the {what}")
        name, _, value = (part.strip() for part in text.partition("="))
        check_name(name)
        if name.count(".") + name.count("[") > MAX_DEPTH:
            raise too_deep(f"the name `{excerpt(name)}`")
        parts = name.split(".") if dotted else [name]
        path = canonical(name) if nested else name if all(map(str.isidentifier, parts)) else None
        if not path or not value:
            raise UsageError(f"cannot read the {what} `{excerpt(text)}`; write NAME=VALUE, as in `{example}`")
        if path in pairs:
            raise UsageError(f"the {what} `{name}` is given twice")
        pairs[path] = value
    return pairs


def parse_value(text: str) -> Any:
    """A Python literal or a dtype such as `torch.float16`. A word is a string: shells eat quotes."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.startswith("torch."):
        import torch

        return getattr(torch, dtype_name(text))
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        if re.fullmatch(rf"[+-]*[1-9]\d{{{MAX_DIGITS},}}", text):  # Python refuses to read it.
            raise too_many_digits("the value") from None
        if re.fullmatch(r"[\w./:+-]+", text):
            return text
        examples = "0.5, True, [1, 2] or 'two words'"
        raise UsageError(f"`{excerpt(text)}` is not a Python literal such as {examples}") from None
    check_value(value, "the value")
    return value


def _is_tensor(text: str) -> bool:
    return re.match(r"[A-Za-z][\w.]*\s*[\[(]", text) is not None


def _tensor(name: str, text: str) -> TensorSpec:
    match = _TENSOR.match(text)
    if match is None:
        raise UsageError(f"the shape is not closed; write it as in `{_EXAMPLE}`")
    axes = (match["square"] or match["round"] or "").strip().removesuffix(",")
    if axes.count(",") >= _MAX_AXES:
        raise LimitError(f"a tensor has at most {_MAX_AXES} axes")
    shape = tuple(_axis(axis) for axis in axes.split(",")) if axes else ()
    rest, grads = _GRAD.subn("", text[match.end() :])
    spec = TensorSpec(name, dtype_name(match["dtype"]), shape, grad=grads > 0)
    if spec.grad and spec.dtype in (*INTEGER_DTYPES, "bool"):
        raise UsageError(f"`grad` needs a float dtype, not {spec.dtype}")
    return _with_range(spec, rest.strip()) if rest.strip() else spec


def _axis(text: str) -> Quantity:
    if not text.strip():
        raise UsageError("the shape has an empty axis")
    size = parse_quantity(text)
    if isinstance(size, float) or (isinstance(size, int) and size < 0):
        raise UsageError(
            f"an axis is a whole number from 0 up, or a name such as B, not `{excerpt(text.strip())}`"
        )
    return size


def _with_range(spec: TensorSpec, text: str) -> TensorSpec:
    match = re.fullmatch(r"in\s+(.*?)\.\.(.*)", text)
    if match is None:
        raise UsageError(
            f"cannot read `{excerpt(text)}`; a shape may be followed by `in LO..HI` and by `grad`"
        )
    if spec.dtype not in (*FLOAT_DTYPES, *FLOAT8_DTYPES, *INTEGER_DTYPES):
        raise UsageError(f"a {spec.dtype} tensor takes no range")
    low, high = _bound(match[1], spec.dtype, -math.inf), _bound(match[2], spec.dtype, math.inf)
    if isinstance(low, int | float) and isinstance(high, int | float) and low > high:
        raise UsageError(f"the range {excerpt(low)}..{excerpt(high)} is empty")
    return replace(spec, low=low, high=high)


def _bound(text: str, dtype: str, open_end: float) -> Quantity | None:
    bound = parse_quantity(text) if text.strip() else open_end
    if bound == open_end:
        return None
    if bound == -open_end:
        raise UsageError("the range holds no finite value")
    if isinstance(bound, float) and dtype in INTEGER_DTYPES:
        if not bound.is_integer():
            raise UsageError(f"the bounds of an {dtype} tensor are whole numbers, not {bound}")
        return int(bound)
    return bound


def _scalar(name: str, text: str, sizes: Collection[str]) -> SizeSpec | ValueSpec:
    if text in DTYPE_SPELLINGS:
        raise UsageError(
            f"a tensor needs a shape, as in {text}[B,8] or {text}[]; "
            f"the dtype itself is torch.{DTYPE_SPELLINGS[text]}"
        )
    try:
        quantity = parse_quantity(text)
    except LimitError:
        raise
    except UsageError:
        if re.match(r"\[[^\]]*\]\s+(grad|in)\b|\[[^\]'\"]*\b[A-Z]\b", text):
            raise UsageError(f"a tensor needs a dtype, as in `{name}=float32{excerpt(text)}`") from None
        return ValueSpec(name, parse_value(text))
    names = size_names(quantity)
    if not names:
        return ValueSpec(name, quantity)
    if all(size in sizes or (size.isupper() and size.lower() not in _WORDS) for size in names):
        return SizeSpec(name, quantity)
    return ValueSpec(name, parse_value(text))
