"""How a difference that shows only on an edge input counts."""

import math

import pytest
import torch
import torch.nn.functional as F

import fxlint


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def masked(q, mask):
    return (q @ q.mT / 4).masked_fill(~mask, -math.inf).softmax(-1) @ q


def fused(q, keep):
    return F.scaled_dot_product_attention(q, q, q, keep)


def test_a_fully_masked_row_is_a_difference_that_keeps_the_tolerances():
    args = randn(1, 2, 6, 16), torch.ones(6, 6).tril().bool()
    result = fxlint.compare(masked, fused, args)
    assert [(each.kind, each.when) for each in result.differences] == [
        ("non-finite", "when `mask[0]` is all false")
    ]
    assert "on inputs like it, they differ only by rounding" in str(result)
    torch.testing.assert_close(masked(*args), fused(*args), rtol=result.rtol, atol=result.atol)
    assert fxlint.compare(masked, fused, args, edges=False).equivalent


def test_a_mask_that_hides_nothing_does_not_hide_that_it_is_ignored():
    kwargs = {"q": randn(1, 2, 6, 16), "mask": torch.ones(6, 6).bool()}
    result = fxlint.compare(lambda q, mask: fused(q, None), fused, kwargs)
    assert result.differences[0].when == "when `mask[..., 4:]` is false"


def test_an_empty_segment_is_found_from_the_second_program_in_the_first_ones_words():
    def safe(x, slot):
        return torch.zeros(4).scatter_reduce(0, slot, x, "mean", include_self=False)

    def plain(values, index):
        return torch.zeros(4).index_add(0, index, values) / torch.zeros(4).index_add(0, index, torch.ones(12))

    (difference,) = fxlint.compare(safe, plain, (randn(12), torch.arange(12) % 4)).differences
    assert "`slot`" in difference.when
    assert "NaN in `plain`" in difference.message


def test_a_clamp_that_the_example_does_not_reach():
    f, g, x = lambda x: x.clamp(max=30).exp(), lambda x: x.exp(), randn(16)
    assert not fxlint.compare(f, g, x).equivalent
    assert fxlint.compare(f, g, x, inputs="x=float32[16] in -10..10").equivalent
    assert fxlint.compare(lambda x: f(fxlint.assume(x, -10, 10)), g, x).equivalent


@pytest.mark.parametrize(
    ("f", "g", "text"),
    [
        (lambda x: x.exp() / x.exp().sum(), lambda x: x.softmax(0), "is NaN"),
        (lambda x: x / (x.norm() + 1e-8), lambda x: F.normalize(x, dim=0), "tiny"),
        (lambda x: torch.where(x >= 0, x, 0), lambda x: x.relu(), "the gradient of `x`"),
    ],
    ids=["overflow", "epsilon", "kink"],
)
def test_what_is_only_a_warning_unless_strict(f, g, text):
    x = randn(16).requires_grad_()
    result = fxlint.compare(f, g, x)
    assert result.equivalent
    assert any(text in f"{each.when} {each.message}" for each in result.warnings)
    assert not fxlint.compare(f, g, x, strict=True).equivalent


def test_an_exception_in_one_is_a_warning():
    def checked(x):
        if not x.any():
            raise ValueError("no signal")
        return x * 2

    (warning,) = fxlint.compare(checked, lambda x: x + x, randn(8)).warnings
    assert (warning.kind, warning.details) == ("exception", ("no signal",))
