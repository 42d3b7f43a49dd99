"""Programs built to mislead a relation, a refinement or capture into a false proof."""

import random
import textwrap

import pytest
import torch

from tests.soundness.chains import Chain

F32, I8 = torch.float32, torch.int8
ANY = (None, None)

# The body of `f(x, y, i, j)`, with the dtype and the declared range of x and y.
CASES = {
    "a write to a view that repeats one element": (
        "v = x.sum().expand(3, 3).reshape(-1)\nv[0] = -1\nreturn v * 1",
    ),
    "a mask says nothing of the rest of a sum": ("return torch.where(x > 0, x / x.sum(), 0)", F32, (-1, 1)),
    "a mask says nothing of the rest of a mean": (
        "return torch.where(x > 0, x / (x.mean() + 1), 0), torch.where(x > 0, x - x.sum(), 0)",
        F32,
        (-9, 9),
    ),
    "a zero product has either sign": (
        "return 1 / (x * 0), (x * 0).rsqrt(), (x * 0).signbit()",
        F32,
        (-1, 1),
    ),
    "a learned order ignores alpha": (
        "assert (x + 1 > x).all()\nz = x + 1\nreturn z.sub(x, alpha=9)",
        F32,
        (0, 1),
    ),
    "a narrowed sum may still have wrapped": (
        "z = x[0, 0] + 100\nif z < 0:\n    if z < -5:\n        return x[0, 0] * 1, z\nreturn x[0, 0] * 0, z",
        I8,
        ANY,
    ),
    "a wrapped sum behind a mask": (
        "z = x + 100\nassert (z != 127).all()\nreturn torch.where(z < 0, x, 0)",
        I8,
        ANY,
    ),
    "coordinates paired crosswise": (
        "r, c = torch.where(x > 0)\nreturn x[r[:, None], c]",
        F32,
        (-1, 1),
    ),
    "writes to different parts": (
        "a, b = x * 0, x * 0\na.unfold(0, 1, 2)[0].fill_(1)\nb.unfold(1, 1, 2)[:, 0].fill_(1)\nreturn a - b",
        F32,
        (0, 1),
    ),
    "writes to different windows": (
        "a, b = x[0] * 1, x[0] * 1\na.as_strided((1,), (1,), 0).fill_(5)\n"
        "b.as_strided((1,), (1,), 1).fill_(5)\nreturn a - b",
        F32,
        (0, 1),
    ),
    "an index that is tested first": ("if (x > 2).any():\n    return x\nreturn i[x]", torch.int64, (0, 3)),
    "a reshaped selection is no view": (
        "z = x[x[:, 0] > -2] * 1\nz.t().reshape(-1).fill_(5)\nreturn z",
        F32,
        (-1, 1),
    ),
    "a number against infinity": (
        "n = (1 / y[0, 0]).item()\nreturn x * 0 + (1 if n < inf else 2)",
        F32,
        (0, 1),
    ),
    "all of no copies": (
        "z = x[0, :1]\nassert (z > -2).all()\n"
        "if (z > 0).expand((y > 0).sum().item()).all():\n    return z * 1\nreturn z * 0",
        F32,
        (-1, 1),
    ),
    "an early return before a raise": (
        "if x.max() > 2:\n    if y.max() < 5:\n        return x * 9\n    raise ValueError\nreturn x",
        F32,
        (0, 2.05),
    ),
    "a check that is caught": (
        "try:\n    assert x.max() < 2\nexcept AssertionError:\n    return x * 9\nreturn x",
        F32,
        (0, 2.05),
    ),
    "a selection of one broadcasts": (
        "z = x[0][x[0] > -0.9] + y[0]\nreturn z.detach(), z.shape[0] + 0 * i",
        F32,
        (-1, 1),
    ),
    "a copy of a selection is no view": (
        "z = x[x[:, 0] > -2] * 1\nz.t().contiguous().fill_(5)\nreturn z",
        F32,
        (-1, 1),
    ),
    "a number that is NaN": (
        "n = (x[0, 0] / y[0, 0]).item()\nreturn x * 0 + (1 if n == n else 2)",
        F32,
        (0, 1),
    ),
    "a negated test of NaN": (
        "n = (x[0, 0] / y[0, 0]).item()\nreturn x * 0 + (1 if n * n >= 0 else 2)",
        F32,
        (0, 1),
    ),
    "a number minus itself": ("n = (x[0, 0] / y[0, 0]).item()\nreturn x * 0 + (n - n)", F32, (0, 1)),
    "a number that is absorbed": (
        "n = x[0, 0].item()\nreturn torch.ones(1) * (n + 1e17 - 1e17)",
        F32,
        (1, 2),
    ),
    "an operand that is its own index": (
        "z = (x[0] > 0) * torch.arange(3)\nw = z.gather(0, z)\nreturn w.where(w > 1, 2), w.where(w < 1, 0)",
        F32,
        (-1, 1),
    ),
    "a mask of bytes is no index": (
        "return i[(x[0] > 0).to(torch.uint8)], x[0][:1][y[0, :1].to(torch.uint8)]",
        I8,
        (0, 9),
    ),
    "rows kept by one column": (
        "k = x[x[:, 0] > 0]\nreturn k[:, 0].sum(), k[:, 1].sum(), k[:, 0].flip(0).sum()",
        F32,
        (-1, 1),
    ),
    "rows kept by all or any": (
        "a, b = x[(x > -0.9).all(1)], x[(x > 0).any(1)]\nreturn a.sum(), b.sum()",
        F32,
        (-1, 1),
    ),
    "rows kept by a difference": (
        "k = x[x[:, 1] - x[:, 0] > 0]\nreturn (k[:, 1] - k[:, 0]).sum(), (k[:, 2] - k[:, 0]).sum()",
        F32,
        (-1, 1),
    ),
    "a column's test on rows": (
        "return torch.where((x > 0).all(0)[:, None], x, 1.0), torch.where((x > 0).all(1)[:, None], x, 1.0)",
        F32,
        (-1, 1),
    ),
    "a running count under its mask": (
        "m = x > 0\nreturn m.cumsum(1).masked_fill(~m, 1), m.cumsum(1).masked_fill(~m.T, 1)",
        F32,
        (-1, 1),
    ),
    "a traced position": (
        "return x[(y > 0).sum().clamp(max=2), 1:], x.cumsum(0)[y[0].argmax()]",
        F32,
        (-1, 1),
    ),
    "bits that are not a number": (
        "z = x.view(torch.int32)\nassert z.any()\nreturn x.abs().ceil().sum()",
        F32,
        (-1, 1),
    ),
    "a slice end that turns negative": ("return torch.arange(5)[: 1 - (x > 0.9).sum().item()].sum()",),
    "a slice start that turns negative": ("return torch.arange(5)[1 - (x > 0.9).sum().item() :].sum()",),
    "sizes that are equal on the example only": ("return x[x[:, 0] > 0.1].t().contiguous().view(-1, 3)",),
    "a derivative that selects where it is recorded to multiply": ("return x.max() / 0",),
    "no views at all": ("return x * 1, x[:0].unbind()",),
    "strides that leave the view": (
        "z = x * 1\nz[0].as_strided((3,), (1,), 3).fill_(5)\nreturn z[1]",
        F32,
        (0, 1),
    ),
    "a kernel that overflows later than its decomposition": (
        "return torch.addr(x[0, 0], x[1], y[0], beta=0.6, alpha=0.2)",
        F32,
        ANY,
    ),
    "16-bit factors that do not commute": ("s = y[0, 0].float() * 0.37\nreturn s * x - x * s", torch.float16),
    "a 16-bit constant that does not commute": (
        "s = torch.tensor(0.1)\nreturn s * x - x * s",
        torch.bfloat16,
    ),
    "integers against a float limit": (
        "return x.masked_fill(x < 16777217.0, 16777217), torch.where(x > 16777216.0, 16777216, x)",
        torch.int64,
        (2**24 - 2, 2**24 + 4),
    ),
    "the sum of no elements": ("return x[:0].sum() - x.min()", F32, (1, 2)),
    "the sum of a selection that may be empty": (
        "k = x[x > 1.5]\n"
        "return k.sum() - x.min(), x.min() / (k.sum() + 0.01), k.logsumexp(0).clamp(min=0) - x.min()",
        F32,
        (1, 2),
    ),
    "the sum of what may be no copies": (
        "return x[0].expand((y > 1.5).sum().item(), 3).sum(0) - x[0]",
        F32,
        (1, 2),
    ),
    "the smallest by topk passes over NaN": (
        "return torch.minimum(x, y.sqrt() + 5).topk(1, 1, largest=False)[0] - x",
        F32,
        (-1, 1),
    ),
    "an arange that wraps": (
        "k = torch.arange(300, dtype=torch.uint8).long()\n"
        "return torch.zeros(300).index_add(0, k, x[0, 0].expand(300))",
        F32,
        (1, 2),
    ),
    "an index that may be repeated no times": (
        "n = (y > 1.5).sum().item()\n"
        "return torch.zeros(3).index_add(0, torch.arange(3).repeat(n), x[0].repeat(n))",
        F32,
        (1, 2),
    ),
    "an arange of bytes is a mask": (
        "return torch.zeros(3).index_put((torch.arange(3, dtype=torch.uint8),), x[0, :2].detach())",
        F32,
        (1, 2),
    ),
}

