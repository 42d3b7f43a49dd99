"""What `fxlint.watch` takes for a step, and what it reports."""

import inspect
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fxlint
from fxlint.capture.live import session
from fxlint.watching import watch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rules(report):
    assert report.error is None
    return [each.rule for each in report.shown]


def quiet(report):
    assert (report.status, report.shown) == ("complete", ()), report
    return True


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


class Pool(nn.Module):
    def forward(self, h, mask):
        return (h * mask).sum(0) / mask.sum(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.pool = nn.Linear(3, 3), Pool()

    def forward(self, features, valid):
        return self.pool(self.layer(features), valid)


def test_a_fault_in_the_model_names_its_module_and_its_argument():
    model = Net()
    with watch() as report:
        model(torch.randn(4, 3), torch.ones(4, 1)).sum().backward()
    (finding,) = report.shown
    assert (finding.rule, finding.module) == ("div-by-zero", "pool")
    assert "`valid` can be all 0" in str(report)
    assert type(report) is fxlint.Report
    assert pickle.loads(pickle.dumps(report)) == report
    with pytest.raises(AssertionError, match="div-by-zero"):
        report.raise_for_findings()


def test_a_fault_in_the_gradient_of_the_loss_is_at_the_line_of_the_loss():
    model, target = nn.Linear(3, 3), torch.randn(4, 3)
    with watch() as report:
        line = next_line()
        loss = (model(torch.randn(4, 3)).relu() - target.relu()).square().sum(1).sqrt().mean()
        loss.backward()
    assert [(each.rule, each.phase, each.line) for each in report.shown] == [
        ("singular-gradient", "backward", line)
    ]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("way", ["tensor", "numpy", "random", "loader"])
def test_a_batch_that_is_made_in_the_block_is_an_input(way, is_late):
    def batch():
        if way == "loader":
            return next(iter(DataLoader([1.0, 1.0, 1.0, 1.0], batch_size=4)))
        if way == "random":
            return torch.randint(1, 2, (4,))
        return torch.tensor([1.0, 1.0, 1.0, 1.0]) if way == "tensor" else torch.from_numpy(np.ones(4))

    model = nn.Linear(3, 1)
    with watch() as report:
        weights = None if is_late else batch()
        scores = model(torch.randn(4, 3))[:, 0]
        weights = batch() if is_late else weights
        ((scores * weights).sum() / weights.sum()).backward()
    assert rules(report) == ["div-by-zero"]


SPREAD = torch.tensor([0.2, 0.3, 0.4])


class Constants(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("spread", SPREAD.clone())
        self.tables = [SPREAD.clone()]

    def forward(self, x):
        return super().forward(x) / self.spread / self.tables[0] / SPREAD / torch.tensor([1.0, 2.0, 3.0])


def test_the_constants_of_a_model_and_of_a_loss_function_are_no_inputs():
    def loss_of(y):
        return (y / torch.tensor([1.0, 2.0, 3.0])).mean()

    with watch() as report:
        loss_of(Constants()(torch.randn(4, 3))).backward()
    assert quiet(report)


def test_building_loading_validating_and_logging_are_left_out():
    with watch() as report:
        model, data = nn.Linear(3, 3), torch.randn(16, 3)
        with torch.no_grad():
            model(data).relu().log()
        batch = data / data.std(0)
        y = model(batch)
        print(y.relu().log().mean().item())
        loss = y.square().mean()
        history = [loss.item(), (y.relu().sum() / y.relu().sum()).item()]
        if not loss.isfinite():
            history.clear()
        (loss / 4).backward()
        torch.optim.Adam(model.parameters()).step()
        history.append(model.weight.grad.log().sum().item())
    assert quiet(report)
    assert len(report.outputs) == 1


def test_a_probe_that_is_kept_does_not_make_the_preparation_part_of_the_step():
    model, data = nn.Linear(3, 3), torch.randn(16, 3)
    with watch() as report:
        probe = model(torch.zeros(1, 3))
        model(data / data.sum(0)).sum().backward()
    assert probe.requires_grad
    assert quiet(report)


def test_a_teacher_without_gradient_is_part_of_the_step():
    teacher, student, x = nn.Linear(3, 3), nn.Linear(3, 3), torch.randn(4, 3)
    with watch() as report:
        with torch.no_grad():
            wanted = teacher(x).softmax(-1).log()
        (student(x) * wanted).sum().backward()
    assert rules(report) == ["domain"]


def test_a_step_without_modules_starts_at_what_is_trained():
    weight = torch.randn(3, requires_grad=True)
    with watch() as report:
        for _ in range(3):
            x = torch.randn(4, 3)
            x = x / x.sum()
            line = next_line()
            (x @ weight).relu().log().sum().backward()
            with torch.no_grad():
                weight -= 0.0 * weight.grad.nan_to_num()
    assert [(each.rule, each.line) for each in report.shown] == [("domain", line)]
    assert len(report.outputs) == 1


def test_a_block_without_modules_or_gradients_is_analysed_whole():
    with watch() as report:
        x = torch.rand(4, 3).relu()
        x / x.sum()
    assert rules(report) == ["div-by-zero"]


@pytest.mark.parametrize("has_gradient", [False, True])
def test_inference_is_analysed_once_and_said_to_have_no_backward_pass(has_gradient):
    model = Net()
    with watch() as report, torch.set_grad_enabled(has_gradient):
        for _ in range(60):
            result = model(torch.randn(4, 3), torch.ones(4, 1))
    assert result.isfinite().all()
    assert rules(report) == ["div-by-zero"]
    assert len(report.outputs) <= 2
    assert "no backward pass" in str(report)


def test_both_passes_of_a_gan_are_analysed():
    generator, critic = nn.Linear(3, 3), nn.Linear(3, 1)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (critic, generator)]
    with watch() as report:
        for step in range(12):
            fake = generator(torch.randn(4, 3))
            F.softplus(critic(fake.detach())).mean().backward()
            optimizers[0].step()
            line = next_line()
            critic(fake).sigmoid().log().mean().backward()
            optimizers[1].step()
            if step == 9:
                late = next_line()
                generator(torch.randn(4, 3)).relu().log().mean().backward()
    assert [each.line for each in report.shown] == [late, line]  # What needs other weights comes last.
    assert report.status == "complete"


def test_a_long_loop_is_recorded_once(monkeypatch):
    opened, step = [], session.LiveStep
    monkeypatch.setattr(session, "LiveStep", lambda *args: opened.append(None) or step(*args))
    model = nn.Linear(3, 3)
    with watch() as report:
        for _ in range(200):
            loss = model(torch.randn(4, 3)).square().mean() + model.weight.square().sum()
            loss.backward()
            with torch.no_grad():
                model(torch.randn(4, 3))
    assert len(opened) == 2  # The first is for a block that has no step.
    assert quiet(report)
    assert "200 backward passes" in str(report)


def test_a_cell_in_a_loop_is_one_step():
    cell, h = nn.RNNCell(3, 3), torch.zeros(4, 3)
    with watch() as report:
        total = 0
        for position in range(6):
            h = cell(torch.randn(4, 3), h)
            total = total + (h.relu().log() if position == 0 else h).sum()
        total.backward()
    assert rules(report) == ["domain"]


def test_a_step_past_the_budget_keeps_its_findings_and_the_program_goes_on(monkeypatch):
    monkeypatch.setattr(session, "MOST_NODES", 50)
    model = nn.Linear(3, 3)
    with watch() as report:
        y = model(torch.randn(4, 3)).sigmoid().log()
        for _ in range(100):
            y = y + 1
        y.sum().backward()
    assert model.weight.grad is not None
    assert (report.status, rules(report)) == ("partial", ["domain"])


def test_a_backward_pass_from_before_the_block_is_not_called_clean():
    loss = nn.Linear(3, 3)(torch.randn(4, 3)).relu().log().sum()
    with watch() as report:
        loss.backward()
    assert report.status != "complete"


def half_step(scaler):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    with watch() as report:
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(4, 8)).float().mean()
        scaler.scale(loss).backward()
    return report


