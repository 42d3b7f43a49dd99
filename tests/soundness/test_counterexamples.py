"""Programs built to mislead a relation, a refinement or capture. Each would get a false proof from a simpler rule."""

import random
import textwrap

import pytest
import torch

from tests.soundness.chains import Chain

F32, F16, I8 = torch.float32, torch.float16, torch.int8
ANY = (None, None)

# The body of `f(x, y, i, j)`, with the dtype and the declared range of x and y.
CASES = {
    "a mask says nothing of the rest of a sum": ("return torch.where(x > 0, x / x.sum(), 0)", F32, (-1, 1)),
    "a mask says nothing of the rest of a mean": (
        "return torch.where(x > 0, x / (x.mean() + 1), 0), torch.where(x > 0, x - x.sum(), 0)", F32, (-9, 9),
    ),
    "a zero product has either sign": ("return 1 / (x * 0), (x * 0).rsqrt(), (x * 0).signbit()", F32, (-1, 1)),
    "a learned order ignores alpha": ("assert (x + 1 > x).all()\nz = x + 1\nreturn z.sub(x, alpha=9)", F32, (0, 1)),
    "a narrowed sum may still have wrapped": (
        "z = x[0, 0] + 100\nif z < 0:\n    if z < -5:\n        return x[0, 0] * 1, z\nreturn x[0, 0] * 0, z", I8, ANY,
    ),
    "a wrapped sum behind a mask": (
        "z = x + 100\nassert (z != 127).all()\nreturn torch.where(z < 0, x, 0)", I8, ANY,
    ),
    "coordinates paired crosswise": (
        "r, c = torch.where(x > 0)\nreturn x[r[:, None], c]", F32, (-1, 1),
    ),
    "writes to different parts": (
        "a, b = x * 0, x * 0\na.unfold(0, 1, 2)[0].fill_(1)\nb.unfold(1, 1, 2)[:, 0].fill_(1)\nreturn a - b", F32, (0, 1),
    ),
    "writes to different windows": (
        "a, b = x[0] * 1, x[0] * 1\na.as_strided((1,), (1,), 0).fill_(5)\nb.as_strided((1,), (1,), 1).fill_(5)\n"
        "return a - b", F32, (0, 1),
    ),
    "an index that is tested first": ("if (x > 2).any():\n    return x\nreturn i[x]", torch.int64, (0, 3)),
    "a reshaped selection is no view": ("z = x[x[:, 0] > -2] * 1\nz.t().reshape(-1).fill_(5)\nreturn z", F32, (-1, 1)),
    "a number against infinity": ("n = (1 / y[0, 0]).item()\nreturn x * 0 + (1 if n < inf else 2)", F32, (0, 1)),
    "all of no copies": ("z = x[0, :1]\nassert (z > -2).all()\n"
        "if (z > 0).expand((y > 0).sum().item()).all():\n    return z * 1\nreturn z * 0", F32, (-1, 1)),
    "an early return before a raise": (
        "if x.max() > 2:\n    if y.max() < 5:\n        return x * 9\n    raise ValueError\nreturn x", F32, (0, 2.05),
    ),
    "a check that is caught": (
        "try:\n    assert x.max() < 2\nexcept AssertionError:\n    return x * 9\nreturn x", F32, (0, 2.05),
    ),
    "a slice end that turns negative": (
        "z = torch.arange(5)[: (x > 1.9).sum().item() * -1 + 1]\nreturn z, z.sum(), torch.ones_like(z).sum()",
        F32, (0, 2),
    ),
    "a slice start that turns negative": ("return torch.arange(5)[1 - (x > 1.9).sum().item() :].sum()", F32, (0, 2)),
    "a selection of one broadcasts": (
        "z = x[0][x[0] > -0.9] + y[0]\nreturn torch.ones_like(z).sum() - (x[0] > -0.9).sum(), z.shape[0] - (x[0] > -0.9).sum() + 0 * i",
        F32, (-1, 1),
    ),
    "a copy of a selection is no view": (
        "z = x[x[:, 0] > -2] * 1\nz.t().contiguous().fill_(5)\nreturn z", F32, (-1, 1),
    ),
    "a number that is NaN": (
        "n = (x[0, 0] / y[0, 0]).item()\nreturn x * 0 + (1 if n == n else 2)", F32, (0, 1),
    ),
    "a negated test of NaN": (
        "n = (x[0, 0] / y[0, 0]).item()\nreturn x * 0 + (1 if n * n >= 0 else 2)", F32, (0, 1),
    ),
    "a number minus itself": ("n = (x[0, 0] / y[0, 0]).item()\nreturn x * 0 + (n - n)", F32, (0, 1)),
    "a number that is absorbed": ("n = x[0, 0].item()\nreturn torch.ones(1) * (n + 1e17 - 1e17)", F32, (1, 2)),
    "an operand that is its own index": (
        "z = (x[0] > 0).long() * 2\nw = z.gather(0, z)\nreturn torch.where(w > 1, w, 2), torch.where(w < 1, w, 0)", F32, (-1, 1),
    ),
    "a mask of bytes is no index": ("return i[(x[0] > 0).to(torch.uint8)], x[0][:1][y[0, :1].to(torch.uint8)]", I8, (0, 9)),
    "bits that are not a number": ("z = x.view(torch.int32)\nassert z.any()\nreturn x.abs().ceil().sum()", F32, (-1, 1)),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_proof_holds(name):
    body, dtype, limits = CASES[name]
    source = f"def f(x, y, i, j):\n{textwrap.indent(body, '    ')}\n"
    chain, rng = Chain(source, dtype, [limits, limits], None), random.Random(0)
    low, high = (0, 1) if limits == ANY else limits
    ordinary = (low + (high - low) * torch.linspace(0.2, 0.8, 9).view(3, 3)).to(dtype)
    chain.example = [ordinary, ordinary.flip(0), torch.arange(3), torch.arange(3)]
    proof = chain.proof()
    assert chain.violation(proof, rng, trials=150) is None
    assert proof.is_general


STATEFUL = {
    "written on the first step only": (
        "if state.b[0] == 0:\n    state.b.copy_(row(x) + 5)\n    return state.b * 0\nreturn state.b * 1"
    ),
    "paths that take turns": (
        "s = state.b.clone()\nif x.max() > 0.9:\n    state.b.fill_(7)\nelse:\n    state.b.copy_(-s)\nreturn s"
    ),
    "a branch that opens late": "state.b.add_(1)\nreturn x * 9 if state.b[0] > 20 else x * 1",
    "a branch that another path opens": (
        "if x.max() > 0.9:\n    state.b.fill_(7)\n    return x * 1\nreturn x + 9 if state.b[0] > 5 else x * 1"
    ),
    "an update in another dtype": "s = state.b.float() * 1\nstate.b = state.b.double() + 1\nreturn s",
}


@pytest.mark.parametrize("name", STATEFUL)
def test_the_proof_holds_on_later_steps(name):
    source = f"def f(x, y, i, j):\n{textwrap.indent(STATEFUL[name], '    ')}\n"
    chain, rng = Chain(source, F32, [(0, 1)] * 2, None), random.Random(0)
    chain.example = chain.inputs(rng)
    proof = chain.proof()
    assert proof.is_general == ("another dtype" not in name)
    assert chain.violation(proof, rng, trials=60) is None


@pytest.mark.parametrize(
    "expression",
    ["x.sum(0), x.mean(0), x.var(0), x.softmax(0)", "x[1:] - x[:-1], x[1:].sum()", "torch.arange(len(x)) * x.shape[0]"],
)
def test_the_proof_holds_for_one_row(expression):
    chain, rng = Chain(f"def f(x, y, i, j):\n    return {expression}\n", F32, [(1, 2)] * 2, (1, 2, 9)), random.Random(0)
    chain.example = chain.inputs(rng)
    proof = chain.proof()
    assert proof.is_general
    assert chain.violation(proof, rng) is None
