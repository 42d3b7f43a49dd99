"""Number formats: their limits, and rounding as the kernels do it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    """A dtype under torch's name. A complex dtype has the limits of its two parts."""

    name: str
    kind: Literal["bool", "int", "float", "complex"]
    min: Any
    max: Any
    digits: int = 0
    """The bits of a float's significand."""
    min_exponent: int = 0
    """The smallest normal float is 2 to this power."""
    has_inf: bool = True
    """False for the float8 formats that spend no bit pattern on infinity."""

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def is_float(self) -> bool:
        """Whether it can hold fractions and NaN; true of complex dtypes too."""
        return self.kind in ("float", "complex")

    @cached_property
    def is_narrow(self) -> bool:
        """Whether ordinary activations can overflow it, as in float16 and float8."""
        return self.is_float and self.max < 1e30

    @property
    def is_low_precision(self) -> bool:
        """Whether it is a float of 16 bits or fewer."""
        return self.opmath is not self

    @cached_property
    def is_float8(self) -> bool:
        return self.name.startswith("float8")

    @cached_property
    def eps(self) -> float:
        return 2.0 ** (1 - self.digits)

    @cached_property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @cached_property
    def smallest(self) -> float:
        """The smallest positive value."""
        return self.smallest_normal * self.eps if self.is_float else 1

    @cached_property
    def exact_integers(self) -> int:
        """Every whole number up to this one has its own float."""
        return 1 << self.digits

    @property
    def unwritten(self) -> Any | None:
        """The marker for memory that nothing has written, if the dtype has a value to spare."""
        return np.nan if self.is_float else self.min if self.min < -(1 << 16) else None

    @property
    def opmath(self) -> DType:
        """The dtype in which kernels compute before they round to this one."""
        return FLOAT32 if self.is_float and self.digits < 24 else self

    def round(self, value: Any) -> Any:
        """Round float64 values to the nearest of this format, and to inf if they pass its end."""
        if self.digits == 53:
            return np.float64(value)
        single = np.float32(value)
        if self.digits == 24:
            return np.float64(single)
        if self.digits == 11:
            return np.float64(np.float16(single))
        wide = np.float64(single)
        step = self.spacing(wide)
        rounded = np.rint(wide / step) * step
        return np.where(abs(rounded) > self.max, np.copysign(np.inf, wide), rounded)[()]

    def spacing(self, value: Any) -> Any:
        """The distance from `value` to the next float of larger magnitude."""
        exponent = np.frexp(np.maximum(abs(value), self.smallest_normal))[1]
        return np.ldexp(1.0, exponent - self.digits)

    def above(self, value: Any) -> Any:
        """The least value of this dtype that is greater than a finite scalar."""
        if not self.is_float:
            return int(value // 1) + 1
        nearest = self.round(np.clip(value, self.min, self.max))
        if nearest > value:
            return nearest
        # Below a negative power of two the floats lie twice as close.
        return nearest + self.spacing(nearest if nearest >= 0 else np.nextafter(nearest, 0))

    def below(self, value: Any) -> Any:
        """The greatest value of this dtype that is less than a finite scalar."""
        return -self.above(-value)

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` is exactly a value of this dtype."""
        if other.is_float:
            is_fine = self.digits >= other.digits and self.smallest <= other.smallest
            is_wide = self.max >= other.max and self.has_inf >= other.has_inf
            return self.is_float and is_fine and is_wide and (self.kind, other.kind) != ("float", "complex")
        if self.is_float:
            return bool(max(other.max, -other.min) <= self.exact_integers)
        return bool(self.min <= other.min and self.max >= other.max)


def _float(name: str, digits: int, min_exponent: int, largest: float, has_inf: bool = True) -> DType:
    kind: Literal["float", "complex"] = "complex" if name.startswith("complex") else "float"
    return DType(name, kind, -largest, largest, digits, min_exponent, has_inf)


def _integers(bits: int) -> list[DType]:
    half = 1 << (bits - 1)
    return [DType(f"int{bits}", "int", -half, half - 1), DType(f"uint{bits}", "int", 0, 2 * half - 1)]


_HALF = (11, -14, 65504.0)
_SINGLE = (24, -126, float(np.finfo(np.float32).max))
_DOUBLE = (53, -1022, float(np.finfo(np.float64).max))

_BY_NAME = {
    dtype.name: dtype
    for dtype in [
        DType("bool", "bool", 0, 1),
        # A Python int, which never wraps.
        DType("int", "int", -(1 << 512), 1 << 512),
        *(dtype for bits in (8, 16, 32, 64) for dtype in _integers(bits)),
        _float("float8_e4m3fn", 4, -6, 448.0, has_inf=False),
        _float("float8_e4m3fnuz", 4, -7, 240.0, has_inf=False),
        _float("float8_e5m2", 3, -14, 57344.0),
        _float("float8_e5m2fnuz", 3, -15, 57344.0, has_inf=False),
        _float("float16", *_HALF),
        _float("bfloat16", 8, -126, (2 - 2.0**-7) * 2.0**127),
        _float("float32", *_SINGLE),
        _float("float64", *_DOUBLE),
        _float("complex32", *_HALF),
        _float("complex64", *_SINGLE),
        _float("complex128", *_DOUBLE),
    ]
}

BOOL = _BY_NAME["bool"]
PYTHON_INT = _BY_NAME["int"]
INT64 = _BY_NAME["int64"]
FLOAT8_E4M3FN = _BY_NAME["float8_e4m3fn"]
FLOAT16 = _BY_NAME["float16"]
BFLOAT16 = _BY_NAME["bfloat16"]
FLOAT32 = _BY_NAME["float32"]
FLOAT64 = _BY_NAME["float64"]
OPAQUE = _float("opaque", *_DOUBLE)
"""Stands for formats without a model, such as float4 and quantized types: nothing is known of them."""


def dtype_named(dtype: object) -> DType:
    """The format of a `torch.dtype`, or of its name."""
    return _BY_NAME.get(str(dtype).removeprefix("torch."), OPAQUE)
