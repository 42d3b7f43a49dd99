"""The guard in a training run: its graphs, its policies, and the ways in which people use `torch.compile`."""

import copy
import gc
import io
import os
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxlint
from fxlint.runtime import check_flags, knowledge, readings
from tests.files import ROOT
from tests.runtime.guarding import BAD, DIVISION, GOOD, Pooled, SlotMean, error_of, guarded, rows, step, told

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore::fxlint.HazardWarning")]


def assert_same_step(model, checked, *args):
    results = []
    for each in (model, checked):
        model.zero_grad()
        results.append([step(each, *args), *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("checks", ["flagged", "unproven"])
def test_outputs_and_gradients_are_those_of_the_model(checks):
    model = Pooled()
    assert_same_step(model, guarded(model, checks=checks), rows(), GOOD)


def test_only_flagged_nodes_get_checks(backend, monkeypatch):
    checks = []

    def compiler(module, inputs):
        checks.append(
            sum(
                node.target in (check_flags.made, check_flags.made_by_element, check_flags.zero_in)
                for node in module.graph.nodes
            )
        )
        return module.forward

    monkeypatch.setattr(backend.dynamo, "uncompiled", lambda: compiler)
    guarded(nn.Sequential(nn.Linear(3, 3), nn.GELU(), nn.LayerNorm(3)))(rows())
    guarded(Pooled())(rows(), GOOD)
    guarded(Pooled(), ignore="div-by-zero")(rows(), GOOD)
    guarded(Pooled(), checks="unproven")(rows(), GOOD)
    assert checks[:3] == [0, 1, 0]
    assert checks[3] > 2


def test_a_later_read_names_the_step_and_not_the_weights_that_it_spoilt():
    model = guarded(Pooled(), every=4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for slot in (GOOD, BAD, GOOD):
        step(model, rows(), slot)
        optimizer.step()
    error = error_of(model, rows(), GOOD)
    assert (told(error), error.step) == (DIVISION, 2)


def test_the_policy_warn_tells_of_each_place_once():
    model = guarded(Pooled(), on_fault="warn")
    step(model, rows(), GOOD)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert step(model, rows(), BAD).isnan().any()
    assert [(each.category, str(each.message)[:6]) for each in caught] == [(fxlint.HazardWarning, "step 2")]


def test_a_function_as_the_policy_gets_each_fault_once():
    errors = []
    model = guarded(Pooled(), on_fault=errors.append)
    for slot in (BAD, GOOD, BAD):
        step(model, rows(), slot)
    assert [each.step for each in errors] == [1, 3]


def test_a_saved_batch_fails_again_and_overwrites_nothing(tmp_path):
    model = guarded(Pooled(), save_to=tmp_path / "faults")
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults" / "step1-rank0.pt").write_text("earlier")
    error = error_of(model, rows(), slot=BAD)
    assert (error.saved.name, str(error.saved) in str(error)) == ("step1-rank0-2.pt", True)
    assert (tmp_path / "faults" / "step1-rank0.pt").read_text() == "earlier"
    saved, fresh = torch.load(error.saved), Pooled()
    assert set(saved) == {"format", "step", "rank", "args", "kwargs", "rng_state", "state_dict"}
    fresh.load_state_dict(saved["state_dict"])
    assert fresh(*saved["args"], **saved["kwargs"]).isnan().any()


def test_a_guarded_module_stands_in_for_the_original():
    model = Pooled()
    checked = guarded(model)
    assert isinstance(checked, Pooled)
    assert list(nn.Sequential(checked).state_dict()) == list(nn.Sequential(model).state_dict())
    checked.eval().load_state_dict(Pooled().state_dict())
    assert not model.training
    assert model(rows(), BAD).isnan().any()
    other = copy.deepcopy(checked)
    assert other.head.weight is not model.head.weight
    assert told(error_of(other, rows(), BAD)) == DIVISION
    torch.save(checked, file := io.BytesIO())
    assert b"fxlint" not in file.getvalue()
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) is Pooled


def test_the_backend_takes_the_same_options():
    model = torch.compile(Pooled(), backend="fxlint", options={"guard": True, "inductor": False})
    assert told(error_of(model, rows(), BAD)) == DIVISION


def test_a_guard_inside_another_compiled_function_stays_on():
    model = guarded(Pooled())
    assert told(error_of(torch.compile(lambda x: model(x + 1, BAD), backend="eager"), rows())) == DIVISION


def test_a_backend_of_ones_own_can_guard_each_graph(backend):
    def own(module, inputs):
        return backend.compile_graph(module, inputs, options={"guard": True, "inductor": False})

    assert told(error_of(torch.compile(Pooled(), backend=own), rows(), BAD)) == DIVISION


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checks": "unproved"}, "did you mean `unproven`"),
        ({"on_fault": "ignore"}, "`on_fault` cannot be 'ignore'"),
        ({"every": 0}, "from 1 up"),
        ({"evry": 2}, "did you mean `every`"),
        ({"inductor": "no"}, "True or False"),
        ({"save_to": __file__}, "is not a directory"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises(fxlint.FxlintError, match=message):
        fxlint.guard(Pooled(), **options)


def test_a_guard_option_without_the_guard_is_refused():
    with pytest.raises(fxlint.FxlintError, match='add "guard": True'):
        torch.compile(Pooled(), backend="fxlint", options={"every": 2})


def test_a_cause_before_a_graph_break_puts_a_check_after_it():
    def mean(x, slot):
        count = x.new_zeros(4).index_add(0, slot, torch.ones_like(x[:, 0]))
        torch._dynamo.graph_break()
        return x.sum() / count

    function = guarded(mean)
    function(rows(), GOOD)
    assert told(error_of(function, rows(), BAD)) == ("div-by-zero", "return x.sum() / count", "forward")


def test_a_side_that_runs_only_later_is_guarded():
    def mean(x, mask):
        count = mask.sum()
        if x.sum().item() > 100:
            return x / count
        return x + 1

    function, mask = guarded(mean), torch.tensor([True, False])
    for _ in range(4):
        function(rows(), mask)
    assert told(error_of(function, rows() + 50, mask & False))[1] == "return x / count"


class BrokenMean(SlotMean):
    def forward(self, x, slot):
        torch._dynamo.graph_break()
        return super().forward(x, slot)


def test_a_graph_that_two_modules_share_names_the_one_that_failed():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = BrokenMean(), BrokenMean()

        def forward(self, x, a, b):
            return self.first(x, a) + self.second(x, b)

    model = guarded(Twice())
    assert error_of(model, rows(), GOOD, BAD).finding.module == "second"
    assert error_of(model, rows(), BAD, GOOD).finding.module == "first"


def test_a_frame_that_dynamo_skips_is_reported_as_unguarded(caplog):
    model = Pooled()
    model.pool.forward = torch.compiler.disable(model.pool.forward)
    error = error_of(guarded(model), rows(), BAD)
    assert "unguarded: `div-by-zero`, which runs outside any graph" in caplog.text
    assert "`SlotMean.forward`, which dynamo did not compile" in caplog.text
    assert "guarding.py" in error.finding.notes[0]


def test_the_gradients_of_parameters_outside_any_graph_are_checked():
    class Root(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(3))

        def forward(self, x):
            return torch.compiler.disable(lambda: (x * self.gain).square().sqrt())() * 2 + x

    model = guarded(Root())
    for _ in range(2):
        assert "the gradient of `gain` holds NaN" in str(error_of(model, torch.zeros(3)))
        step(model, torch.ones(3))
    assert not model.gain._backward_hooks


@pytest.mark.parametrize("dynamic", [True, None, False])
def test_other_sizes_are_guarded(dynamic):
    model = Pooled()
    checked = guarded(model, dynamic=dynamic, checks="unproven")
    for count in (8, 12):
        assert_same_step(model, checked, rows(count), torch.arange(count) % 4)
    assert told(error_of(checked, rows(9), torch.arange(9) % 3)) == DIVISION


def test_without_gradient_and_under_autocast():
    model = guarded(Pooled())
    for context in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16)):
        with context:
            model(rows(), GOOD)
            with pytest.raises(fxlint.NumericalError, match="div-by-zero"):
                model(rows(), BAD)


def norms(x):
    squares = x.square().sum(-1)
    return squares.sqrt()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [True, False])