def test_the_scale_of_a_grad_scaler_changes_nothing():
    scaled, plain = (half_step(torch.amp.GradScaler("cpu", enabled=each)) for each in (True, False))
    assert quiet(scaled)
    assert (scaled.findings, scaled.outputs) == (plain.findings, plain.outputs)


def masked_step(loss_of):
    model, x, mask = nn.Linear(3, 3), torch.randn(6, 3), torch.arange(6) < 4
    with watch() as report:
        loss_of(model(x), mask).backward()
    return report


def guarded(y, mask):
    chosen = y[mask]
    if len(chosen) == 0:
        return y.sum() * 0
    return chosen.mean()


MASKED_LOSSES = [
    (lambda y, mask: y[mask].mean(), ["empty-reduction"]),
    (lambda y, mask: F.mse_loss(y[mask].flatten(), y[mask].flatten().detach() + 1), ["empty-reduction"]),
    (lambda y, mask: y.sum() / mask.sum().item(), ["div-by-zero"]),
    (lambda y, mask: y.sum() / max(mask.sum().item(), 1), []),
    (lambda y, mask: y[mask].mean() if mask.any() else y.sum(), []),
    (guarded, []),
]


@pytest.mark.parametrize(("loss_of", "expected"), MASKED_LOSSES)
def test_sizes_and_numbers_that_depend_on_data_are_followed(loss_of, expected):
    assert rules(masked_step(loss_of)) == expected


