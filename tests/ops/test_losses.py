"""Losses, with targets that are values and targets that are labels."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.ops.harness import assert_sound
from tests.ops.layers import FLOATS, K, N, bounds, call, constant, filled, random, span
from tests.ops.models import hazards

NONE, MEAN, SUM = range(3)
LABELS = torch.tensor([0, 3, -100, 1, 1, 4])


def probability(x):
    return x.nan_to_num().clamp(0, 1)


LOSSES = {
    "mse": F.mse_loss,
    "smooth l1": lambda x, t, **how: [F.smooth_l1_loss(x, t, beta=beta, **how) for beta in (1, 0.01)],
    "huber": lambda x, t, **how: F.huber_loss(x, t, delta=3.0, **how),
    "soft margin": F.soft_margin_loss,
    "bce": lambda x, t, **how: [
        F.binary_cross_entropy(probability(x), probability(t), weight, **how) for weight in (None, t[0])
    ],
    "logits": lambda x, t, **how: [
        F.binary_cross_entropy_with_logits(x, probability(t), **how),
        F.binary_cross_entropy_with_logits(x, t, t[0], pos_weight=t[1].abs(), **how),
    ],
    "nll": lambda x, t, **how: [F.nll_loss(x, LABELS, weight, **how) for weight in (None, t[0], t[1].abs())],
    "nll of one": lambda x, t, **how: [F.nll_loss(x[0], LABELS[at], t[0].abs(), **how) for at in (1, 2)],
    "nll of pixels": lambda x, t, **how: F.nll_loss(x.view(1, 5, 2, 3), LABELS.view(1, 2, 3), **how),
    "nll of nothing": lambda x, t, **how: F.nll_loss(x, LABELS * 0, ignore_index=0, **how),
}
WIDE_LOSSES = {
    "margin": lambda x, t, **how: F.multi_margin_loss(x, LABELS.clamp(min=0), 2, 0.5, t[0], **how),
    "many margins": lambda x, t, **how: F.multilabel_margin_loss(
        x, LABELS.clamp(min=-1)[:5].expand(6, 5), **how
    ),
    "ctc": lambda x, t, **how: [
        F.ctc_loss(
            x.view(3, 2, 5), torch.tensor([[1, 2], [3, 3]]), (3, frames), (2, 2), zero_infinity=zero, **how
        )
        for frames, zero in [(3, False), (2, False), (2, True)]
    ],
}


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in LOSSES for dtype in FLOATS] + [(name, torch.float32) for name in WIDE_LOSSES],
    ids=str,
)
def test_losses_are_sound(name, dtype, reduction):
    def loss(x, target):
        return (LOSSES | WIDE_LOSSES)[name](x, target, reduction=reduction)

    assert_sound(loss, random(6, 5, dtype=dtype, scale=4), random(5, 6, dtype=dtype, grad=False).T)


def test_a_long_half_precision_mean_is_sound():
    x, labels = torch.full((9000, 2), -9.0, dtype=torch.float16), torch.zeros(9000, dtype=torch.int64)
    assert_sound(lambda x: [F.nll_loss(x, labels), F.mse_loss(x, -x)], x, rounds=1)


def nll(labels, weight=None, reduction=MEAN, ignored=-100, **options):
    x, shape = span(-8, -1, labels.shape[0], 10), labels.shape if reduction == NONE else ()
    op, (loss, _) = call("nll_loss_forward", [shape, ()], x, labels, weight, reduction, ignored, **options)
    return op, loss


def labels(lo, hi, count=N):
    return span(lo, hi, count, dtype="int64")


def test_a_mean_over_labels_stays_within_the_losses():
    op, loss = nll(labels(0, 9))
    assert (bounds(loss), op.flags) == ((1, 8), [])
    assert bounds(nll(labels(0, 9), span(1, 5, 10))[1]) == (1, 8)
    assert bounds(nll(labels(0, 9), reduction=SUM)[1]) == (1, 800)


def test_a_mean_is_empty_if_every_label_is_ignored():
    op, loss = nll(labels(-100, 9))
    assert [(flag.hazard.name, flag.operand, flag.certain) for flag in op.flags] == [("EMPTY", 1, False)]
    assert loss.nan
    op, loss = nll(labels(-100, -100))
    assert hazards(op) == {"EMPTY": True}
    assert loss.is_only(np.nan)
    assert hazards(nll(labels(0, 9, K))[0]) == {"EMPTY": False}
    assert not nll(labels(-100, -100), reduction=SUM)[0].flags


@pytest.mark.parametrize("proving", [False, True])
def test_one_padded_label_cannot_fill_a_batch(proving):
    op, loss = nll(labels(np.array([0, 0, -100]), np.array([9, 9, -100]), 3), proving=proving)
    assert bounds(loss) == pytest.approx((1, 8), rel=1e-4)
    assert not op.flags


def test_an_ignored_label_has_a_loss_of_zero():
    _, loss = nll(constant([3, -100]), reduction=NONE)
    assert (loss.lo.tolist(), loss.hi.tolist()) == ([1, 0], [8, 0])


def test_labels_are_checked_except_for_the_ignored_one():
    assert hazards(nll(labels(0, 10))[0]) == {"BAD_INDEX": False}
    assert hazards(nll(labels(-1, -1))[0]) == {"BAD_INDEX": True}
    assert "BAD_INDEX" not in hazards(nll(labels(0, 255), ignored=255)[0])
    assert "BAD_INDEX" in hazards(nll(labels(0, 255), ignored=255, proving=True)[0])
    assert "BAD_INDEX" not in hazards(nll(labels(-1, 9), ignored=-1, proving=True)[0])


def test_the_total_weight_is_zero_if_only_weightless_classes_occur():
    weight = constant([0.0] + [1.0] * 9)
    assert hazards(nll(labels(0, 9), weight)[0]) == {"ZERO_DIVISOR": False}
    assert hazards(nll(labels(0, 0), weight)[0]) == {"ZERO_DIVISOR": True}
    assert not nll(labels(1, 9), weight)[0].flags


def test_a_masked_class_matters_only_if_a_label_can_name_it():
    x = constant([[-1.0, -2.0, -np.inf]]).but(shape=(N, 3))
    assert bounds(call("nll_loss_forward", [(), ()], x, labels(0, 1), None, MEAN, -100)[1][0]) == (1, 2)
    assert call("nll_loss_forward", [(), ()], x, labels(0, 2), None, MEAN, -100)[1][0].pinf


@pytest.mark.parametrize(("name", "largest"), [("mse_loss", 9), ("smooth_l1_loss", 2.5), ("huber_loss", 2.5)])
def test_distance_losses_are_never_negative(name, largest):
    op, loss = call(name, (), span(-2, 2, N), span(0, 1, N), proving=True)
    assert (loss.min, loss.max, op.flags) == (0, pytest.approx(largest, rel=1e-4), [])
    assert call(name, (), filled(3, N), filled(3, N))[1].value == 0
    assert hazards(call(name, (), span(0, 1, K), span(0, 1, K))[0]) == {"EMPTY": False}


def test_a_squared_error_overflows_half_precision():
    x = span(-200, 200, N, dtype="float16")
    assert "OVERFLOW" in hazards(call("mse_loss", (), x, x, dtype="float16")[0])


def test_binary_cross_entropy_raises_outside_the_unit_interval():
    op, loss = call("binary_cross_entropy", (), span(0, 1, N), span(0, 1, N))
    assert (bounds(loss), op.flags) == ((0, 100), [])
    op, _ = call("binary_cross_entropy", (), span(0, 1.5, N), span(0, 1, N))
    assert [(flag.hazard.name, flag.raises, flag.reach) for flag in op.flags] == [
        ("OUT_OF_DOMAIN", True, 1.5)
    ]


@pytest.mark.parametrize("proving", [False, True])
def test_the_loss_from_logits_is_at_most_their_size(proving):
    op, loss = call(
        "binary_cross_entropy_with_logits", (), span(-1000, 1000, N), span(0, 1, N), proving=proving
    )
    assert (loss.min, bounds(loss)[1], op.flags) == (0, pytest.approx(1000, rel=1e-3), [])


def test_ctc_is_infinite_without_enough_frames():
    def ctc(frames, zero_infinity=False):
        arguments = span(-9, 0, 10, 1, 5), span(1, 4, 1, 4, dtype="int64"), [frames], [4], 0, zero_infinity
        op, (loss, _) = call("_ctc_loss", [(1,), (1, 10, 9)], *arguments)
        return op, loss

    assert bounds(ctc(10)[1]) == (0, 90)
    assert hazards(ctc(3)[0]) == {"POLE": True}
    assert not ctc(3, zero_infinity=True)[0].flags