def test_checkpointed_code_is_guarded(is_inside, use_reentrant):
    inner = norms if is_inside else guarded(norms)

    def outer(x):
        return checkpoint(inner, x * 2, use_reentrant=use_reentrant)

    function, x = guarded(outer) if is_inside else outer, rows().requires_grad_()
    step(function, x)
    torch.testing.assert_close(x.grad, 2 * nn.functional.normalize(x.detach()))
    error = error_of(function, torch.zeros(8, 3, requires_grad=True))
    assert (told(error), error.step) == (("singular-gradient", "return squares.sqrt()", "backward"), 2)


def test_the_backward_of_a_custom_function_is_guarded():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            root = x.relu().sqrt()
            ctx.save_for_backward(root)
            return root

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (2 * ctx.saved_tensors[0])

    error = error_of(guarded(lambda x: Root.apply(x)), rows().requires_grad_())
    assert told(error) == ("div-by-zero", "return gradient / (2 * ctx.saved_tensors[0])", "backward")


def test_a_whole_training_step_stops_before_its_optimizer():
    model = Pooled()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @guarded
    def train(x, slot):
        model(x, slot).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    train(rows(), GOOD)
    with pytest.raises(fxlint.NumericalError, match="div-by-zero"):
        train(rows(), BAD)
    assert all(each.isfinite().all() for each in model.parameters())


