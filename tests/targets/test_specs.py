import re

import pytest
import torch

from fxlint.domain.sizes import size_symbol
from fxlint.errors import UsageError
from fxlint.targets.specs import SizeSpec, TensorSpec, ValueSpec, parse_specs

B, N = size_symbol("B"), size_symbol("N")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x=float32[B,3]", TensorSpec("x", "float32", (B, 3))),
        (" x = torch.half [ B , 2*N+1 ] ", TensorSpec("x", "float16", (B, 2 * N + 1))),
        ("x=bf16(2*(N+1),) grad", TensorSpec("x", "bfloat16", (2 * N + 2,), grad=True)),
        ("x=fp32[]", TensorSpec("x", "float32", ())),
        ("x=long[B] in 0..N-1", TensorSpec("x", "int64", (B,), 0, N - 1)),
        ("x=int64[B] in -1e3..2**63-1", TensorSpec("x", "int64", (B,), -1000, 2**63 - 1)),
        ("x=float[4] in -0.5..1e-3 grad", TensorSpec("x", "float32", (4,), -0.5, 0.001, grad=True)),
        ("x=float[4] grad in 0..", TensorSpec("x", "float32", (4,), 0, None, grad=True)),
        ("x=float[4] in -inf..0", TensorSpec("x", "float32", (4,), None, 0)),
        ("n=N", SizeSpec("n", N)),
        ("n=N//2", SizeSpec("n", N // 2)),
        ("gamma=0.5", ValueSpec("gamma", 0.5)),
        ("causal=true", ValueSpec("causal", True)),
        ("mask=None", ValueSpec("mask", None)),
        ("reduction=mean", ValueSpec("reduction", "mean")),
        ("mode='N'", ValueSpec("mode", "N")),
        ("size=(4, 4)", ValueSpec("size", (4, 4))),
        ("dtype=torch.float16", ValueSpec("dtype", torch.float16)),
    ],
)
def test_spec(text, expected):
    assert parse_specs([text]) == (expected,)


def test_lowercase_word_is_a_size_if_a_shape_uses_it():
    assert parse_specs(["n=nodes", "x=float32[nodes]"])[0] == SizeSpec("n", size_symbol("nodes"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("float32[4]", "write NAME=VALUE"),
        ("x=", "write NAME=VALUE"),
        ("x=flaot32[4]", "did you mean `float32`?"),
        ("x=float32", "needs a shape"),
        ("x=[B,8]", "needs a dtype"),
        ("x=float32[4", "not closed"),
        ("x=float32[4,,2]", "empty axis"),
        ("x=float32[-1]", "a name such as B"),
        ("x=float32[B,...]", "`...` is not a number"),
        ("x=float32[9**9**9]", "is not a number"),
        ("x=float32[print(1)]", "is not a number"),
        ("x=float32[4] gard", "cannot read `gard`"),
        ("x=int64[4] grad", "needs a float dtype"),
        ("x=bool[4] in 0..1", "takes no range"),
        ("x=int64[4] in 0..0.5", "whole numbers"),
        ("x=float32[4] in 1..0", "is empty"),
        ("x=float32[4] in 0..1/0", "is not a number"),
        ("x=float32[4] in nan..1", "is not a number"),
        ("x=float32[4] in inf..", "no finite value"),
        ("x={1:", "not a Python literal"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse_specs([text])


def test_one_name_twice():
    with pytest.raises(UsageError, match="`x` is given twice"):
        parse_specs(["x=1", "x=2"])