def test_the_side_that_did_not_run_is_listed():
    report = masked_step(lambda y, mask: y.sum() if mask.any() else y.log().sum())
    assert [gap.kind for gap in report.unchecked] == ["branch"]


def late_term(y, mask):
    loss = y.sum()
    if mask.all():
        loss = loss + y.log().sum()
    return loss


def late_factor(y, mask):
    loss = y.sum()
    factor = mask.sum().item() ** 0.5
    return loss / factor


def test_what_is_read_after_the_loss_is_listed_if_it_can_still_change_it():
    assert [gap.kind for gap in masked_step(late_term).unchecked] == ["branch"]
    assert [gap.kind for gap in masked_step(late_factor).unchecked] == ["scalar"]


def checked_loss(y, mask):
    loss = y.sum()
    value = loss.item()
    if value != value:
        print("the loss is", value)
    return loss


def damped_loss(y, mask):
    loss = y.sum()
    value = loss.item()
    if value > 1e6:
        loss = loss.log()
    return loss


def test_a_test_of_the_loss_is_listed_only_if_it_can_change_it():
    assert quiet(masked_step(checked_loss))
    assert [gap.kind for gap in masked_step(damped_loss).unchecked] == ["branch"]


def test_what_a_loader_reads_during_a_step_is_not_listed():
    model, loader = nn.Linear(3, 3), DataLoader(torch.randn(8, 3), batch_size=4, shuffle=True)
    with watch() as report:
        first = model(torch.randn(4, 3))
        (first + model(next(iter(loader)))).sum().backward()
    assert quiet(report)


def test_attention_is_one_node_in_both_passes():
    model = nn.Linear(8, 24)
    with watch() as report:
        q, k, v = model(torch.randn(1, 2, 5, 8)).half().chunk(3, -1)
        F.scaled_dot_product_attention(q, k, v, dropout_p=0.1).float().sum().backward()
    assert (rules(report), report.status) == (["fp16-attention"], "complete")


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0].sqrt())


def test_a_custom_backward_is_analysed_at_its_own_line():
    model = nn.Linear(3, 3)
    with watch() as report:
        Root.apply(model(torch.randn(4, 3)).sigmoid()).sum().backward()
    assert [each.location.function.rpartition(".")[2] for each in report.shown] == ["backward"]


def test_the_weights_are_those_of_the_step_and_not_those_at_the_end():
    model = nn.Linear(3, 3)
    with watch() as report:
        model(torch.randn(4, 3)).sum().backward()
        model.weight.data.fill_(torch.nan)
    ((phase, message),) = [(each.phase, each.message) for each in report.findings]
    assert (phase, message) == ("update", "this line writes NaN into a weight")


def test_assume_and_options_apply():
    model, count = nn.Linear(3, 3), torch.ones(1)
    with watch() as assumed:
        (model(torch.randn(4, 3)).sum() / fxlint.assume(count, min=1)).backward()
    with watch(ignore="div-by-zero") as ignored:
        (model(torch.randn(4, 3)).sum() / count).backward()
    assert quiet(assumed)
    assert quiet(ignored)
    with pytest.raises(fxlint.FxlintError, match="no option `autocast`"):
        watch(autocast="float16")


@pytest.mark.parametrize(
    "read", [lambda r: r.findings, str, lambda r: r.raise_for_findings(), lambda r: r.passed]
)
def test_the_report_cannot_be_read_inside_the_block(read):
    with watch() as report, pytest.raises(fxlint.FxlintError, match="after the `with` block"):
        read(report)


def test_a_block_that_shows_nothing_does_not_pass():
    model, x = nn.Linear(3, 3), torch.randn(4, 3)
    with watch() as report:
        thread = threading.Thread(target=lambda: model(x).sum().backward())
        thread.start()
        thread.join()
    assert (report.status, report.passed) == ("failed", False)


def test_an_error_passes_through_and_leaves_a_partial_report():
    model = Net()
    with pytest.raises(ZeroDivisionError), watch() as report:
        model(torch.randn(4, 3), torch.ones(4, 1)).sum() * (1 / 0)
    assert (report.status, rules(report)) == ("partial", ["div-by-zero"])


def test_an_inner_block_and_a_check_leave_the_outer_block_alone():
    model, x = nn.Linear(3, 3), torch.randn(4, 3)
    with watch() as outer:
        checked = fxlint.check(Net(), (x, torch.ones(4, 1)))
        with watch() as inner:
            model(x).relu().log().sum().backward()
    assert (rules(outer), rules(checked), inner.status) == (["domain"], ["div-by-zero"], "failed")