def test_a_step_keeps_no_batch_alive():
    model, losses = guarded(Pooled()), []
    gc.disable()
    try:
        for _ in range(4):
            x = rows()
            losses.append(step(model, x, GOOD))
            batch = weakref.ref(x)
            del x
        assert batch() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("broken", [(knowledge, "analyse"), (check_flags, "zero_in")])
def test_if_checks_cannot_be_made_it_warns_and_compiles_as_usual(monkeypatch, broken):
    def fail(*args):
        raise ValueError("out of order")

    monkeypatch.setattr(*broken, fail)
    model = Pooled()
    checked = guarded(model)
    with pytest.warns(RuntimeWarning, match="could not put checks into .*out of order"):
        assert_same_step(model, checked, rows(), GOOD)
    assert error_of(checked, rows(), BAD).finding.rule == "non-finite"


def written_to(x, weight):
    return (x.add_(weight - 1) * 2).square().sqrt()


def handed_back(x, weight):
    return x[:2], (x * weight).square().sqrt()


def without_gradient_first(x, weight):
    with torch.no_grad():
        scale = weight.sum() + x.sum()
    return (x * weight * scale).square().sqrt()


def between_graphs(x, weight):
    return torch.compiler.disable(lambda: x.square().sqrt())() * weight


@pytest.mark.parametrize("function", [written_to, handed_back, without_gradient_first, between_graphs])
def test_the_gradient_of_an_argument_is_checked_however_it_is_used(function):
    def gradients(function, x):
        x, weight = x.requires_grad_(), nn.Parameter(torch.ones(3))
        results = function(x * 1, weight)
        results = results if isinstance(results, tuple) else (results,)
        return torch.autograd.grad(sum(each.sum() for each in results), (x, weight))

    checked = guarded(function, ignore="singular-gradient")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fxlint could not")
        for _ in range(2):
            torch.testing.assert_close(gradients(checked, rows()), gradients(function, rows()))
    with pytest.raises(fxlint.NumericalError, match=r"gradient.* holds NaN"):
        gradients(checked, torch.zeros(8, 3))


def test_a_sparse_gradient_is_checked():
    model = guarded(nn.Embedding(4, 3, sparse=True))
    step(model, GOOD)
    assert model.weight.grad.is_sparse
    with pytest.raises(fxlint.NumericalError):
        model(GOOD).backward(rows() * torch.nan)


def test_many_gradients_are_surveyed_alike_on_any_device():
    tensors = [torch.ones(3), torch.tensor([1, torch.nan]), torch.tensor([-torch.inf, 3e38]).half()]
    assert [str(each.item()) for each in readings.greatest_magnitudes(tensors)] == ["1.0", "nan", "inf"]


SCRIPT = """
import torch, fxlint
from torch._dynamo.utils import counters
from tests.runtime.guarding import *

def loss(x, slot):
    return SlotMean()(x, slot).sum() + x.square().sum(-1).sqrt().sum()

checked, x = fxlint.guard(loss), rows().requires_grad_()
torch.testing.assert_close(*(torch.autograd.grad(each(x, GOOD), x) for each in (loss, checked)))
blank = torch.zeros_like(x, requires_grad=True)
print(error_of(checked, x, BAD).finding.rule, error_of(checked, blank, GOOD).finding.rule)
print(counters["inductor"]["fxgraph_cache_hit"])
"""


def test_inductor_keeps_the_checks_and_the_warnings_on_a_warm_cache(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    for _ in range(2):
        run = subprocess.run(
            [sys.executable, tmp_path / "train.py"], env=environment, capture_output=True, text=True
        )
        assert run.stdout.startswith("div-by-zero singular-gradient"), run.stderr
        assert run.stderr.count("HazardWarning: warning[div-by-zero]") == 1
    assert run.stdout.split()[-1] == "2"
