"""Tensors that are filled with one value, or with none."""

from __future__ import annotations

from typing import Any

from fxlint.domain.arrays import YES
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range
from fxlint.ops.call import Call
from fxlint.ops.casts import Operand, convert, fill_value
from fxlint.ops.table import model, pointwise
from fxlint.ops.traits import Trait


@model("zeros", "_efficientzerotensor", complex=True)
@model("zeros_like", "new_zeros", "zero", complex=True, shape_only=True)
def zeros(op: Call, *_: Any, **__: Any) -> Range:
    return Range(op.dtype, 0, 0, whole=True)


@model("ones", complex=True)
@model("ones_like", "new_ones", complex=True, shape_only=True)
def ones(op: Call, *_: Any, **__: Any) -> Range:
    # The bounds of a complex number hold for its imaginary part too.
    return Range(op.dtype, 0 if op.dtype.kind == "complex" else 1, 1, whole=True)


@model("full", Trait.FILL, complex=True)
@model("full_like", "fill", Trait.FILL, complex=True, shape_only=True)
def full(op: Call, _: Any, value: Operand, **__: Any) -> Range:
    return fill_value(op, value, operand=1)


@model("new_full", Trait.FILL, complex=True, shape_only=True)
def new_full(op: Call, _: Range, __: Any, value: Operand, **___: Any) -> Range:
    return fill_value(op, value, operand=2)


@model("scalar_tensor", Trait.FILL, complex=True)
def scalar_tensor(op: Call, value: Operand, **_: Any) -> Range:
    return fill_value(op, value)


@model("empty", "empty_strided", "empty_permuted", Trait.RANDOM, complex=True)
@model("empty_like", "new_empty", "new_empty_strided", Trait.RANDOM, complex=True, shape_only=True)
def empty(op: Call, *_: Any, **__: Any) -> Range:
    """Outside proofs, a marker stands in the memory until it is written, and so shows where it is read."""
    op.flag(Hazard.UNINITIALIZED, YES, YES)
    if op.proving or op.dtype.unwritten is None:
        return Range.anything(op.dtype)
    return Range.exactly(op.dtype, op.dtype.unwritten)


@pointwise("_local_scalar_dense", operands=0, complex=True)
def item(op: Call, x: Range) -> Range:
    return convert(op, x)
