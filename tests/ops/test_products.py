"""Matrix products and distances."""

import itertools

import numpy as np
import pytest
import torch

from fxlint.ops.tensors import range_of
from tests.ops.harness import assert_sound, escapes
from tests.ops.layers import FLOATS, K, N, bounds, call, constant, filled, random, span
from tests.ops.models import hazards

PRODUCTS = {
    "mm": lambda a, b: a[0] @ b[0],
    "bmm": torch.bmm,
    "addmm": lambda a, b: [
        torch.addmm(b[1, 0], a[0], b[0], beta=s, alpha=t) for s, t in [(1, 1), (0, -0.3), (2, 0)]
    ],
    "baddbmm": lambda a, b: torch.baddbmm(b[:, :1], a, b, alpha=0.125),
    "addbmm": lambda a, b: torch.addbmm(b[0, 0], a, b, beta=-2),
    "mv": lambda a, b: [a[0] @ a[1, 0], torch.addmv(a[0, 0], b[0], b[1, 0], alpha=3)],
    "dot": lambda a, b: [a[0, 0].dot(b[0, :, 0]), a[0, 0].vdot(a[0, 0])],
    "bilinear": lambda a, b: torch.bilinear(a[0], b[0, :3, :2], b.permute(2, 1, 0), None),
    "cross": lambda a, b: torch.linalg.cross(a[..., :3], b[:, :3, :3]),
    "empty": lambda a, b: torch.addmm(b[0, 0], a[0, :, :0], b[0, :0]),
}


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_sound(name, dtype):
    assert_sound(PRODUCTS[name], random(2, 3, 40, dtype=dtype), random(2, 40, 4, dtype=dtype))


@pytest.mark.parametrize("name", [name for name in PRODUCTS if name != "bilinear"])
def test_complex_products_are_sound(name):
    a, b = (torch.view_as_complex(random(*shape, 2, grad=False)) for shape in [(2, 3, 40), (2, 40, 4)])
    assert_sound(PRODUCTS[name], a, b, rounds=1)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8], ids=str)
@pytest.mark.parametrize("scale", [3, 2e9])
def test_integer_products_are_sound(dtype, scale):
    a, b = (random(*shape, scale=scale, grad=False).long().to(dtype) for shape in [(3, 9), (9, 4)])
    assert_sound(lambda a, b: [a @ b, torch.addmm(b[0], a, b, beta=2, alpha=-3), a @ a[0]], a, b, rounds=1)


def test_sparse_products_are_sound():
    def products(a, b):
        return [torch.sparse.mm(a.relu().to_sparse(), b), a.to_sparse_csr() @ b]

    assert_sound(products, random(3, 9, grad=False), random(9, 4, grad=False))


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, float("inf")])
@pytest.mark.parametrize("rows", [3, 30])
def test_distances_are_sound(p, rows):
    assert_sound(lambda a, b: [torch.cdist(a, b, p), torch.pdist(a, p)], random(rows, 5), random(4, 5))


def test_expanded_distances_are_sound_where_they_cancel():
    assert_sound(lambda x: torch.cdist(x, x), random(30, 5, scale=1e-3, grad=False) + 1000, rounds=1)


def test_bounds_may_vary_along_any_axes_of_either_factor():
    a, b = random(2, 3, 5, grad=False) + 0.5, random(2, 5, 4, grad=False)
    subsets = [axes for size in range(4) for axes in itertools.combinations(range(3), size)]
    for first, second in itertools.product(subsets, subsets):
        _, result = call(
            "bmm", (2, 3, 4), range_of(a).merged(first), range_of(b).merged(second), proving=True
        )
        assert escapes(a @ b, result) is None


def test_a_product_spans_its_terms():
    op, result = call("mm", (2, 3), span(-1, 2, 2, 10), span(3, 4, 10, 3))
    assert bounds(result) == (-40, 80)
    assert list(op.axis_maps.values()) == [((0,), None), (None, (1,))]
    assert not op.flags
    assert not op.proposals


@pytest.mark.parametrize("proving", [False, True])
def test_zeros_times_finite_weights_are_zero(proving):
    assert call("mm", (2, 3), filled(0, 2, 10), span(-3e38, 3e38, 10, 3), proving=proving)[1].value == 0