# Capture cannot follow these, and must say so.
UNCHECKED = {
    "a selection of one is squeezed": "return x[x[:, 0] > 0.1].squeeze().sum(0)",
    "split points in a tensor": "return torch.arange(3).tensor_split(i[1:2])",
    "lengths of packed sequences": "return torch.nn.utils.rnn.pack_padded_sequence(x, 3 - i).data",
    "a legacy constructor": "return torch.Tensor([x[0, 0]]), torch.LongTensor([i[0]])",
    "memory shared by set_": "z, w = x.detach() * 1, torch.empty(0)\nw.set_(z).fill_(5)\nreturn z",
    "memory shared by resize_": "z = x.detach() * 1\nw = z[0]\nz.resize_(2).fill_(5)\nreturn w",
    "a side on which the shapes do not fit": "z = x[x > 0.1]\nreturn z * 1 if len(z) else z - y",
    "a negative axis of unique": "return x[0].round().unique_consecutive(dim=-1)",
}


def chain_of(body, dtype=F32, limits=(0, 1), rows=None):
    source = f"def f(x, y, i, j):\n{textwrap.indent(body, '    ')}\n"
    chain = Chain(source, dtype, [limits, limits], rows)
    low, high, count = *((0, 1) if limits == ANY else limits), chain.example_rows
    ordinary = (low + (high - low) * torch.linspace(0.2, 0.8, 3 * count).view(-1, 3)).to(dtype)
    chain.example = [ordinary, ordinary.flip(0), torch.arange(count), torch.arange(count)]
    return chain


