"""Calls with results of stated shapes, for fused ops that torch cannot run here or on symbolic sizes."""

import numpy as np
import torch

from fxlint.domain.dtypes import dtype_named
from fxlint.domain.ranges import Range
from fxlint.domain.sizes import size_symbol
from fxlint.ops.call import Call, Result
from fxlint.ops.evaluation import evaluate
from fxlint.ops.table import find_model
from fxlint.ops.tensors import range_of

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
N = size_symbol("N")
"""A size from 1 to 100."""
K = size_symbol("K")
"""A size from 0 to 100."""


def random(*shape, dtype=torch.float32, scale=1.0, grad=True):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    return (torch.randn(shape, generator=generator) * scale).to(dtype).requires_grad_(grad)


def span(lo, hi, *shape, dtype="float32", **flags):
    return Range(dtype_named(dtype), lo, hi, shape=shape, **flags)


def filled(value, *shape, dtype="float32"):
    return Range.exactly(dtype_named(dtype), value).but(shape=shape)


def constant(values):
    return range_of(torch.as_tensor(values))


def call(
    name, shapes, *args, dtype="float32", proving=False, may_overflow=True, relational_bound=None, **kwargs
):
    """The call and its result, or its results for a list of shapes and with as many dtypes."""
    several = isinstance(shapes, list)
    shapes = shapes if several else [shapes]
    dtypes = dtype if isinstance(dtype, list) else [dtype] * len(shapes)
    results = [
        None if shape is None else Result(dtype_named(each), shape)
        for shape, each in zip(shapes, dtypes, strict=True)
    ]
    op = Call(name, results, {N: (1, 100), K: (0, 100)}.get, proving, may_overflow, relational_bound)
    with np.errstate(all="ignore"):
        ranges = evaluate(find_model(name), op, args, kwargs)
    return op, ranges if several else ranges[0]


def bounds(x):
    """The ends of a range that holds neither NaN nor inf."""
    assert x.is_finite, x
    return x.min, x.max
