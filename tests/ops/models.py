"""Runs one op's model on ranges written out in a test. Torch works out the result's dtype and shape."""

import numpy as np
import sympy
import torch

from fxlint.domain.dtypes import FLOAT64, dtype_named
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import size_symbol
from fxlint.ops.call import Call, Result
from fxlint.ops.evaluation import evaluate
from fxlint.ops.table import find_model
from fxlint.torch_compat.dispatch import describe

N = size_symbol("N")
_STAND_IN = 13
"""The length that `N` has while torch works out shapes."""


def span(lo, hi, shape=(4,), dtype="float32", **flags):
    return Range(dtype_named(dtype), lo, hi, shape=shape, **flags)


def constant(values, dtype="float32"):
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        return Range.exactly(dtype_named(dtype), values).but(shape=values.shape)


def _tensor_like(arg):
    if not isinstance(arg, Range):
        return arg
    if arg.dtype is FLOAT64 and not arg.shape:
        return 1.0  # A traced Python number.
    shape = [_STAND_IN if isinstance(size, sympy.Expr) else size for size in arg.shape]
    return torch.ones(shape, dtype=getattr(torch, arg.dtype.name))


def run(func, *args, proving=False, may_overflow=True, n=(1, 1000), **kwargs):
    """The call, with its flags and proposals, and its result or results. `n` is the span of `N`."""
    outputs = func(*map(_tensor_like, args), **kwargs)
    results = [
        Result(dtype_named(out.dtype), tuple(N if size == _STAND_IN else size for size in out.shape))
        for out in (outputs if isinstance(outputs, tuple) else [outputs])
    ]
    info = describe(func)
    call = Call(info.name, results, lambda symbol: n, proving, may_overflow)
    with np.errstate(all="ignore"):
        ranges = evaluate(find_model(info.name, info.overload), call, args, kwargs)
    return call, ranges if isinstance(outputs, tuple) else ranges[0]


def hazards(call):
    """The name of each hazard that a call flagged, and whether it is certain anywhere."""
    found = {}
    for flag in call.flags:
        found[flag.hazard.name] = found.get(flag.hazard.name, False) or bool(np.any(flag.certain))
    return found
