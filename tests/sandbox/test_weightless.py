"""Large tensors keep their shapes and a sample. That changes no finding, and proves nothing false."""

import copy
import functools
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from fxlint.capture.core.program import Program, is_weightless
from fxlint.capture.eager.construction import watch_allocations
from fxlint.config import Options
from fxlint.linter import lint
from fxlint.sandbox.environment import environment
from fxlint.sandbox.weightless import costs
from fxlint.sandbox.weightless.tensors import has_no_values, is_made_up
from tests.checking import warnings_in
from tests.test_cases import each_case

HUGE = 1 << 20
"""A square of this side takes four terabytes."""
SIGNED = torch.tensor([-1.0, 0.5, 2.0, 3.0])


@pytest.fixture
def tiny_limits(monkeypatch):
    """Returns a function after which all that is drawn, and all that `forward` computes, is weightless."""

    def force():
        recording = replace(costs.RECORDING, elements=1, drawn=1, exact=1, work=0, made_up=0)
        monkeypatch.setattr(costs, "BUILDING", replace(costs.BUILDING, drawn=1, made_up=0))
        monkeypatch.setattr(costs, "RECORDING", recording)
        monkeypatch.setattr(costs, "THOROUGH", recording)

    return force


def verdict(case, name, weightless):
    torch.manual_seed(0)
    with environment(weightless=weightless):
        module = runpy.run_path(str(case))
        with watch_allocations() as allocations:
            model = module[name](*module.get("get_init_inputs", list)())
        program = Program(model, tuple(module["get_inputs"]()), unwritten=allocations.unwritten(model))
        report = lint(replace(program, is_made_up=True), Options())  # Only real values can be evidence.
    return [(each.rule, each.line, each.severity) for each in report.shown], report.unchecked


@each_case
def test_findings_are_the_same_without_values(case, tiny_limits):
    expected = verdict(case, "Model", weightless=False)
    tiny_limits()
    assert verdict(case, "Model", weightless=True) == expected
    assert verdict(case, "Fixed", weightless=True) == ([], ())


def test_a_model_of_terabytes_is_checked_in_full():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(HUGE, HUGE)
            nn.init.trunc_normal_(self.layer.weight, std=0.02)

        def forward(self, x):
            return self.layer(x).exp()

    with environment():
        model, x = Model().bfloat16(), torch.randn(HUGE, HUGE, dtype=torch.bfloat16)
        assert is_weightless(Program(model, (x,)))
        report = fxlint.check(model, (x,))
    assert (report.status, [each.rule for each in report.shown]) == ("complete", ["exp-overflow"])
    assert any("sample of large tensors" in each for each in report.assumptions)


def test_small_tensors_stay_real_and_everything_does_on_request():
    with environment():
        small = Program(nn.Linear(8, 8), (torch.randn(2, 8),))
    with environment(weightless=False):
        large = Program(torch.neg, (torch.rand(4100, 1024),))
    assert not is_weightless(small)
    assert not is_weightless(large)


def test_many_middling_tensors_become_weightless_once_the_budget_is_spent(monkeypatch):
    monkeypatch.setattr(costs, "BUILDING", replace(costs.BUILDING, total_bytes=1 << 21))
    with environment():
        weights = [torch.empty(512, 512) for _ in range(4)]
        table = torch.arange(100.0)
    assert [has_no_values(each) for each in (*weights, table)] == [False, False, True, True, False]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: torch.rand(HUGE, 64), []),
        (lambda: torch.rand(HUGE, 64) * 200, ["exp-overflow"]),
        (lambda: torch.randn(HUGE, 64), ["exp-overflow"]),
        (lambda: torch.randn(HUGE, 64).sigmoid().half(), []),
        (lambda: -torch.randn(HUGE, 64).abs(), []),
        (lambda: torch.empty(HUGE, 64).uniform_(0, 1).T.contiguous(), []),
    ],
)
def test_the_kind_of_an_input_comes_from_its_sample(make, expected):
    with environment():
        x = make()
        assert has_no_values(x)
        assert warnings_in(lambda x: x.exp(), x) == expected


def test_rows_of_probabilities_are_never_all_zero():
    with environment():
        scores = torch.rand(HUGE, 64)
        assert warnings_in(lambda p: p / p.sum(-1, keepdim=True), scores) == ["div-by-zero"]
        assert warnings_in(lambda p: p / p.sum(-1, keepdim=True), scores.softmax(-1)) == []


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_sample_is_never_a_proven_constant(is_frozen):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            table = torch.ones(HUGE, 64)
            table[5, 5] = 100
            self.table = nn.Parameter(table, requires_grad=False) if is_frozen else nn.Buffer(table)

        def forward(self):
            return self.table + 0

    with environment():
        (bounds,) = fxlint.check(copy.deepcopy(Model()), ()).outputs
    assert (bounds.min, bounds.max) == (None, None)


def test_a_deep_copy_keeps_the_sample():
    with environment():
        x = copy.deepcopy(torch.rand(8192, 1024))
        assert has_no_values(x)
        assert warnings_in(lambda x: x.exp(), x) == []


def test_weightless_memory_that_nothing_fills_is_reported():
    class Model(nn.Module):
        def __init__(self, fill):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(HUGE, 64))
            for part in self.weight.data.chunk(3)[:fill]:
                part.normal_()

        def forward(self, x):
            return x * self.weight

    def rules(fill):
        with environment():
            with watch_allocations() as allocations:
                model = Model(fill)
            report = lint(
                Program(model, (torch.randn(64),), unwritten=allocations.unwritten(model)), Options()
            )
        assert report.status == "complete"
        return [each.rule for each in report.shown]

    assert [rules(fill) for fill in (0, 2, 3)] == [["uninitialized-read"], ["uninitialized-read"], []]


