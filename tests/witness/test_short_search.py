"""The short search that notes get by default."""

import pytest
import torch
from torch import nn

import fxlint


def inverse(x):
    return 1 / (x - 23.1)


def verdicts(function, *args, **options):
    return [(each.severity, each.confirmed) for each in fxlint.check(function, args, **options).findings]


@pytest.mark.parametrize(
    ("confirm", "verdict"), [(None, ("warning", True)), (False, ("note", False)), (True, ("error", True))]
)
def test_a_note_with_a_failing_input_becomes_a_warning(confirm, verdict):
    assert verdicts(inverse, torch.linspace(-1, 1, 6), confirm=confirm) == [verdict]


def test_it_runs_the_program_equally_often_every_time_and_prints_nothing(capsys):
    def count_of_runs():
        def never_fails(x):
            print("run")
            runs.send(None)
            return 1 / (x - 0.123456)

        runs = (each for each in range(10**6))
        fxlint.check(never_fails, (torch.linspace(-1, 1, 6),))
        return next(runs)

    assert 20 < count_of_runs() == count_of_runs() < 1000
    assert capsys.readouterr().out.count("run") < 10


def test_a_costly_program_is_not_searched():
    assert verdicts(inverse, torch.linspace(-1, 1, 200_000).expand(8, -1)) == [("note", False)]


def test_other_random_draws_are_tried():
    def by_chance(x):
        return x / (torch.randint(0, 10, ()) * 0.5 - 1.5)

    finding = fxlint.check(by_chance, (torch.linspace(1, 2, 4),)).shown[0]
    seed = int(finding.condition.removeprefix("when the random seed is "))
    torch.manual_seed(seed)
    assert by_chance(torch.ones(4)).isinf().all()


def test_a_number_that_stays_a_float_is_not_confirmed_by_its_rounding():
    assert verdicts(lambda steps: steps.float() / 1000, torch.arange(2, 6), confirm=True) == [("note", False)]


def test_a_buffer_that_takes_on_gradient_is_put_back():
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(6))

        def forward(self, x):
            self.mean += x
            return 1 / (x - 0.123456)

    model = Tracking()
    fxlint.check(model, (torch.linspace(-1, 1, 6),), confirm=True, confirm_seconds=0.5)
    assert not model.mean.requires_grad
    assert not model.mean.any()
