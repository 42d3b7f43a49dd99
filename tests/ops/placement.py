"""Tools for the tests of ops that move elements: direct calls, and checks on partly known tensors."""

import numpy as np
import torch

from fxlint.domain.dtypes import FLOAT32, INT64, PYTHON_INT
from fxlint.domain.ranges import Range, choose, union
from fxlint.domain.sizes import size_symbol
from fxlint.ops.call import Call, Result
from fxlint.ops.evaluation import evaluate
from fxlint.ops.table import find_model
from fxlint.ops.tensors import range_of
from fxlint.torch_compat.dispatch import DispatchMode, describe, map_leaves
from tests.ops.harness import assert_sound, escapes, run_model, with_extremes

N, M = size_symbol("N"), size_symbol("M")
SPANS = {N: (1, 100_000), M: (4, 64)}
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int8, torch.bool]


def between(lo, hi, shape, dtype=FLOAT32, **more):
    return Range(dtype, lo, hi, shape=shape, **more)


def constant(values, dtype=None, shape=None):
    exact = range_of(torch.as_tensor(values, dtype=dtype))
    return exact if shape is None else exact.but(shape=shape)


def traced(size):
    """A size as it arrives among an op's arguments."""
    lo, hi = Call("", [], SPANS.get, proving=True).span(size)
    return Range(PYTHON_INT, lo, hi, symbolic=(size, size))


def positions_below(length, shape):
    return between(0, traced(length).hi - 1, shape, INT64, symbolic=(0, length - 1))


def apply(name, *args, shape=None, dtype=FLOAT32, results=None, proving=True, **kwargs):
    """Evaluate a model. Returns the call, and its result or the list of them."""
    name, _, overload = name.partition(".")
    call = Call(name, [Result(*each) for each in results or [(dtype, shape)]], SPANS.get, proving)
    with np.errstate(all="ignore"):
        ranges = evaluate(find_model(name, overload or "default"), call, args, kwargs)
    return call, ranges if results else ranges[0]


def ends(x):
    return tuple(np.asarray(end).tolist() for end in (x.lo, x.hi))


def hazards(call):
    return [flag.hazard for flag in call.flags]


def proposed(call):
    return [(proposal.value, proposal.unfillable) for proposal in call.proposals]


def sample(*shape, dtype=torch.float32, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 4
    return values > 0 if dtype is torch.bool else values.to(dtype).requires_grad_(dtype.is_floating_point)


class _CheckResults(DispatchMode):
    """Runs the model of each op on the ranges that `abstract` makes, and shows `check` the outcome."""

    def __init__(self, abstract, check, proving):
        super().__init__()
        self.abstract, self.check, self.proving, self.count = abstract, check, proving, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        info, kwargs = describe(func), kwargs or {}
        ranges = map_leaves(lambda x: self.abstract(x) if isinstance(x, torch.Tensor) else x, (args, kwargs))
        result = func(*args, **kwargs)
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        if isinstance(outputs[0], torch.Tensor) and find_model(info.name, info.overload):
            self.count += 1
            for output, claim in zip(
                outputs, run_model(func, *ranges, outputs, self.proving)[1], strict=True
            ):
                self.check(f"{func} on {ranges}", output, claim)
        return result


def _contains(what, output, claim):
    problem = escapes(output, claim)
    assert problem is None, f"{what}: {problem}"


def assert_sound_when_partly_known(function, *tensors, rounds=4):
    """Besides the usual check, use ranges that are exact at some positions and wider at the others."""
    assert_sound(function, *tensors, rounds=rounds)
    generator, numbers = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def partly(tensor):
        exact = range_of(tensor)
        wider = exact.merged(axis for axis in range(tensor.dim()) if numbers.random() < 0.6)
        if tensor.dtype is not torch.bool and numbers.random() < 0.3:
            wider = union(wider, Range.exactly(exact.dtype, 1))
        is_known = (numbers.random(tuple(tensor.shape)) < 0.5) if tensor.numel() > 1 else False
        return choose(is_known, exact, wider).but(shape=exact.shape)

    mode = _CheckResults(partly, _contains, proving=True)
    for attempt in range(rounds):
        inputs = [with_extremes(t, generator).detach() if attempt % 2 else t.detach() for t in tensors]
        with mode:
            function(*inputs)
    assert mode.count


def assert_keeps_constants(function, *tensors):
    """Outside proofs, each op must turn constants into the constants that torch computes."""

    def check(what, output, claim):
        if output.numel():
            assert claim.is_constant, f"{what} gave {claim}"
            values = torch.from_numpy(np.array(claim.values)).to(output.dtype).expand(output.shape)
            torch.testing.assert_close(values, output, equal_nan=True, msg=f"{what} gave {values}")

    inputs = [t.detach() for t in tensors]
    with _CheckResults(range_of, check, proving=False) as mode:
        function(*inputs)
    assert mode.count
