"""What happens after a backward pass: optimizers, scalers, averages and schedules."""

import copy
import inspect
import linecache
import re
import runpy
import sys
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

from fxlint import watch
from tests.files import ROOT
from tests.test_watch import quiet, rules, seeded  # noqa: F401

SCRIPTS = sorted((ROOT / "tests" / "scripts").glob("*.py"))
OPTIMIZERS = [
    each
    for each in vars(optim).values()
    if inspect.isclass(each) and each not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)
]


def line_of(finding):
    return linecache.getline(finding.file, finding.line).strip()


def network(dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 2, bias=False)).to(dtype)


def loss_of(model):
    dtype = next(model.parameters()).dtype
    return F.cross_entropy(model(torch.randn(6, 4, dtype=dtype)).float(), torch.randint(2, (6,)))


def trained(model, optimizer, steps=3, after=lambda: None):
    with watch() as report:
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
            after()
    return report


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda each: each.stem)
def test_a_faulty_script_is_caught_and_its_repair_is_quiet(script, is_fixed, tmp_path, monkeypatch):
    source = script.read_text().partition("\n# oracle\n")[0]
    marked = {number for number, line in enumerate(source.splitlines(), 1) if "# hazard:" in line}
    (copied := tmp_path / "train.py").write_text(source)
    monkeypatch.setattr(sys, "argv", ["train.py", *["fixed"] * is_fixed])
    with suppress(*[RuntimeError] * (not is_fixed)), watch() as report:
        runpy.run_path(str(copied))
    lines = {
        place.line for each in report.shown for place in (each, *each.stack) if place.file == str(copied)
    }
    assert (report.shown == ()) if is_fixed else lines & marked, report


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda each: each.__name__)
def test_each_optimizer_of_torch_is_quiet_in_each_of_its_forms(kind):
    for form in [
        {},
        *({name: True} for name in ("foreach", "fused") if name in inspect.signature(kind).parameters),
    ]:
        model = network()
        assert quiet(trained(model, kind(model.parameters(), **form)))


def test_the_optimizers_with_needs_of_their_own_are_quiet():
    table, model = nn.Embedding(9, 4, sparse=True), network()
    sparse, with_closure = optim.SparseAdam(table.parameters()), optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        with_closure.zero_grad()
        (loss := loss_of(model)).backward()
        return loss

    with watch() as report:
        for _ in range(2):
            sparse.zero_grad()
            table(torch.tensor([1, 2])).sum().backward()
            sparse.step()
            with_closure.step(closure)
    assert rules(report) == []


