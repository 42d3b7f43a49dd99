"""The verdict of `fxlint.compare`, the errors that it reports, and its tolerances."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fxlint import compare
from fxlint.errors import FxlintError

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def rand(*shape, seed=0, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def qkv(dtype=torch.float32, seed=0):
    return [rand(2, 48, 64, seed=3 * seed + n, dtype=dtype)[None] for n in range(3)]


def manual(q, k, v, scale=64**-0.5):
    scores = q @ k.transpose(-2, -1) * scale
    return scores.softmax(-1) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def quick(f, g, *args, **options):
    return compare(f, g, args, edges=False, **options)


def line_of(accuracy):
    with open(accuracy.location.file) as file:
        return file.readlines()[accuracy.location.line - 1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_manual_and_fused_attention_are_equivalent(dtype):
    args = qkv(dtype)
    result = compare(manual, fused, args)
    assert result.equivalent
    assert not result.unchecked
    assert result.reference_gap < 1e-13
    exact = manual(*(each.double() for each in args))
    for function, accuracy in zip((manual, fused), result.accuracy, strict=True):
        assert accuracy.error == pytest.approx(float((function(*args) - exact).abs().max()), rel=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("f", "g"),
    [
        (lambda q, k, v: manual(q, k, v, 63**-0.5), fused),
        (manual, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)),
        (lambda q, k, v: q.var(-1, unbiased=False), lambda q, k, v: q.var(-1)),
    ],
    ids=["scale", "mask", "variance"],
)
def test_bugs_are_found_in_every_dtype(f, g, dtype):
    result = compare(f, g, qkv(dtype))
    assert not result.equivalent
    assert not result
    assert result.differences[0].when == "on the example"
    assert (result.rtol, result.atol, result.assert_close) == (None, None, None)


def test_a_bug_below_the_rounding_is_said_to_be_so():
    result = compare(lambda q, k, v: manual(q, k, v, 63**-0.5), fused, qkv(), dtype="bf16")
    assert result.differences[0].size < result.accuracy[0].error
    assert "rounding is larger than this" in str(result)


def naive_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


TOLERANCE_CASES = {
    "attention": (manual, fused, lambda seed, dtype: qkv(dtype, seed)),
    "norm": (
        naive_norm,
        lambda x: F.layer_norm(x, (64,)),
        lambda seed, dtype: [randn(16, 64, seed=seed, dtype=dtype)],
    ),
    "scalar": (
        lambda x: x.exp().sum(-1).log().mean(),
        lambda x: x.logsumexp(-1).mean(),
        lambda seed, dtype: [randn(8, 10, seed=seed, dtype=dtype)],
    ),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", TOLERANCE_CASES)
def test_tolerances_hold_on_other_seeds_and_are_not_loose(case, dtype):
    f, g, inputs = TOLERANCE_CASES[case]
    result = quick(f, g, *inputs(0, dtype))
    used = 0.0
    for seed in range(1000, 1100):
        actual, expected = f(*inputs(seed, dtype)), g(*inputs(seed, dtype))
        eval(result.assert_close)
        allowed = result.atol + result.rtol * expected.double().abs()
        used = max(used, float(((actual.double() - expected.double()).abs() / allowed).max()))
    assert used > 1 / 12


def test_it_is_deterministic_and_leaves_the_random_state():
    before = torch.get_rng_state()
    assert quick(manual, fused, *qkv()) == quick(manual, fused, *qkv())
    assert torch.equal(before, torch.get_rng_state())


def test_the_line_is_chosen_by_its_effect_on_the_output():
    def f(x):
        unimportant = x.bfloat16().float().sin()
        shifted = x + 1000
        return (shifted - 1000) + 1e-6 * unimportant

    result = quick(f, lambda x: x + 1e-6 * x.sin(), randn(64))
    assert result.equivalent
    assert "x + 1000" in line_of(result.accuracy[0])
    assert result.accuracy[0].ops == ("add",)
    assert result.accuracy[0].line_error == pytest.approx(result.accuracy[0].error, rel=0.05)


def test_the_line_is_found_among_many():
    lines = ["x = x * 1.01"] * 20
    lines[13] = "x = x.half().float()"
    scope = {}
    exec("def f(x):\n" + "".join(f"    {line}\n" for line in lines) + "    return x", scope)
    assert quick(scope["f"], lambda x: x * 1.01**19, randn(32)).accuracy[0].location.line == 15


def written_through_views(x):
    out = torch.empty_like(x)
    torch.mul(x[0], 0.3, out=out[0])
    out[1:] = x[1:]
    out[1:].t().mul_(0.3)
    return out


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ x.t()).to(x.dtype)


SAME = {
    "inner casts": (
        lambda x: x.float().softmax(-1, dtype=torch.float32).to(x.dtype),
        lambda x: x.softmax(-1),
    ),
    "inference mode": (
        torch.inference_mode()(lambda x: F.softmax(x.float(), -1).half()),
        lambda x: x.softmax(-1),
    ),
    "autocast": (under_autocast, lambda x: x @ x.t()),
    "views and writes": (written_through_views, lambda x: x * 0.3),
    "item": (lambda x: x / math.sqrt(x.square().sum().item()), lambda x: x / x.norm()),
    "tolist": (lambda x: x * sum(x.exp()[0].tolist()), lambda x: x * x[0].exp().sum()),
    "a constant tensor": (lambda x: x * torch.tensor(0.1, dtype=x.dtype), lambda x: x / 10),
    "an assigned constant": (
        lambda x: x.clone().index_put_((x > 0,), x.new_tensor(0.1)),
        lambda x: x.masked_fill(x > 0, 0.1),
    ),
    "a NumPy constant": (lambda x: (x * float(np.float32(7.3))).sin(), lambda x: (x * 7.3).sin()),
    "integer division": (
        lambda x: x * (torch.arange(16) / 7).to(x.dtype),
        lambda x: x * torch.arange(16) / 7,
    ),
    "a size from the data": (lambda x: x[x.sin() > 0.3].sum(), lambda x: (x * (x.sin() > 0.3)).sum()),
    "complex numbers": (
        lambda x: torch.fft.ifft(torch.fft.fft(x.float()).conj()).real[:, 0].to(x.dtype),
        lambda x: x[:, 0],
    ),
    "a written-out constant": (
        lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))),
        lambda x: F.gelu(x, approximate="tanh"),
    ),
    "a result that is 0": (lambda x: (x - x.mean()).sum() / 3, lambda x: x.new_zeros(())),
    "ill-conditioning": (lambda x: (x.double() + 1e12) - 1e12, lambda x: x.double()),
    "ties that rounding makes": (lambda x: x.softmax(-1).argmax(-1), lambda x: x.argmax(-1)),
}


@pytest.mark.parametrize("case", SAME)
def test_the_same_function_in_float16(case):
    result = quick(*SAME[case], randn(8, 16, dtype=torch.float16))
    assert result.equivalent
    assert not result.unchecked


def test_the_reference_means_what_the_real_dtype_means():
    x = rand(32, dtype=torch.float16)

    def f(x):
        return x + torch.finfo(x.dtype).eps

    assert quick(f, lambda x: x + 2**-10, x).equivalent
    assert not quick(f, lambda x: x + 2**-52, x).equivalent
    assert quick(
        lambda x: x.log().mul(0).add(math.inf).nan_to_num(), lambda x: torch.full_like(x, 65504), x
    ).equivalent


def test_a_small_epsilon_is_a_difference():
    assert not quick(naive_norm, lambda x: F.layer_norm(x, (64,), eps=1e-6), randn(4, 64)).equivalent


def test_float64_programs_are_held_to_a_tighter_threshold():
    x = randn(16)
    assert quick(lambda x: x * (1 + 1e-9), lambda x: x + 0, x).equivalent
    assert not quick(lambda x: x * (1 + 1e-9), lambda x: x + 0, x.double()).equivalent


def angles(base=10000.0):
    return torch.arange(512)[:, None] * base ** -(torch.arange(32) / 32)


def test_a_float32_table_may_round_but_not_be_wrong():
    x, table, wrong = randn(512, 32), angles().cos(), angles(10010.0).cos()
    result = quick(lambda x: x * table, lambda x: x * angles().cos(), x)
    assert result.equivalent
    assert "computed beforehand in float32" in str(result)
    assert not quick(lambda x: x * wrong, lambda x: x * angles().cos(), x).equivalent
    assert not quick(lambda x: x * table, lambda x: x * table * (1 + 2e-6), x).equivalent


def test_what_cannot_be_lifted_is_listed():
    def through_numpy(x):
        return torch.from_numpy(np.tanh((x / 3).numpy()))

    result = quick(through_numpy, lambda x: (x / 3).tanh(), randn(64))
    assert result.equivalent
    assert [(gap.file, "leaves torch" in gap.detail) for gap in result.unchecked] == [(__file__, True)]
    assert not quick(through_numpy, lambda x: (x / 3.01).tanh(), randn(64)).equivalent


def test_a_write_that_no_op_shows_is_noticed():
    def kernel(x):
        out = torch.zeros_like(x)
        np.exp(x.numpy(), out=out.numpy())
        return out

    result = quick(kernel, torch.exp, randn(64))
    assert result.equivalent
    assert any("written by code outside torch" in gap.detail for gap in result.unchecked)


def test_a_custom_op_is_lifted_from_within():
    @torch.library.custom_op("test_compare::swish", mutates_args=())
    def swish(x: torch.Tensor) -> torch.Tensor:
        return (x.float() * x.float().sigmoid()).to(x.dtype)

    result = quick(lambda x: swish(x), F.silu, randn(64, dtype=torch.float16))
    assert result.equivalent
    assert result.reference_gap < 1e-14


def test_overflow_leaves_no_tolerance():
    x = (rand(64) * 20).half()
    result = quick(lambda x: x.exp() / x.exp().sum(), lambda x: x.softmax(0), x)
    assert result.equivalent
    assert result.rtol is None
    assert result.accuracy[0].error == math.inf
    assert "no tolerance holds" in str(result)


@pytest.mark.parametrize(
    ("g", "kind", "text"),
    [
        (lambda x: (x, x), "structure", "gives 2 tensors"),
        (lambda x: x[None], "shape", "[8, 8] in `f` and [1, 8, 8] in `g`"),
        (lambda x: x.sqrt().square(), "non-finite", "is NaN in `g`"),
        (lambda x: x * (8 / 7) ** 0.5, "values", "sqrt(8/7)"),
        (lambda x: x / 8, "values", "1/8"),
        (lambda x: x - 0.25, "values", "minus 0.25"),
        (lambda x: x.t(), "values", "transposed"),
        (lambda x: x.flip(0), "values", "another order"),
        (lambda x: F.normalize(x), "values", "a factor of its own"),
        (
            lambda x: torch.cat([x[:6], x[6:].sin()]),
            "values",
            "16 of 64 elements differ, all at position 6..7 of axis 0",
        ),
    ],
)
def test_a_difference_is_described(g, kind, text):
    result = quick(lambda x: x + 0, g, randn(8, 8))
    assert [each.kind for each in result.differences] == [kind]
    assert text in str(result)


def test_integer_outputs():
    assert not quick(lambda x: x.argmax(-1), lambda x: x.abs().argmax(-1), randn(8, 8)).equivalent


def test_a_tie_in_the_example_is_only_a_warning():
    x = torch.tensor([[0.3, 0.7, 0.7], [0.1, 0.9, 0.2]])
    result = quick(lambda x: x.argmax(-1), lambda x: 2 - x.flip(-1).argmax(-1), x)
    assert result.equivalent
    assert "only at exact ties" in result.warnings[0].when


def test_outputs_are_paired_by_key_or_by_order():
    x = randn(8).requires_grad_()
    assert quick(lambda x: {"a": x.sin(), "b": x * 2}, lambda x: {"b": x + x, "a": x.sin()}, x).equivalent
    assert quick(lambda x: {"a": x.sin(), "b": 2.0}, lambda x: (x.sin(), None, 2.0), x).equivalent
    assert not quick(lambda x: {"a": x}, lambda x: {"b": x}, x).equivalent


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor * ctx.saved_tensors[0], None


def test_gradients_are_compared_when_inputs_carry_them():
    x = randn(16, dtype=torch.float16).requires_grad_()
    right = quick(lambda x: Square.apply(x, 2), torch.square, x)
    assert (right.equivalent, right.gradients) == (True, 1)
    assert right.accuracy[0].gradient_error > 0
    wrong = quick(lambda x: Square.apply(x, 2.0001), torch.square, x)
    assert [each.kind for each in wrong.differences] == ["gradient"]
    assert not quick(lambda x: x.detach().square(), torch.square, x).equivalent
    assert quick(lambda x: x.detach().square(), torch.square, x.detach()).equivalent
    assert x.grad is None


def test_writes_to_arguments_and_outside_tensors_are_undone():
    x, total = randn(8), torch.zeros(8)

    def f(x):
        total.add_(x.relu_())
        return total + 0

    result = quick(f, F.relu, x)
    assert result.equivalent
    assert "only `f` writes to `x`" in result.notes
    assert torch.equal(x, randn(8))
    assert not total.any()


def test_a_function_that_returns_nothing_is_judged_by_what_it_writes():
    def step(rate):
        def update(weight, gradient):
            weight.sub_(rate * gradient)

        return update

    assert quick(step(0.1), step(1 / 10), randn(8), rand(8)).equivalent
    assert "the output in `weight` differs" in str(quick(step(0.1), step(0.11), randn(8), rand(8)))


def test_a_compiler_that_changes_the_function_is_caught():
    def backend(graph, inputs):
        return lambda *args: [each * 1.01 for each in graph(*args)]

    def f(x):
        return x.sin()

    result = quick(f, torch.compile(f, backend=backend), randn(16))
    assert [each.kind for each in result.differences] == ["kernel"]


def test_the_same_random_draws_are_compared():
    def by_hand(x):
        return x * torch.empty_like(x).bernoulli_(0.7) / 0.7

    x = randn(64, dtype=torch.float16)
    result = quick(by_hand, lambda x: F.dropout(x, 0.3), x)
    assert result.equivalent
    assert "same seed" in str(result)
    assert quick(by_hand, lambda x: torch.native_dropout(x, 0.3, True)[0], x).equivalent
    assert not quick(by_hand, lambda x: F.dropout(x, 0.3) * 0.7, x).equivalent


def test_other_random_draws_are_refused():
    with pytest.raises(FxlintError, match="do not draw the same random numbers") as caught:
        quick(lambda x: F.dropout(x, 0.3), lambda x: F.dropout(x, 0.4), randn(64))
    assert caught.value.location.file == __file__


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quick(torch.sin, lambda x: x @ x, randn(2, 3)), "`g` raised RuntimeError on the example"),
        (lambda: quick(lambda x, y: x, lambda x: x, randn(2), randn(2)), "gives 2 positional arguments"),
        (lambda: quick(lambda x: None, lambda x: None, randn(2)), "nothing to compare"),
        (lambda: quick(torch.log, torch.sqrt, -rand(2)), "no finite value"),
        (lambda: compare(torch.nn.ReLU, F.relu, randn(2)), "pass an instance"),
        (lambda: compare(torch.sin, (randn(2),)), "two modules or functions"),
        (lambda: compare(torch.sin, torch.sin, randn(2), randn(2)), "one tuple"),
        (lambda: quick(torch.sin, torch.sin, randn(2), dtype="int8"), "dtype"),
    ],
)
def test_what_cannot_be_compared_is_refused(call, message):
    with pytest.raises(FxlintError, match=message):
        call()


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="needs grouped products")
def test_a_grouped_product_and_its_gradients_are_lifted():
    def grouped(x, experts):
        return torch._grouped_mm(x, experts, torch.tensor([8, 16], dtype=torch.int32))

    def looped(x, experts):
        return torch.cat([x[:8] @ experts[0], x[8:] @ experts[1]])

    result = quick(grouped, looped, randn(16, 8).requires_grad_(), rand(2, 8, 8).requires_grad_())
    assert (result.equivalent, result.unchecked, result.gradients) == (True, (), 2)
