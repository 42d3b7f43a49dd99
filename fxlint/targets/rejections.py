"""Advice for when the model raises on its example inputs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fxlint.capture.core.program import Program
from fxlint.config import FLOAT_DTYPES
from fxlint.errors import TargetError
from fxlint.source.syntax import source_lines
from fxlint.spelling import quoted
from fxlint.targets.example_sizes import size_advice
from fxlint.targets.request import InputRequest
from fxlint.targets.specs import TensorSpec

# Torch has no exception class for either kind of mistake, so they are told by their wording.
_INDEX_DTYPE = re.compile(
    r"scalar types: Long|expected (scalar type|dtype|target dtype to be) (Long|int64|int32)"
    r"|used as indices must be|index tensor|(index|indices).* (long|int64)",
    re.IGNORECASE,
)
_SHAPES = re.compile(
    r"(?<![a-z])(size|shape|dim|dimension|length|len|numel|axis|axes|height|width|broadcast)s?(?![a-z])"
    r"|divisible|multiple of|too (small|short|large|long|big)|k out of range",
    re.IGNORECASE,
)


@contextmanager
def explaining_rejection(program: Program, request: InputRequest) -> Iterator[None]:
    """If the model rejects the dtypes or the sizes of its example, say how to give others."""
    try:
        yield
    except TargetError as error:
        advice = _dtype_advice(error, request) or _size_advice(error, program, request)
        if not advice:
            raise
        raise TargetError(f"{error}\n{advice}", error.location) from error.__cause__


def _dtype_advice(error: TargetError, request: InputRequest) -> str | None:
    floats = [spec for spec in request.specs if isinstance(spec, TensorSpec) and spec.dtype in FLOAT_DTYPES]
    if not floats or not _INDEX_DTYPE.search(str(error)) or _SHAPES.search(str(error)):
        return None
    if len(floats) > 1:
        names = quoted(spec.name for spec in floats)
        return f"help: ids, labels and indices are int64, but {names} are all given as floats"
    spec = f"{floats[0].name}=int64[{','.join(map(str, floats[0].shape))}]"
    return f"help: if `{floats[0].name}` holds ids, labels or indices, write {request.dialect.inputs(spec)}"


def _size_advice(error: TargetError, program: Program, request: InputRequest) -> str | None:
    picked = {name: size for name, size in program.example_sizes.items() if name not in request.dim_examples}
    return size_advice(picked, request) if picked and _is_about_shapes(error) else None


def _is_about_shapes(error: TargetError) -> bool:
    if isinstance(error.__cause__, AttributeError | NameError | ImportError | TypeError):
        return False  # These quote names, such as `size`, that say nothing of the fault.
    if _SHAPES.search(str(error)):
        return True
    # A bare `assert T % 16 == 0` has no message.
    if isinstance(error.__cause__, AssertionError) and error.location:
        test = " ".join(source_lines(error.location).values())
        return "%" in test or _SHAPES.search(test) is not None
    return False
