"""Causes that make a warning, each with an input that shows it, and the look-alikes that must stay quiet."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from tests.checking import gradients_fail, only_warning, warnings_in


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def by_analysis(function, *args):
    return warnings_in(function, *args, confirm=False)


def test_a_dead_row_of_a_table():
    table = nn.Embedding(10, 4)

    def unit(ids):
        return table(ids) / table(ids).norm(dim=-1, keepdim=True)

    assert by_analysis(unit, torch.tensor([1, 2])) == []
    table.weight.data[3] = 0
    assert "row 3" in only_warning(unit, torch.tensor([1, 2]), confirm=False).condition
    assert unit(torch.tensor([3])).isnan().all()


@pytest.mark.parametrize(("epsilon", "rules"), [(0, ["singular-gradient"]), (1e-12, [])])
def test_the_root_of_a_gradient_that_dead_units_make_zero(epsilon, rules):
    critic = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))

    def penalty(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return ((slope.square().sum(1) + epsilon).sqrt() - 1).square().mean()

    assert by_analysis(penalty, torch.randn(3, 4)) == rules
    critic[0].bias.data.fill_(-100)
    penalty(torch.randn(3, 4)).backward()
    assert critic[0].weight.grad.isnan().any() == bool(rules)


def others_total(scores):
    return ((scores - scores.amax(1, keepdim=True)).exp() * (1 - torch.eye(4))).sum(1).log()


def test_a_row_maximum_that_is_masked_out_afterwards():
    assert by_analysis(others_total, torch.randn(4, 4)) == ["domain"]
    assert others_total(200 * torch.eye(4)).isinf().all()


def test_a_mask_before_the_maximum_is_quiet():
    assert (
        by_analysis(lambda x: others_total(x.masked_fill(torch.eye(4).bool(), -1e9)), torch.randn(4, 4)) == []
    )


def test_causes_that_give_one_element_two_values_do_not_combine():
    def blend(x):
        share = x.clamp(-1, 1)
        return (x.square() + (1 - share).square()).log()

    assert by_analysis(blend, torch.randn(4)) == []


def test_a_blend_by_soft_labels_stays_between_its_ends():
    def focal_weight(logits, other, y):
        return (1 - (logits.sigmoid() * y + other.sigmoid() * (1 - y))) ** 1.5

    assert by_analysis(focal_weight, torch.randn(4), torch.randn(4), torch.rand(4)) == []


def test_a_gram_matrix_with_a_ridge_has_no_negative_trace():
    def scale(x):
        return torch.addmm(1e-5 * torch.eye(3), x, x.T).diagonal().sum().sqrt()

    assert by_analysis(scale, torch.randn(3, 8)) == []


def test_an_epsilon_of_zero_leaves_a_precondition_as_it_is():
    assert by_analysis(lambda density: (density + 0.0).log(), torch.rand(4) + 0.1) == []


def test_a_size_that_is_tested_for_zero_must_be_selected_and_not_multiplied_away():
    layer = nn.Linear(4, 3)

    def direction(x, select):
        length = layer(x).square().sum(1)
        is_long = length > 1e-6
        return (length[is_long].rsqrt() if select else length.rsqrt() * is_long).sum()

    assert by_analysis(direction, torch.randn(4, 4), False) == ["div-by-zero"]
    assert by_analysis(direction, torch.randn(4, 4), True) == []


@pytest.mark.parametrize(("squash", "rules"), [(lambda x: x, ["inf-arithmetic"]), (torch.exp, [])])
def test_a_learned_factor_on_masked_scores(squash, rules):
    gain, later = nn.Parameter(torch.tensor(2.0)), torch.ones(4, 4).triu(1).bool()

    def weights(x, hidden):
        totals = x.cumsum(0)
        scores = (totals[:, None] - totals[None]).masked_fill(hidden & later, -torch.inf)
        return (squash(scores) * gain).softmax(-1)

    found = by_analysis(weights, torch.randn(4), torch.zeros_like(later))
    assert [each for each in found if each != "exp-overflow"] == rules
    weights(torch.randn(4), later)[:, 0].sum().backward()
    assert gain.grad.isnan() == bool(rules)


def test_the_angle_of_a_fading_spectrum():
    def phase(wave):
        spectrum = torch.fft.rfft(wave)
        return torch.atan2(spectrum.imag, spectrum.real)

    assert by_analysis(phase, torch.randn(8)) == ["singular-gradient"]
    assert gradients_fail(phase, 1e-21 * torch.randn(8))


@pytest.mark.parametrize(("dtype", "rules"), [(torch.bfloat16, ["inexact-integer"]), (torch.float32, [])])
def test_a_large_phase_in_16_bits(dtype, rules):
    def waves(x):
        return x + (torch.linspace(0, 1, 64).to(dtype) * 1000).sin()

    assert by_analysis(waves, torch.randn(64)) == rules
    error = (waves(0).double() - (torch.linspace(0, 1, 64).double() * 1000).sin()).abs().max()
    assert (error > 0.5) == bool(rules)


def test_a_sine_of_small_activations_in_16_bits_is_quiet():
    assert by_analysis(lambda x: x + x.sin() ** 2, torch.randn(8).bfloat16()) == []


LEVELS = torch.tensor([4.0, 3.0, 2.0, 1.0])


@pytest.mark.parametrize(("lower", "row"), [(LEVELS - 0.5, None), (torch.tensor([3.5, 2.5, 2.5, 0.5]), 2)])
def test_tables_that_one_index_picks_from_are_read_row_by_row(lower, row):
    def step(t):
        return (LEVELS[t] ** 2 - lower[t] ** 2).sqrt()

    shown = fxlint.check(step, (torch.tensor([0, 1, 3]),), confirm=False).shown
    assert [each.condition for each in shown] == ([] if row is None else [f"when the index picks row {row}"])
    assert step(torch.arange(4)).isnan().nonzero().flatten().tolist() == ([] if row is None else [row])


def test_two_indices_pick_unrelated_rows():
    def step(t, s):
        return (LEVELS[t] - (LEVELS - 0.5)[s]).sqrt()

    assert by_analysis(step, torch.tensor([0, 2]), torch.tensor([0, 2])) == ["domain"]


def test_a_bare_positive_argument_is_a_precondition_until_a_caller_can_pass_zero():
    def entropy(std):
        return (std * 2.5).log()

    (note,) = fxlint.check(entropy, (torch.rand(4) + 0.1,), confirm=True).findings[:1]
    assert (note.severity, note.notes) == ("note", ("this needs `std` > 0, which is up to the caller",))
    assert warnings_in(lambda x: entropy(x.relu()), torch.rand(4) + 0.1) == ["domain"]


@pytest.mark.parametrize("example", [torch.ones(4), torch.arange(1.0, 5), torch.tensor([0.2, 0.3, 0.5])])
def test_masks_counts_and_probabilities_state_no_precondition(example):
    assert by_analysis(torch.log, example) == ["domain"]


def test_a_label_that_its_dtype_cannot_hold_is_never_ignored():
    def loss(logits, tokens):
        return F.cross_entropy(logits, tokens.long(), ignore_index=-1)

    tokens = torch.tensor([0, 3, 2, 2])
    assert warnings_in(loss, torch.randn(4, 5), tokens.to(torch.uint16)) == []
    assert warnings_in(loss, torch.randn(4, 5), tokens.to(torch.int16)) == ["empty-reduction"]


def test_an_ignored_label_is_no_index_until_it_is_selected_away():
    def picked(logits, labels, select):
        known = labels != -100
        logits, labels = (logits[known], labels[known]) if select else (logits * known[:, None], labels)
        return logits.gather(1, labels[:, None]).sum()

    logits, labels = torch.randn(4, 5), torch.tensor([0, 3, 2, 2])
    assert by_analysis(picked, logits, labels, False) == ["index-out-of-bounds"]
    assert by_analysis(picked, logits, labels, True) == []


def test_the_gradient_of_a_target_counts_once_it_is_asked_for():
    def loss(prediction, target):
        return (prediction - target.square().sum(1, keepdim=True).sqrt()).square().mean()

    assert warnings_in(loss, torch.randn(4, 8), torch.randn(4, 8)) == []
    assert warnings_in(loss, torch.randn(4, 8), torch.randn(4, 8, requires_grad=True)) == [
        "singular-gradient"
    ]


def test_a_draw_that_a_log_density_scores_needs_no_slope():
    policy, critic = nn.Linear(4, 2), nn.Linear(2, 1)

    def reinforce(state):
        dist = torch.distributions.Normal(policy(state), 1.0)
        action = dist.sample()
        return (dist.log_prob(action) * critic(action)).mean()

    assert by_analysis(reinforce, torch.randn(3, 4)) == []


def test_noise_in_the_shape_of_a_learned_tensor_and_a_detached_shift_block_nothing():
    encoder, decoder = nn.Linear(4, 4), nn.Linear(4, 1)

    def with_noise(x):
        code = encoder(x)
        return code.sum() + decoder(code.detach().clone().normal_()).sum()

    def shifted(x):
        code = encoder(x)
        shift = code.detach().mean()
        return shift + (code - shift).tanh().mean()

    assert by_analysis(with_noise, torch.randn(3, 4)) == []
    assert by_analysis(shifted, torch.randn(3, 4)) == []


def test_a_sum_after_an_unproven_quotient_gets_no_note_of_its_own():
    def ratios(x, y):
        ratio = x / (y - x + 3)
        return (ratio * ratio.flip(0)).mean()

    findings = fxlint.check(ratios, (torch.randn(4), torch.randn(4)), confirm=False).findings
    assert [each.rule for each in findings] == ["div-by-zero"]