def assert_general_and_true(chain):
    proof = chain.proof()
    assert proof.is_general
    assert chain.violation(proof, random.Random(0), trials=100) is None
    assert proof.results_checked


@pytest.mark.parametrize("name", CASES)
def test_the_proof_holds(name):
    assert_general_and_true(chain_of(*CASES[name]))


@pytest.mark.parametrize("name", UNCHECKED)
def test_nothing_is_claimed_beyond_the_example(name):
    assert not chain_of(UNCHECKED[name]).proof().is_general


STATEFUL = {
    "an update in another dtype": "s = state.b.float() * 1\nstate.b = state.b.double() + 1\nreturn s",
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
}


@pytest.mark.parametrize("name", STATEFUL)
def test_the_proof_holds_on_later_steps(name):
    assert_general_and_true(chain_of(STATEFUL[name]))


@pytest.mark.parametrize(
    "expression",
    [
        "x.sum(0), x.mean(0), x.var(0), x.softmax(0)",
        "x[1:] - x[:-1], x[1:].sum()",
        "torch.arange(len(x)) * x.shape[0]",
    ],
)
def test_the_proof_holds_for_one_row(expression):
    assert_general_and_true(chain_of(f"return {expression}", limits=(1, 2), rows=(1, 2, 9)))


def test_a_derivative_that_fixes_a_named_size_is_reported():
    proof = chain_of("return x.masked_select(x > 0.5)", rows=(2, 9)).proof()
    assert proof.unmodelled == {"the backward pass where N is not the example's"}


@pytest.mark.xfail(reason="a size that varies is taken to broadcast only if it is 1 on the example")
def test_the_gradient_of_a_selection_of_one_that_broadcasts():
    assert_general_and_true(chain_of("return x[0][x[0] > -0.9] + y[0]", limits=(-1, 1)))


def test_the_sign_of_a_maximum_of_zeros():
    body = "z = x * 0\nreturn (1 / torch.maximum(z, -z)).tanh() - (1 / torch.maximum(-z, z)).tanh()"
    assert_general_and_true(chain_of(body, limits=(-1, 1)))


@pytest.mark.parametrize("size", ["k.sum(0)", "k.norm(dim=0)"])
def test_a_divisor_made_of_what_may_be_no_copies(size):
    body = f"k = x[0].expand((y > 1.5).sum().item(), 3)\nreturn x[0] / ({size} + 0.01)"
    assert_general_and_true(chain_of(body, limits=(1, 2)))
