"""What the guard raises for, what it blames, and what it lets pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlint
from tests.runtime.guarding import BAD, DIVISION, GOOD, Pooled, error_of, guarded, line_of, rows, step, told

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore::fxlint.HazardWarning")]


def test_an_error_has_the_rule_line_module_pass_step_and_explanation():
    model = guarded(Pooled())
    for _ in range(2):
        step(model, rows(), GOOD)
    error = error_of(model, rows(), BAD)
    assert told(error) == DIVISION
    assert (error.step, error.rank, error.finding.module) == (3, 0, "pool")
    assert (error.finding.severity, error.finding.confirmed) == ("error", True)
    assert str(error).startswith("step 3, forward pass: NaN or inf started here, and reached the output")
    assert "for a slot that no index points to" in str(error)
    assert step(model, rows(), GOOD).isfinite().all()


def test_the_first_of_two_faults_is_named():
    def spread(x, y):
        ratio = x / y.relu()
        return (ratio + y.relu().log()).sum()

    assert line_of(error_of(guarded(spread), rows(), rows())) == "ratio = x / y.relu()"


def test_a_nan_that_only_passes_through_a_flagged_op_is_not_its_fault():
    def scaled(x, weights):
        return torch.special.polygamma(1, x) / weights.relu().sum()

    function = guarded(scaled, ignore="domain")
    step(function, torch.tensor([1.5, 2.0]), torch.tensor([1.0, -1.0]))
    error = error_of(function, torch.tensor([1.5, 1e-30]), torch.tensor([1.0, -1.0]))
    assert error.finding.rule != "div-by-zero"


class Distance(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return (x * self.centre.exp()).square().sum(-1).sqrt()


def test_a_bad_gradient_raises_before_the_optimizer_can_apply_it():
    model = guarded(Distance())
    distances = model(torch.zeros(2, 3))
    with pytest.raises(fxlint.NumericalError, match="reached the gradient of `centre`") as caught:
        distances.sum().backward()
    assert (caught.value.finding.rule, caught.value.finding.phase) == ("singular-gradient", "backward")
    with pytest.raises(fxlint.NumericalError):
        torch.autograd.grad(model(torch.zeros(2, 3)).sum(), model.centre)


def test_an_in_place_op_is_checked_in_both_passes():
    def norms(x):
        squares = x.square().sum(-1)
        view = squares[:]
        squares.sqrt_()
        return view

    function, x = guarded(norms), rows().requires_grad_()
    torch.testing.assert_close(step(function, x), x.norm(dim=-1))
    torch.testing.assert_close(x.grad, F.normalize(x.detach()))
    error = error_of(function, torch.zeros(8, 3, requires_grad=True))
    assert told(error) == ("singular-gradient", "squares.sqrt_()", "backward")
    assert "the gradient of `x`" in str(error)


def packed(a, b):
    return a * 2**32 + b


def shifted(a, b):
    return (a << 32) | b


def added_in_place(a, b):
    total = a.to(torch.int32)
    total *= 4096
    return total


def narrowed(a, b):
    return a.to(torch.uint8)


@pytest.mark.parametrize(
    ("function", "fits", "wraps"),
    [
        (packed, 2**31 - 1, 2**31),
        (shifted, 2**31 - 1, 2**31),
        (added_in_place, 2**19 - 1, 2**19),
        (narrowed, 255, 256),
    ],
)
def test_wrap_around_is_caught_from_the_first_value_that_wraps(function, fits, wraps):
    checked, b = guarded(function), torch.tensor([2, 3])
    assert torch.equal(checked(torch.tensor([5, fits]), b), function(torch.tensor([5, fits]), b))
    assert error_of(checked, torch.tensor([5, wraps]), b).finding.rule == "int-overflow"


def test_a_nan_on_its_way_to_an_index_is_blamed_where_it_starts():
    def pick(table, weights):
        centre = (weights * torch.arange(4)).sum() / weights.sum()
        return table[centre.long()[None]]

    function = guarded(pick)
    function(rows(4), torch.rand(4))
    error = error_of(function, rows(4), torch.zeros(4))
    assert error.finding.rule == "div-by-zero"
    assert "NaN started here, and then" in str(error)


@pytest.mark.parametrize(
    "use",
    [
        lambda table, i: table[i],
        lambda table, i: table.T[..., i],
        lambda table, i: table[None, :, :3][:, i, i % 3],
        lambda table, i: table.gather(0, i[:, None]),
        lambda table, i: torch.index_select(table, dim=0, index=i),
        lambda table, i: table.clone().index_add_(0, i, table[:2]),
        lambda table, i: table.index_put((i,), table[:2]),
        lambda table, i: F.embedding(i, table),
        lambda table, i: F.one_hot(i, 4) * table[:, 0],
        lambda table, i: F.cross_entropy(table.T[:2], i),
    ],
)
def test_a_bad_index_never_reaches_the_kernel(use):
    errors, table = [], rows(4).requires_grad_()
    function = guarded(use, checks="unproven", on_fault=errors.append)
    torch.testing.assert_close(step(function, table, torch.tensor([0, 3])), use(table, torch.tensor([0, 3])))
    assert not errors
    step(function, table, torch.tensor([0, 4]))  # Unguarded, either pass would raise.
    assert [each.finding.rule for each in errors] == ["index-out-of-bounds"]


def test_valid_negative_and_ignored_indices_pass():
    def use(table, i, labels):
        return table[i].sum() + F.cross_entropy(table, labels)

    args = rows(4), torch.tensor([-4, 3]), torch.tensor([0, -100, 2, 1])
    torch.testing.assert_close(guarded(use, checks="unproven")(*args), use(*args))


def test_integer_division_by_zero_is_caught():
    def per_item(total, mask):
        return total // mask.sum()

    function = guarded(per_item)
    assert function(torch.tensor([6]), torch.tensor([True, True])) == 3
    assert error_of(function, torch.tensor([6]), torch.tensor([False, False])).finding.rule == "div-by-zero"


@pytest.mark.parametrize("checks", ["flagged", "unproven"])
def test_a_nan_that_is_masked_away_raises_nothing(checks):
    def kept_means(total, mask, keep):
        means = total / mask.sum(-1)
        return torch.where(keep, means, 0).sum(), torch.where(keep, means.long(), 0)

    function, mask = guarded(kept_means, checks=checks), torch.tensor([[1.0, 1], [0, 0]])
    assert function(torch.tensor([4.0, 0]), mask, torch.tensor([True, False]))[0] == 2
    with pytest.raises(fxlint.NumericalError, match="div-by-zero"):
        function(torch.tensor([4.0, 0]), mask, torch.tensor([True, True]))


@pytest.mark.parametrize("checks", ["flagged", "unproven"])
def test_infinities_and_nan_that_are_meant_raise_nothing(checks):
    def attend(scores, keep, bias):
        masked = scores.masked_fill(~keep, -torch.inf) + bias
        return (
            masked.softmax(-1),
            masked,
            scores.masked_fill(~keep, torch.inf),
            scores.masked_fill(~keep, torch.nan),
        )

    function, keep = guarded(attend, checks=checks), torch.tensor([True, True, False])
    for bias in (torch.zeros(3), torch.tensor([0, -torch.inf, 0])):
        weights, *_ = function(rows().requires_grad_(), keep, bias)
        weights[:, 0].sum().backward()
    with pytest.raises(fxlint.NumericalError, match="masked-softmax"):
        function(rows().requires_grad_(), torch.zeros_like(keep), bias)


@pytest.mark.parametrize(
    "loss",
    [
        lambda scores: F.cross_entropy(scores, GOOD % 2, label_smoothing=0.1),
        lambda scores: F.cross_entropy(scores, BAD, reduction="none"),
        lambda scores: scores.log_softmax(-1).mean(),
        lambda scores: scores.sum(-1),
    ],
)
def test_a_masks_infinity_in_a_sum_is_no_longer_a_mask(loss):
    banned = torch.tensor([False, False, True])
    function = guarded(lambda x: loss(x.masked_fill(banned, -torch.inf)))
    assert line_of(error_of(function, rows().requires_grad_())).startswith("lambda scores")


@pytest.mark.parametrize("read", [torch.Tensor.item, float, lambda x: {"all": x[None].tolist()}])
@pytest.mark.parametrize(("ignore", "rule"), [((), "div-by-zero"), ("div-by-zero", "non-finite")])
def test_a_nan_that_leaves_as_a_python_number_is_raised(read, ignore, rule):
    function = guarded(lambda x: read((x / x.sum()).sum()), ignore=ignore)
    function(torch.ones(3))
    assert error_of(function, torch.zeros(3)).finding.rule == rule


def test_a_nan_that_python_made_raises_nothing():
    assert guarded(lambda x: (x.sum().item(), float("nan")))(torch.ones(3))[0] == 3


def test_a_models_own_test_for_nan_keeps_its_error_and_gets_a_cause_and_a_batch(tmp_path, caplog):
    def checked(x):
        if (y := x.tanh()).isnan().any().item():
            raise ValueError("NaN")
        return y

    function = guarded(checked, save_to=tmp_path)
    function(rows())
    with pytest.raises(ValueError, match="NaN"):
        function(rows() * torch.nan)
    assert "the input `x` already held NaN" in caplog.text
    assert torch.load(tmp_path / "step2-rank0.pt")["args"][0].isnan().all()


def test_a_log_of_zero_in_the_output_is_no_mask():
    def log_counts(x):
        return x.relu().log()

    assert error_of(guarded(log_counts), rows()).finding.rule == "domain"


class HalfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3, 4)

    def forward(self, x):
        q = self.project(x).half()[None]
        return F.scaled_dot_product_attention(q, q, q).float()


def test_the_overflows_that_a_grad_scaler_absorbs_raise_nothing():
    model, scaler = guarded(HalfAttention()), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(12):
        optimizer.zero_grad()
        scaler.scale(model(rows()).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 1 < scaler.get_scale() < 2**16
    with pytest.raises(fxlint.NumericalError, match="fp16-attention"):
        (model(rows()).sum() * 2**20).backward()


def test_a_call_between_scale_and_backward_changes_nothing():
    scaler, model = torch.amp.GradScaler("cpu", init_scale=2.0**20), guarded(nn.Linear(3, 2))
    with torch.autocast("cpu", torch.float16):
        loss = scaler.scale(model(rows()).float().sum())
    with torch.no_grad():
        model(rows())
    loss.backward()
    assert not model.weight.grad.isfinite().all()


def test_a_singular_gradient_raises_under_a_grad_scaler_too():
    with pytest.raises(fxlint.NumericalError, match="singular-gradient"):
        torch.amp.GradScaler("cpu").scale(guarded(Distance())(torch.zeros(2, 3)).sum()).backward()


@pytest.mark.parametrize("is_first_call", [True, False])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_an_input_that_is_not_finite_is_named(value, is_first_call):
    model, x = guarded(Pooled()), rows()
    if not is_first_call:
        step(model, x, GOOD)
    x[2] = value
    error = error_of(model, x, GOOD)
    assert error.finding.rule == "non-finite-input"
    assert "the input `x` already held" in str(error)


def test_an_additive_mask_is_not_blamed():
    def attend(x, mask):
        return (x @ x.T + mask).softmax(-1)

    function, mask = guarded(attend), torch.full((8, 8), -torch.inf).triu(1)
    function(rows(), mask)
    assert error_of(function, rows() * 1e30, mask).finding.rule != "non-finite-input"


def test_a_weight_that_is_not_finite_is_named():
    model = guarded(Pooled())
    step(model, rows(), GOOD)
    model.encoder.bias.data[1] = torch.nan
    error = error_of(model, rows(), GOOD)
    assert (error.finding.rule, error.finding.module) == ("non-finite-weight", "encoder")
    assert "the weight `encoder.bias` already held NaN" in str(error)


def test_a_buffer_that_this_step_has_spoilt_is_not_blamed():
    model = Pooled()
    model.head = nn.BatchNorm1d(3)
    checked = guarded(model)
    assert told(error_of(checked, rows(), BAD)) == DIVISION
    model.head.running_mean[0] = torch.nan
    assert "the buffer `head.running_mean`" in str(error_of(checked.eval(), rows(), GOOD))


def test_a_bad_gradient_from_the_loss_did_not_start_in_the_model():
    with pytest.raises(fxlint.NumericalError, match="did not start in this model"):
        (guarded(Pooled())(rows(), GOOD) * 0).sqrt().sum().backward()


def test_an_unflagged_fault_is_still_raised_and_found_by_wider_checks():
    def squared(x):
        y = x + 1
        return y @ y.T

    for checks, expected in (("flagged", ""), ("unproven", "return y @ y.T")):
        function = guarded(squared, checks=checks)
        function(rows())
        error = error_of(function, rows() * 1e30)
        assert (line_of(error) if error.finding.file else "") == expected
        assert ('checks="unproven"' in str(error)) == (checks == "flagged")


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_range_from_assume_is_checked(is_compiled):
    def declare(p):
        return fxlint.assume(p, min=0.5, max=1)

    inner = declare if is_compiled else torch.compiler.disable(declare)
    function = guarded(lambda p: inner(p).log())
    function(torch.tensor([0.5, 1.0]))
    error = error_of(function, torch.tensor([0.5, 1.5]))
    assert told(error) == ("declared-range", "return fxlint.assume(p, min=0.5, max=1)", "forward")
    assert "in 0.5..1" in str(error)


def test_a_range_from_the_settings_is_checked(tmp_path, monkeypatch):
    inputs = '["x=float32[N,3] in -9..9", "slot=int64[N] in 0..N-5"]'
    target = f"{Pooled.forward.__code__.co_filename}:Pooled"
    (tmp_path / "pyproject.toml").write_text(
        f"[[tool.fxlint.targets]]\ntarget = '{target}'\ninputs = {inputs}"
    )
    monkeypatch.chdir(tmp_path)
    model = guarded(Pooled())
    step(model, rows(), GOOD)
    assert "the input `x` is not what `[tool.fxlint]` declares" in str(error_of(model, rows() + 20, GOOD))
    assert "in 0..2" in str(error_of(model, rows(7), GOOD[:7]))
