"""Checks the entries of torch's OpInfo database, from capture to proven ranges and one op at a time."""

import itertools
import random
import re
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo

from fxlint.capture.core.program import Declaration, Program
from fxlint.domain.dtypes import dtype_named
from fxlint.ops.tensors import range_of
from fxlint.torch_compat.dispatch import map_leaves
from tests.ops.harness import CheckEachOp
from tests.soundness.proofs import NONFINITE, Proof, drawn_like

DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "complex64")
ENTRIES = {entry.full_name: entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")}
INTEGER_ENTRIES = {entry.full_name: entry for entry in op_db if entry.full_name not in ENTRIES}

_MAX_ELEMENTS = 20_000
_SAMPLES_TO_CHOOSE_FROM = 60
_FLOAT_RANGES = [(-1, 1), (0, 1), (0.5, 2), (-3, -0.25), (0, 100), (-20, 20), (2, 2.5), (-0.125, 0)]
_INTEGER_RANGES = [(0, 1), (1, 5), (0, 100), (-3, 3), (-100, -1), (2, 3)]
# The entries that get no extreme values, because torch itself does not survive them.
_FRAGILE = re.compile(
    "bincount|one_hot|repeat_interleave"  # The values are sizes.
    "|polynomial|matrix_exp|zeta"  # The kernels loop as often as a value says.
    "|eig|svd|lstsq|pinv|matrix_rank|cond|pca_lowrank|^norm.nuc|linalg.(matrix_)?norm"  # LAPACK aborts.
    "|lcm"  # A product that wraps can end in a division that kills the process.
    "|grid_sample"  # The backward kernel writes to wild memory for a NaN coordinate.
)
_DIVISIONS = re.compile("div|mod|remainder|gcd")
# On CUDA, a value that these reject trips a device-side assert, and the process can do no more.
_ASSERTING = re.compile(
    "binary_cross_entropy$|multinomial|bernoulli|poisson|one_hot|repeat_interleave|unpool"
)


@dataclass
class Outcome:
    counts: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)
    unmodelled: set = field(default_factory=set)


def check_entry(name, dtype_name, samples, seed=0, device="cpu"):
    """Check up to `samples` of an entry's samples, chosen by the seed."""
    entry, dtype, outcome = (ENTRIES | INTEGER_ENTRIES)[name], getattr(torch, dtype_name), Outcome()
    if dtype not in entry.supported_dtypes(device) or (device != "cpu" and _ASSERTING.search(name)):
        return outcome
    rng = random.Random(f"{name} {dtype_name} {seed}")
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        calls = usable_calls(entry, dtype, rng, device=device)
        for function, tensors, text in itertools.islice(calls, samples):
            outcome.counts["samples"] += 1
            try:
                problems = list(_check_sample(entry, dtype, function, tensors, rng, outcome))
            except Exception:
                problems = [f"crash: {traceback.format_exc(-3)}"]
            outcome.violations += [f"{name} {dtype_name} {text}: {problem}" for problem in problems[:1]]
    return outcome


def usable_calls(entry, dtype, rng, max_elements=_MAX_ELEMENTS, device="cpu"):
    """An entry's samples in a random order, each as a function, its tensors and a description."""
    offered = entry.sample_inputs(device, dtype, requires_grad=False)
    calls = [_as_call(entry, sample) for sample in itertools.islice(offered, _SAMPLES_TO_CHOOSE_FROM)]
    rng.shuffle(calls)
    # Empty tensors and scalars are most of some entries' samples, and say little about ranges.
    calls[1:] = sorted(calls[1:], key=lambda call: not all(each.numel() > 1 for each in call[1][:1]))
    return (call for call in calls if _is_usable(call, max_elements))


def _as_call(entry, sample):
    """The sample as a function of its tensors."""
    tree, tensors = (sample.input, sample.args, sample.kwargs), []

    def is_input(leaf):
        return isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided

    def function(*given):
        remaining = iter(given)
        first, args, kwargs = map_leaves(lambda leaf: next(remaining) if is_input(leaf) else leaf, tree)
        return entry.op(first, *args, **kwargs)

    shapes = map_leaves(lambda leaf: (tensors.append(leaf), leaf.shape)[1] if is_input(leaf) else leaf, tree)
    return function, tensors, " ".join(str(shapes).replace("torch.Size", "T").split())[:300]


