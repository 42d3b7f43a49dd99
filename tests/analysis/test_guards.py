"""True guards clear a warning, and false ones do not."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import where

import fxlint
from tests.checking import CLAMP_STOPS_GRADIENT_AT_BOUND, proven, warnings_in

torch.manual_seed(0)
X = torch.randn(6, 4)
MASK = torch.ones(6, 4, dtype=torch.bool)
SLOT = torch.arange(6) % 3


def pooled(x, slot):
    return x.new_zeros(3, 4).index_add(0, slot, x), x.new_zeros(3).index_add(0, slot, x.new_ones(6))


def by_slot(finish):
    return lambda x, slot: finish(*pooled(x, slot), slot)


def asserted(total, n, slot):
    assert (n > 0).all()
    return total / n[:, None]


def raises_on_minimum(total, n, slot):
    if n.min() == 0:
        raise ValueError("an empty slot")
    return total / n[:, None]


def returns_if_any_is_empty(total, n, slot):
    if (n == 0).any():
        return total
    return total / n[:, None]


def patched_in_place(total, n, slot):
    n[n == 0] = 1
    return total / n[:, None]


def written_where_safe(total, n, slot):
    out, used = torch.zeros_like(total), n > 0
    out[used] = total[used] / n[used].unsqueeze(1)
    return out


def assumed(total, n, slot):
    return total / fxlint.assume(n, min=1)[:, None]


def only_checks_the_sum(total, n, slot):
    if n.sum() == 0:
        return total
    return total / n[:, None]


def only_asserts_any(total, n, slot):
    assert n.any()
    return total / n[:, None]


def checks_too_late(total, n, slot):
    mean = total / n[:, None]
    assert mean.isfinite().all()
    return mean


SLOT_GUARDS = {
    "clamp": lambda total, n, slot: total / n.clamp(min=1)[:, None],
    "maximum": lambda total, n, slot: total / torch.maximum(n, torch.ones_like(n))[:, None],
    "epsilon": lambda total, n, slot: total / (n[:, None] + 1e-8),
    "where inside": lambda total, n, slot: total / where(n > 0, n, 1.0)[:, None],
    "where outside": lambda total, n, slot: where(n[:, None] > 0, total / n[:, None], 0.0),
    "masked_fill": lambda total, n, slot: total / n.masked_fill(n == 0, 1)[:, None],
    "adding the test": lambda total, n, slot: total / (n + (n == 0))[:, None],
    "the same mask": lambda total, n, slot: total[n > 0] / n[n > 0][:, None],
    "a float test": lambda total, n, slot: total[n.bool()] / n[n.bool(), None],
    "gathering back": lambda total, n, slot: total[slot] / n[slot, None],
    "gathering the quotient": lambda total, n, slot: (total / n[:, None])[slot],
    "nan_to_num": lambda total, n, slot: (total / n[:, None]).nan_to_num(),
    "assert": asserted,
    "raise": raises_on_minimum,
    "early return": returns_if_any_is_empty,
    "in place": patched_in_place,
    "masked write": written_where_safe,
    "assume": assumed,
}
FALSE_SLOT_GUARDS = {
    "none": lambda total, n, slot: total / n[:, None],
    "multiplying by a mask": lambda total, n, slot: total / n[:, None] * (n > 0)[:, None],
    "clamping at 0": lambda total, n, slot: total / n.clamp(min=0)[:, None],
    "clamping the result": lambda total, n, slot: (total / n[:, None]).clamp(-1, 1),
    "epsilon outside": lambda total, n, slot: total / n[:, None] + 1e-8,
    "a mask on other elements": lambda total, n, slot: where(n.flip(0)[:, None] > 0, total / n[:, None], 0.0),
    "all counts being 0": only_checks_the_sum,
    "any count being set": only_asserts_any,
    "a check afterwards": checks_too_late,
}


@pytest.mark.parametrize("guard", SLOT_GUARDS)
def test_a_guard_on_a_count_clears_the_warning(guard):
    function = by_slot(SLOT_GUARDS[guard])
    assert warnings_in(function, X, SLOT) == []
    if guard not in ("assert", "raise", "assume"):
        x = X.clone().requires_grad_()
        result = function(x, SLOT * 0)
        assert result.isfinite().all()
        assert torch.autograd.grad(result.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("guard", FALSE_SLOT_GUARDS)
def test_a_false_guard_on_a_count_does_not(guard):
    assert warnings_in(by_slot(FALSE_SLOT_GUARDS[guard]), X, SLOT) == ["div-by-zero"]


def python_maximum(x, mask):
    return (x * mask).sum() / max(mask.sum().item(), 1)


def python_int(x, mask):
    count = int(mask.sum())
    return (x * mask).sum() / count if count else x.sum() * 0


def python_or(x, mask):
    return (x * mask).sum() / (mask.sum().item() or 1)


def nothing_selected(x, mask):
    return x[mask].mean() if mask.any() else x.sum() * 0


def no_rows(x, mask):
    chosen = x[mask]
    return chosen.max() if len(chosen) > 0 else x.sum() * 0


def no_elements(x, mask):
    chosen = x[mask]
    return x.sum() * 0 if chosen.numel() == 0 else chosen.mean()


def every_row_is_used(x, mask):
    assert mask.any(1).all()
    return (x * mask).sum(1) / mask.sum(1)


def whole_mask_is_checked(x, mask):
    return (x * mask).sum(1) / mask.sum(1) if mask.any() else x.sum(1)


def one_may_be_left(x, mask):
    return x[mask].std() if mask.any() else x.sum() * 0


def masked_rows(x, mask):
    return x.masked_fill(~mask, -math.inf).softmax(-1)


def first_key_is_kept(x, mask):
    mask = mask.clone()
    mask[:, 0] = True
    return masked_rows(x, mask)


def empty_rows_are_opened(x, mask):
    return masked_rows(x, mask | ~mask.any(-1, keepdim=True))


MASKED = [
    (python_maximum, []),
    (python_int, []),
    (python_or, []),
    (nothing_selected, []),
    (no_rows, []),
    (no_elements, []),
    (every_row_is_used, []),
    (first_key_is_kept, []),
    (empty_rows_are_opened, []),
    (lambda x, mask: x / (mask.float() + (1 - mask.float())), []),
    (lambda x, mask: x.sum() / (mask.sum() + (~mask).sum()), []),
    (lambda x, mask: where(mask.any(-1, keepdim=True), masked_rows(x.detach(), mask), 0), []),
    (lambda x, mask: F.scaled_dot_product_attention(x[None], x[None, :4], x[None, :4], mask[None]), []),
    (lambda x, mask: x.masked_fill(x < x.topk(2).values[:, -1:], -math.inf).softmax(-1), []),
    (lambda x, mask: x.sum() / (x == x.max()).sum(), []),
    (masked_rows, ["masked-softmax"]),
    (whole_mask_is_checked, ["div-by-zero"]),
    (one_may_be_left, ["empty-reduction"]),
    (lambda x, mask: x.sum() / float(mask.sum()), ["div-by-zero"]),
    (lambda x, mask: x[mask].sum() / len(x[mask]), ["div-by-zero"]),
    (lambda x, mask: x + (1 - mask.float()) * -math.inf, ["inf-arithmetic"]),
    (lambda x, mask: where(mask.sum(1) > 0, (x * mask).sum(1) / mask.sum(1), 0), ["masked-nan-gradient"]),
]


@pytest.mark.parametrize(("function", "expected"), MASKED)
def test_guards_on_masks(function, expected):
    assert warnings_in(function, X, MASK) == expected


def shifted_by_segment(x):
    peak = x.new_zeros(3, 4).scatter_reduce(
        0, SLOT[:, None].expand(6, 4), x.detach(), "amax", include_self=False
    )
    weight = (x - peak[SLOT]).exp()
    return weight / x.new_zeros(3, 4).index_add(0, SLOT, weight)[SLOT]


def inverse_degree(x):
    scale = x.detach().abs().sum(1).pow(-0.5)
    scale[scale == math.inf] = 0
    return x * scale[:, None]


def spans_are_checked(x):
    low, high = x.min(), x.max()
    return (x - low) / (high - low) if high > low else x


def similarities(x):
    unit = F.normalize(x, dim=1)
    return unit @ unit.T


VALUES = [
    (lambda x: where(x > 0, where(x > 0, x, 1.0).sqrt(), 0.0), []),
    (lambda x: where(x > 0, x.detach().log(), 0.0), []),
    (lambda x: x.relu().sqrt(), []),
    (lambda x: x.clamp(min=1e-8).sqrt(), []),
    (lambda x: x.detach().clamp(min=0).sqrt(), []),
    (lambda x: (x * x).sum(1).add(1e-12).sqrt(), []),
    (lambda x: x.norm(dim=1) + x.std(1, correction=0), []),
    (lambda x: x.detach().sigmoid().log().clamp(min=-100), []),
    (lambda x: (x - x.max()).exp().sum().log(), []),
    (lambda x: (x - x.logsumexp(1, keepdim=True)).exp(), []),
    (lambda x: x.log_softmax(1).exp().sum(1).log(), []),
    (lambda x: x.softmax(1).amax(1).log(), []),
    (lambda x: (-x.abs()).exp().log1p(), []),
    (lambda x: where(x > 0, x, x.clamp(max=0).exp() - 1), []),
    (lambda x: x.half().float().square().sum(), []),
    (lambda x: (similarities(x) / 0.07).exp().sum(1).log(), []),
    (lambda x: (x.square() / (x.square().sum() + 1e-8)).neg().add(1.001).log(), []),
    (shifted_by_segment, []),
    (inverse_degree, []),
    (spans_are_checked, []),
    (lambda x: x.clamp(min=0).sqrt(), [] if CLAMP_STOPS_GRADIENT_AT_BOUND else ["singular-gradient"]),
    (lambda x: x.square().sum(1).sqrt() + 1e-8, ["singular-gradient"]),
    (lambda x: where(x > 0, x.sqrt(), 0.0), ["masked-nan-gradient"]),
    (lambda x: where(x > 20, x, x.exp().log1p()), ["masked-nan-gradient"]),
    (lambda x: x.abs().log() * (x != 0), ["domain"]),
    (lambda x: 1 / (1 + (-x).exp()), ["exp-overflow"]),
    (lambda x: (x - x.amin(1, keepdim=True)).exp(), ["exp-overflow"]),
    (lambda x: (similarities(x) / 0.01).exp(), ["exp-overflow"]),
    (lambda x: similarities(x.detach()).acos(), ["domain"]),
    (lambda x: x.half() / (x.half().abs().amax() + 1e-8), ["vanishing-epsilon"]),
    (lambda x: x.half().square().float().sum(), ["half-overflow"]),
    (lambda x: (x - x.min()) / (x.max() - x.min()), ["div-by-zero"]),
]


@pytest.mark.parametrize(("function", "expected"), VALUES)
def test_guards_on_values(function, expected):
    assert warnings_in(function, X) == expected


def test_a_guard_is_a_proof_and_not_only_silence():
    report = fxlint.check(by_slot(SLOT_GUARDS["assert"]), (X, SLOT), strict=True)
    assert (report.findings, report.outputs[0].nan) == ((), False)
    assert report.proven_safe
    assert proven(by_slot(FALSE_SLOT_GUARDS["none"]), X, SLOT).nan


def test_assume_does_nothing_outside_a_check():
    assert fxlint.assume(X, min=100) is X
    with pytest.raises(ValueError, match="above max"):
        fxlint.assume(X, min=1, max=0)


def sizes_of(boxes):
    low, high = boxes.split(2, -1)
    return (high - low).clamp(min=0)


def rows_with_area(boxes):
    return sizes_of(boxes[(sizes_of(boxes) > 0).all(-1)]).log()


def rows_with_some_extent(boxes):
    return sizes_of(boxes[(sizes_of(boxes) > 0).any(-1)]).log()


def rows_checked_on_another_column(boxes):
    return boxes[boxes[:, 0] > 0][:, 1].log()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (rows_with_area, []),
        (lambda boxes: boxes[boxes[:, 0] > 0][:, 0].log(), []),
        (lambda boxes: (lambda kept: kept / kept.norm(dim=1)[:, None])(boxes[boxes.norm(dim=1) > 1e-6]), []),
        (rows_with_some_extent, ["domain"]),
        (rows_checked_on_another_column, ["domain"]),
    ],
)
def test_filtering_rows_guards_what_is_computed_from_them_again(function, expected):
    assert warnings_in(function, X) == expected
    assert proven(function, X).inf or not expected