def test_positive_terms_are_proven_to_stay_positive():
    _, result = call("mm", (2, 3), span(1e-6, 1e3, 2, 1000), span(1, 2, 1000, 3), proving=True)
    assert bounds(result) == pytest.approx((1e-3, 2e6), rel=1e-3)


def test_weights_that_sum_to_one_keep_the_unit_interval():
    _, result = call("mv", (N,), span(0, 1, N, 3), constant([0.299, 0.587, 0.114]), proving=True)
    assert bounds(result) == pytest.approx((0, 1), abs=1e-5)


def test_a_mask_passes_through_baddbmm():
    mask = constant([[0.0, -np.inf], [0.0, 0.0]])
    op, result = call("baddbmm", (N, 2, 2), mask, span(-1, 1, N, 2, 8), span(-1, 1, N, 8, 2), alpha=0.5)
    assert result.is_only(-np.inf).tolist() == [[False, True], [False, False]]
    assert (result.min, result.max, result.nan) == (-4, 4, False)
    assert not op.flags


def test_a_beta_of_zero_ignores_nan():
    assert bounds(call("addmm", (1, 1), filled(np.nan, 1), filled(1, 1, 2), filled(1, 2, 1), beta=0)[1]) == (
        2,
        2,
    )


def test_infinity_times_zero_is_invalid():
    op, result = call("mm", (1, 1), constant([[np.inf, 1.0]]), constant([[0.0], [1.0]]))
    assert hazards(op) == {"INVALID": True}
    assert result.is_only(np.nan)
    op, result = call("mm", (1, 1), constant([[np.inf, 1.0]]), constant([[1.0], [0.0]]))
    assert not op.flags
    assert result.is_only(np.inf)


def test_a_half_product_overflows_only_if_its_result_does():
    q, k = span(-100, 100, 1, 4, 64, dtype="float16"), span(-100, 100, 1, 64, 4, dtype="float16")
    assert hazards(call("bmm", (1, 4, 4), q, k, dtype="float16")[0]) == {"OVERFLOW": False}
    assert not call("baddbmm", (1, 4, 4), q, q, k, beta=0, alpha=0.01, dtype="float16")[0].flags
    assert bounds(call("bmm", (1, 4, 4), q, k, dtype="float16", relational_bound=(-10, 10))[1]) == (-10, 10)


def test_wide_products_can_be_assumed_finite():
    huge = span(-3e38, 3e38, 4, 4)
    op, result = call("addmm", (4, 4), huge, huge, huge, proving=True, may_overflow=False)
    assert result.is_finite
    assert not op.flags
    assert call("mm", (4, 4), huge, huge, proving=True)[1].nan


def test_a_sum_of_unknown_length_may_be_empty():
    assert bounds(call("mm", (2, 2), span(1, 2, 2, K), span(1, 1, K, 2))[1]) == (0, 200)


def test_integer_products_wrap():
    op, _ = call(
        "mm", (1, 1), span(0, 2**31, 1, 2, dtype="int64"), span(0, 2**31, 2, 1, dtype="int64"), dtype="int64"
    )
    assert [(flag.hazard.name, flag.reach) for flag in op.flags] == [("WRAP", 2**63)]
    small = span(-128, 127, 32, 32, dtype="int8")
    assert bounds(call("_int_mm", (32, 32), small, small, dtype="int32")[1]) == (
        -32 * 128 * 127,
        32 * 128 * 128,
    )


def test_a_grouped_product_sums_up_to_the_whole_inner_axis():
    offsets = span(0, 100, 2, dtype="int32")
    assert bounds(call("_grouped_mm", (N, 4), span(0, 1, N, 8), span(-1, 2, 2, 8, 4), offsets)[1]) == (-8, 16)


def test_a_row_is_at_distance_zero_from_itself():
    x = span(0, 1, N, 4)
    op, result = call("_cdist_forward", (N, N), x, x, 2.0, None)
    assert bounds(result) == (0, 2)
    assert [(each.value, each.unfillable) for each in op.proposals] == [(0, (0, 1))]