def _is_usable(call, max_elements=_MAX_ELEMENTS):
    function, tensors, _ = call
    if sum(each.numel() for each in tensors) > max_elements:
        return False
    try:
        function(*(each.detach().clone() for each in tensors))
    except Exception:  # Such as a view of memory outside the tensor, which a copy does not have.
        return False
    return True


def _check_sample(entry, dtype, function, tensors, rng, outcome):
    free = [_is_data(entry, dtype, position, tensor) for position, tensor in enumerate(tensors)]
    is_fragile = bool(_FRAGILE.search(entry.full_name))

    def drawn(limits, more=()):
        return [
            drawn_like(tensor, rng, *limit, more if tensor.is_floating_point() else ()) if varies else tensor
            for tensor, varies, limit in zip(tensors, free, limits, strict=True)
        ]

    def check(example, limits, declare, more=()):
        declared = {f"args[{i}]": Declaration(None, *limit) for i, limit in enumerate(limits) if declare}
        proof = Proof(Program(function, tuple(example), declared=declared), small_seeds=declare)
        # Torch itself has no derivative for some ops.
        outcome.unmodelled |= {each for each in proof.unmodelled if not each.startswith("the backward pass")}
        outcome.counts["proofs"] += 1
        outcome.counts["proofs for the example only"] += not proof.is_general
        for inputs in [example, *(drawn(limits, more) for _ in range(5 * proof.is_general))]:
            if problem := proof.violation(inputs, rng):
                shown = [each.flatten()[:12].tolist() for each in inputs]
                yield f"{limits if declare else 'undeclared'} on {shown}: {problem}"
        outcome.counts["results"] += proof.results_checked

    # The least integer divided by -1 kills the process.
    is_division = dtype in (torch.int32, torch.int64) and _DIVISIONS.search(entry.full_name)
    widest = [(-torch.iinfo(dtype).max if is_division else None, None)] * len(tensors)
    hulls = [_hull(tensor) for tensor in tensors]
    yield from check(tensors, hulls if is_fragile else widest, declare=False)
    narrow = [
        _some_range(t, rng) if varies else hull for t, varies, hull in zip(tensors, free, hulls, strict=True)
    ]
    example = drawn(narrow)
    if _is_usable((function, example, "")):
        yield from check(example, narrow, declare=True)
    elif all(range_of(each).is_finite for each in tensors):
        yield from check(tensors, hulls, declare=True)
    spoiled = [_spoiled(each) if varies else each for each, varies in zip(tensors, free, strict=True)]
    if dtype.is_floating_point and not is_fragile and _is_usable((function, spoiled, "")):
        # An input may hold only the kinds of value that its example has room for.
        more = NONFINITE[: min([3, *(each.numel() for each in tensors if each.is_floating_point())])]
        yield from check(spoiled, widest, declare=False, more=more)
    with CheckEachOp() as mode:
        function(*(each.detach().clone() for each in tensors))
    outcome.counts["single ops"] += len(mode.checked)
    yield from (each[:600] for each in mode.violations)


def _is_data(entry, dtype, position, tensor):
    """False for indices, offsets and pivots, with wrong values of which kernels read wild memory."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
        return True
    is_operand = position == 0 or isinstance(entry, BinaryUfuncInfo) or tensor.element_size() < 4
    return tensor.dtype is dtype and is_operand


def _hull(tensor):
    seen = range_of(tensor, by_position=False)
    number = float if seen.dtype.is_float else int
    return (number(seen.min), number(seen.max)) if seen.min <= seen.max else (0, 0)


def _some_range(tensor, rng):
    dtype = dtype_named(tensor.dtype)
    ranges = _FLOAT_RANGES if dtype.is_float else _INTEGER_RANGES
    return rng.choice([(low, high) for low, high in ranges if dtype.min <= low and high <= dtype.max])


def _spoiled(tensor):
    if not tensor.is_floating_point():
        return tensor
    flat = tensor.detach().flatten().clone()
    flat[:3] = torch.tensor(NONFINITE)[: len(flat)]
    return flat.reshape(tensor.shape)