def test_both_sides_of_a_branch_on_a_weightless_tensor_are_analysed():
    def model(x):
        assert x.abs().max() > 100
        if x.mean() > 0:
            return x.exp()
        return x.sqrt()

    with environment():
        assert warnings_in(model, torch.randn(HUGE, 64)) == ["exp-overflow", "domain"]


def test_a_made_up_value_that_leads_to_a_failure_is_taken_back():
    def fail():
        raise ValueError

    def model(x):
        if (x @ x.T).max() < 5:
            fail()
        return x.exp()

    with environment():
        assert warnings_in(model, torch.randn(HUGE, 64)) == ["exp-overflow"]


def test_a_made_up_outcome_does_not_hide_the_side_that_is_proven():
    def model(x):
        ones = torch.ones(HUGE, 64)
        return x.exp() if (ones @ ones.T).min() > 10 else x

    assert warnings_in(model, SIGNED) == ["exp-overflow"]


def test_a_made_up_constant_that_leaves_for_python_is_unchecked():
    def model(x):
        ones = torch.ones(HUGE, 64)
        return x * (ones @ ones.T)[0, :2].tolist()[0]

    report = fxlint.check(model, (SIGNED,))
    assert [gap.kind for gap in report.unchecked] == ["scalar"]


def test_selections_by_one_weightless_mask_agree_in_size():
    def model(x, y):
        chosen = x > 0
        x = x.clone()
        x[chosen] = x[chosen] * y[chosen] + y.masked_select(chosen) + chosen.nonzero()[:, 0]
        return x[chosen].mean()

    with environment():
        report = fxlint.check(model, (torch.randn(HUGE, 64), torch.randn(HUGE, 64)))
    assert (report.status, [each.rule for each in report.shown]) == (
        "complete",
        ["nonzero-in-grad-path", "empty-reduction"],
    )


def test_real_values_are_computed_for_a_program_that_needs_them():
    def model(x):
        size = (x[:600, None].expand(600, 600) @ torch.ones(600, 600))[0, 0].long().tolist()
        return x.view(size, -1).sigmoid()

    report = fxlint.check(model, (torch.ones(1200),))
    assert [gap.detail for gap in report.unchecked] == [
        "the tensor passed to .tolist() is fixed to the example's"
    ]


def test_a_check_that_skips_ops_leaves_real_tensors_as_they_were():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(600)
            self.large, self.small = nn.Buffer(torch.rand(600, 600)), nn.Buffer(torch.rand(600))

        def forward(self, x):
            self.large.mul_(0.5)
            self.large[:300].add_((x @ x).detach()[:300])
            self.small.copy_((x @ x).detach()[0])
            return self.norm(x @ x)

    model = Model()
    before = copy.deepcopy(model.state_dict())
    fxlint.check(model, (torch.randn(600, 600),))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not is_weightless(Program(model))


def test_what_a_program_caches_for_later_keeps_its_real_values():
    @functools.cache  # Unlike a dict, this is out of the check's reach, and is not put back.
    def mask():
        return torch.ones(1024, 1024).tril()

    assert fxlint.check(lambda x: (x @ x) * mask(), (torch.randn(1024, 1024),)).status == "complete"
    assert mask.cache_info().currsize == 1
    assert torch.equal(mask(), torch.ones(1024, 1024).tril())


def test_values_from_a_checkpoint_are_kept(tiny_limits):
    saved = nn.Linear(8, 8).state_dict()
    tiny_limits()
    with environment():
        model = nn.Linear(8, 8)
        assert is_made_up(model.weight)
        model.load_state_dict(saved)
    assert not is_weightless(Program(model))
    assert torch.equal(model.weight, saved["weight"])


def test_numpy_sees_values_like_the_sample_and_the_report_says_so():
    with environment():
        x = torch.rand(4100, 1024) + 2
        assert 2 <= np.min(x.numpy()) <= np.max(x.numpy()) <= 3
        report = fxlint.check(torch.sin, (x,))
    (gap,) = report.unchecked
    assert (gap.kind, gap.file) == ("scalar", __file__)


def test_weights_without_values_are_never_saved_over_a_file(tmp_path):
    (file := tmp_path / "weights.pt").write_text("trained")
    with environment(), pytest.raises(RuntimeError, match="keeps no values"):
        torch.save(nn.Linear(4100, 1024).state_dict(), file)
    assert file.read_text() == "trained"


def test_wrong_shapes_still_fail():
    with environment(), pytest.raises(fxlint.FxlintError, match="raised RuntimeError"):
        fxlint.check(F.linear, (torch.randn(HUGE, 64), torch.randn(HUGE, 65)))


def test_an_op_without_a_meta_kernel_runs_on_made_up_values(tiny_limits):
    with torch.library._scoped_library("weightless_test", "DEF") as library:
        library.define("halve(Tensor x) -> Tensor")
        library.impl("halve", lambda x: x[: len(x) // 2].clone(), "CPU")
        tiny_limits()
        with environment():
            result = torch.ops.weightless_test.halve(torch.rand(10, 3))
    assert (result.shape, is_made_up(result)) == ((5, 3), True)
