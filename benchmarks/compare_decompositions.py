"""Compares torch's ops with their Python references, as they are and with a planted bug.

    python benchmarks/compare_decompositions.py [DTYPE]

The pairs and their inputs come from torch's own test suite. The bug scales the reference's first argument
by 1.0001, which is below the rounding of float16. It counts only where it changes a result in float64.
"""

import itertools
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import python_ref_db

import fxlint


def largest_sample(op, dtype):
    samples = itertools.islice(op.torch_opinfo.sample_inputs("cpu", dtype), 12)
    usable = [each for each in samples if isinstance(each.input, torch.Tensor) and each.input.dtype == dtype]
    return max(usable, key=lambda each: min(each.input.numel(), 500), default=None)


def with_bug(function):
    return lambda x, *args, **kwargs: function(x * 1.0001, *args, **kwargs)


def bug_shows(function, args, kwargs):
    def wide(value):
        return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    args, kwargs = list(map(wide, args)), {name: wide(value) for name, value in kwargs.items()}
    try:
        right, wrong = function(*args, **kwargs), with_bug(function)(*args, **kwargs)
        torch.testing.assert_close(right, wrong, rtol=1e-5, atol=1e-6, equal_nan=True)
    except AssertionError:
        return True
    except RuntimeError:
        return False
    return False


def outcome(f, g, args, kwargs):
    try:
        result = fxlint.compare(f, g, args, kwargs, edges=False)
    except fxlint.FxlintError as error:
        return "refused", str(error).splitlines()[0]
    return ("equivalent", "") if result.equivalent else ("different", result.differences[0].message)


def main(dtype):
    warnings.simplefilter("ignore")
    pairs, bugs = Counter(), Counter()
    for op in python_ref_db:
        if "empty" in op.name or not (
            op.supports_dtype(dtype, "cpu") and (sample := largest_sample(op, dtype))
        ):
            continue
        args, original = (sample.input, *sample.args), op.torch_opinfo.op
        verdict, why = outcome(original, op.op, args, sample.kwargs)
        pairs[verdict] += 1
        if verdict != "equivalent":
            print(f"{op.name}: {verdict}: {why}")
        elif bug_shows(op.op, args, sample.kwargs):
            verdict, why = outcome(original, with_bug(op.op), args, sample.kwargs)
            bugs[verdict] += 1
            if verdict != "different":
                print(f"{op.name} with the bug: {verdict}: {why}")
    print(f"pairs: {dict(pairs)}\nplanted bugs: {dict(bugs)}")


if __name__ == "__main__":
    main(getattr(torch, sys.argv[1] if len(sys.argv) > 1 else "float32"))
