"""Checks op models one call at a time against what torch's kernels return."""

import numpy as np
import torch

from fxlint.domain.dtypes import dtype_named
from fxlint.domain.ranges import Range, union
from fxlint.ops.call import Call, Result
from fxlint.ops.evaluation import evaluate
from fxlint.ops.table import find_model
from fxlint.ops.tensors import range_of
from fxlint.torch_compat.dispatch import DispatchMode, describe


def escapes(tensor, claimed):
    """How a real tensor falls outside a range, or None if it does not."""
    if tensor.numel() == 0 or claimed.dtype.name == "opaque":
        return None
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        return escapes(tensor.real, claimed) or escapes(tensor.imag, claimed)
    if np.broadcast_shapes(claimed.layout, tuple(tensor.shape)) != tuple(tensor.shape):
        return f"bounds of shape {claimed.layout} for a tensor of shape {tuple(tensor.shape)}"
    values = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    values = values.astype(np.int64) if values.dtype == bool else values
    with np.errstate(all="ignore"):
        finite = np.isfinite(values)
        bad = finite & ((values < claimed.lo) | (values > claimed.hi))
        bad |= (np.isnan(values) & ~claimed.nan) | ((values == np.inf) & ~claimed.pinf)
        bad |= ((values == -np.inf) & ~claimed.ninf) | ((values == 0) & claimed.nonzero)
        bad |= finite & claimed.whole & (np.floor(values) != values)
    return f"{np.broadcast_to(values, bad.shape)[bad].flat[0]!r} is outside {claimed}" if bad.any() else None


def _with_zero_and_ends(tensor):
    exact = range_of(tensor, by_position=False)
    return union(exact, Range.finite(exact.dtype))


ABSTRACTIONS = {
    "exact": range_of,
    "hull": lambda tensor: range_of(tensor, by_position=False),
    "finite": _with_zero_and_ends,
    "anything": lambda tensor: Range.anything(dtype_named(tensor.dtype)).but(shape=tuple(tensor.shape)),
}


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return [_mapped(function, item) for item in value] if isinstance(value, list | tuple) else value


def run_model(func, args, kwargs, outputs, proving=True):
    """Evaluate an op's model on ranges. Returns the call, with its flags and axis maps, and the results."""
    info = describe(func)
    results = [
        Result(dtype_named(out.dtype), tuple(out.shape)) if isinstance(out, torch.Tensor) else None
        for out in outputs
    ]
    call = Call(info.name, results, span_of_symbol=None, proving=proving)
    with np.errstate(all="ignore"):
        return call, evaluate(find_model(info.name, info.overload), call, args, kwargs)


class CheckEachOp(DispatchMode):
    """Collects `violations`, the ops `checked`, and the ops `unmodelled`, for all that runs inside."""

    def __init__(self, only=None):
        super().__init__()
        self.only = only
        self.violations, self.checked, self.unmodelled = [], set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        info = describe(func)
        if find_model(info.name, info.overload) is None:
            self.unmodelled.add(info.name)
            return func(*args, **kwargs)
        mixed = (
            info.in_place and len({a.dtype for a in args if isinstance(a, torch.Tensor)} - {torch.bool}) > 1
        )
        if (self.only and info.name not in self.only) or info.out_names or (mixed and info.is_pointwise):
            return func(*args, **kwargs)
        before = {name: _mapped(make, [args, kwargs]) for name, make in ABSTRACTIONS.items()}
        result = func(*args, **kwargs)
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        if not any(isinstance(out, torch.Tensor) for out in outputs):
            return result
        self.checked.add(info.name)
        for name, (range_args, range_kwargs) in before.items():
            _, claims = run_model(func, range_args, range_kwargs, outputs)
            for position, (out, claim) in enumerate(zip(outputs, claims, strict=True)):
                if claim is not None and (problem := escapes(out, claim)):
                    self.violations.append(
                        f"{func}[{position}] on {name} {range_args} {range_kwargs}: {problem}"
                    )
        return result


def with_extremes(tensor, generator):
    """A copy in which some elements are the values at which kernels tend to differ from mathematics."""
    if not tensor.is_floating_point() or tensor.layout is not torch.strided or not tensor.numel():
        return tensor
    info = torch.finfo(tensor.dtype)
    pool = [
        0.0,
        -0.0,
        1.0,
        -1.0,
        info.max,
        info.min,
        info.tiny,
        -info.tiny * info.eps,
        1e4,
        -200.0,
        info.max**0.5,
    ]
    pool += [float("nan"), float("inf"), -float("inf")]
    pool = torch.tensor(pool, dtype=torch.float64)[torch.randperm(len(pool), generator=generator)[:2]]
    extremes = pool[torch.randint(2, tensor.shape, generator=generator)].to(tensor.dtype)
    share = (0.2, 0.6, 1.0)[int(torch.randint(3, (), generator=generator))]
    chosen = torch.rand(tensor.shape, generator=generator) < share
    return torch.where(chosen, extremes, tensor.detach()).requires_grad_(tensor.requires_grad)


def assert_sound(function, *tensors, rounds=8):
    """Run a function, and its gradient, on the tensors and on extreme copies, checking every op."""
    generator = torch.Generator().manual_seed(0)
    mode = CheckEachOp()
    for attempt in range(rounds):
        inputs = [with_extremes(t, generator) for t in tensors] if attempt else tensors
        with mode:
            result = function(*inputs)
            outputs = result if isinstance(result, list | tuple) else [result]
            if differentiable := [out for out in outputs if out.requires_grad]:
                torch.autograd.backward(differentiable, [torch.randn_like(out) for out in differentiable])
    assert mode.checked
    assert not mode.violations, "\n".join(mode.violations[:5])