def test_each_schedule_of_torch_is_quiet():
    model = network()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedules = [
        lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
        lr_scheduler.MultiplicativeLR(optimizer, lambda _: 0.9),
        lr_scheduler.StepLR(optimizer, 2),
        lr_scheduler.MultiStepLR(optimizer, [2]),
        lr_scheduler.ConstantLR(optimizer),
        lr_scheduler.LinearLR(optimizer),
        lr_scheduler.ExponentialLR(optimizer, 0.9),
        lr_scheduler.PolynomialLR(optimizer, 10),
        lr_scheduler.CosineAnnealingLR(optimizer, 10),
        lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
        lr_scheduler.CyclicLR(optimizer, 0.01, 0.1),
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    ]
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer)
    assert quiet(
        trained(model, optimizer, 6, lambda: [plateau.step(1.0), *(each.step() for each in schedules)])
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_with_accumulation_clipping_and_an_average_is_quiet(dtype):
    model = network()
    optimizer, average = optim.AdamW(model.parameters()), copy.deepcopy(model)
    scaler = torch.GradScaler("cpu", enabled=dtype is torch.float16)
    with watch() as report:
        for step in range(8):
            with torch.autocast("cpu", dtype):
                loss = loss_of(model) / 2
            scaler.scale(loss).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                for old, new in zip(average.parameters(), model.parameters(), strict=True):
                    old.data.lerp_(new.data, 0.001)
    assert quiet(report)


@pytest.mark.parametrize("form", [{"foreach": False}, {"foreach": True}])
def test_adam_in_float16_fails_at_the_line_of_its_step(form):
    model = network(torch.float16)
    error = trained(model, optim.Adam(model.parameters(), **form)).shown[0]
    assert (error.severity, error.phase, error.rule) == ("error", "update", "vanishing-epsilon")
    assert "optimizer.step()" in line_of(error)


def test_updates_that_round_away_give_their_share_and_their_weights():
    model = network(torch.bfloat16)
    report = trained(model, optim.SGD(model.parameters(), 1e-5))
    assert rules(report) == ["lossy-accumulation"]
    assert re.search(r"\d+%", report.shown[0].message)
    assert "0.weight" in str(report)


def test_a_counter_in_16_bits_stalls():
    model, steps = network(), torch.zeros((), dtype=torch.bfloat16)
    report = trained(model, optim.SGD(model.parameters(), 0.1), after=lambda: steps.add_(1))
    assert rules(report) in (["lossy-accumulation"], ["inexact-integer"])


def test_a_norm_of_gradients_overflows_in_float16():
    model = network(torch.float16)
    with watch() as report:
        loss_of(model).backward()
        norm = sum((each.grad**2).sum() for each in model.parameters()).sqrt()
        for each in model.parameters():
            each.grad.mul_((1 / (norm + 1e-3)).clamp(max=1))
    assert "half-overflow" in rules(report)


def normalised_step(model, **over):
    with torch.no_grad():
        for each in model.parameters():
            each -= 0.1 * each.grad / each.grad.norm(**over)


def test_a_masked_head_has_a_gradient_of_zero():
    head = nn.Linear(4, 1, bias=False)
    with watch() as report:
        labelled = torch.arange(6.0) < torch.rand(6) + 3
        (head(torch.randn(6, 4))[:, 0].square() * labelled).mean().backward()
        normalised_step(head)
    (finding,) = report.shown
    assert (finding.rule, finding.severity, finding.phase) == ("div-by-zero", "warning", "update")
    assert "`weight.grad` can be all 0" in str(report)


@pytest.mark.parametrize(("over", "expected"), [({"dim": 1, "keepdim": True}, ["div-by-zero"]), ({}, [])])
def test_an_unused_row_of_a_table_has_a_gradient_of_zero(over, expected):
    table = nn.Embedding(3, 4)
    with watch() as report:
        table(torch.tensor([0, 1, 2, 1])).square().sum().backward()
        normalised_step(table, **over)
    assert rules(report) == expected


def test_gradients_that_underflow_need_a_scaler():
    model = network()
    with watch() as report, torch.autocast("cpu", torch.float16):
        (loss_of(model) * 1e-8).backward()
    assert rules(report) == ["loss-scaling"]


def test_a_step_on_scaled_gradients():
    model = network()
    with watch() as report:
        torch.GradScaler("cpu").scale(loss_of(model)).backward()
        optim.SGD(model.parameters(), 1e-6).step()
    assert rules(report) == ["loss-scaling"]


def test_a_negative_rate_is_an_error_in_its_schedule():
    def factor(step):
        return 1 - step / 2

    model = network()
    optimizer = optim.SGD(model.parameters(), 0.1)
    schedule = lr_scheduler.LambdaLR(optimizer, factor)
    (error,) = trained(model, optimizer, 5, lambda: schedule.step()).shown
    assert (error.severity, line_of(error)) == ("error", "return 1 - step / 2")


def test_a_regulariser_on_every_eighth_step_is_analysed():
    model = network()
    optimizer = optim.SGD(model.parameters(), 0.01)
    with watch() as report:
        for step in range(1, 20):
            loss = loss_of(model)
            if step % 8 == 0:
                active = model[0].weight > 0
                loss = loss + (model[0].weight * active).sum() / active.sum()
            loss.backward()
            optimizer.step()
    assert rules(report) == ["div-by-zero"]


@pytest.mark.parametrize(("steps", "expected"), [(2, ["exp-overflow", "empty-reduction"]), (20, [])])
def test_a_long_run_shows_the_real_scale_and_the_real_labels(steps, expected):
    model, log_scale = network(), torch.zeros((), requires_grad=True)
    optimizer = optim.Adam([*model.parameters(), log_scale])
    with watch() as report:
        for _ in range(steps):
            logits = model(torch.randn(6, 4))
            loss = log_scale.exp()
            loss = loss + F.cross_entropy(logits, torch.randint(2, (6,)), ignore_index=-1)
            loss.backward()
            optimizer.step()
    assert rules(report) == expected


def test_a_validation_loss_that_overflows_is_an_error_at_its_sum():
    model = network()
    with watch() as report:
        loss_of(model).backward()
        with torch.no_grad():
            total = (model(torch.randn(900, 4)).half() + 100).sum()
        total.item()
    assert [(each.rule, line_of(each)[:5]) for each in report.shown] == [("half-overflow", "total")]


def test_a_penalty_that_first_fails_unrecorded_is_blamed_on_its_root(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    source = (script := ROOT / "benchmarks/blind_scripts/lazy_penalty_root_of_zero_slope.py").read_text()
    with watch() as report:
        exec(compile(source.partition("# oracle")[0].replace("range(60)", "range(9)"), script, "exec"), {})
    assert [line_of(each)[:26] for each in report.shown if each.severity == "error"] == [
        "steepness = squared.sqrt()"
    ]
