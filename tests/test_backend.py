"""`torch.compile(backend="fxlint")`: what it says, when, and about which kinds of graph."""

import os
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxlint
from fxlint.torch_compat import dynamo
from tests.compiling import compiled, counts, hazards, line_of, rule_of, rules, slots

CORE_CASES = sorted(Path(__file__).with_name("cases").glob("core_*.py"))
real_inductor = dynamo.inductor

pytestmark = pytest.mark.usefixtures("backend")


def mean_per_slot(total, slot):
    return total / counts(slot)


@pytest.mark.parametrize("case", CORE_CASES, ids=lambda path: path.stem)
def test_it_warns_of_what_a_check_finds_and_is_quiet_on_the_repair(case, caplog):
    module = runpy.run_path(str(case))
    model, inputs = module["Model"](), module["get_inputs"]()
    expected = [(each.rule, each.line) for each in fxlint.check(model, inputs).shown]
    assert expected
    assert [(rule_of(each), each.lineno) for each in hazards(compiled(model), *inputs)] == expected
    assert not hazards(compiled(module["Fixed"]()), *inputs)
    assert "unchecked" not in caplog.text


def test_a_warning_is_at_the_users_line_and_underlines_the_expression():
    def chained(total, slot):
        return total / 2 / counts(slot) / 3

    (warning,) = hazards(compiled(chained), torch.ones(4), slots())
    assert (warning.filename, line_of(warning)) == (__file__, "return total / 2 / counts(slot) / 3")
    assert " " + "^" * len("total / 2 / counts(slot)") + "\n" in str(warning.message)


def test_a_finding_is_told_once_in_a_process():
    assert rules(compiled(mean_per_slot), torch.ones(4), slots()) == ["div-by-zero"]
    torch.compiler.reset()
    assert not hazards(compiled(mean_per_slot), torch.ones(4), slots())


def test_a_warm_run_is_not_analysed(backend, monkeypatch):
    function = compiled(mean_per_slot)
    assert hazards(function, torch.ones(4), slots())
    monkeypatch.setattr(backend, "record_run", None)
    assert not hazards(function, torch.ones(4), slots())


def test_as_errors_all_findings_surface_in_one_hazard_warning():
    def two_faults(x, slot):
        mean = x / counts(slot)
        return mean, x.log()

    function = compiled(two_faults)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxlint.HazardWarning)
        with pytest.raises(fxlint.HazardWarning, match=r"(?s)\[div-by-zero\].*\[domain\]"):
            function(torch.tensor([-1.0, 2, 3, 4]), slots())
        assert function(torch.ones(4), slots())[0].tolist() == [0.5] * 4


def test_a_run_that_raises_is_still_explained():
    def lookup(table, x, slot):
        return table[(x / counts(slot)).long()]

    with pytest.warns(fxlint.HazardWarning, match="div-by-zero"), pytest.raises(IndexError):
        compiled(lookup)(torch.ones(3), torch.zeros(4), torch.zeros(8, dtype=torch.long))


def test_notes_need_strict_and_rules_can_be_ignored():
    def selected(x):
        return (x * 2)[x > 0].sum()

    x = torch.randn(5, requires_grad=True)
    assert not hazards(compiled(selected), x)
    (note,) = hazards(compiled(selected, options={"strict": True}), x)
    assert str(note.message).startswith("note[nonzero-in-grad-path]")
    assert not hazards(compiled(mean_per_slot, options={"ignore": "div-by-zero"}), torch.ones(4), slots())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strcit": True}, "did you mean `strict`"),
        ({"max_autotunes": True}, "did you mean `max_autotune`"),
        ({"ignore": "div-by-zer"}, "did you mean `div-by-zero`"),
        ({"dtype": "float16"}, "an option of `fxlint.check`"),
    ],
)
def test_a_bad_option_is_refused_by_torch_compile_itself(options, message):
    with pytest.raises(fxlint.FxlintError, match=message):
        compiled(mean_per_slot, options=options)


def test_the_mode_and_the_other_options_go_to_inductor(monkeypatch):
    settings = []

    def inductor(mode, options):
        settings.append(real_inductor(mode, options).config)
        return lambda module, _: module.forward

    monkeypatch.setattr(dynamo, "inductor", inductor)
    compiled(lambda x: x + 1, options={"strict": True, "epilogue_fusion": False})(torch.ones(2))
    compiled(lambda x: x + 2, mode="max-autotune-no-cudagraphs")(torch.ones(2))
    assert settings[0] == {"epilogue_fusion": False}
    assert settings[1]["max_autotune"]


def test_a_failed_analysis_is_a_warning_and_the_model_runs(backend, monkeypatch):
    monkeypatch.setattr(backend, "record_run", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="could not check.*ZeroDivisionError"):
        assert compiled(mean_per_slot)(torch.ones(4), slots()).tolist() == [0.5] * 4


def test_a_graph_that_inductor_fails_on_is_still_analysed(monkeypatch):
    monkeypatch.setattr(dynamo, "inductor", lambda *_: lambda *_: 1 / 0)
    with pytest.warns(fxlint.HazardWarning), pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(mean_per_slot)(torch.ones(4), slots())


def test_a_graph_that_dynamo_traces_again_counts_once(monkeypatch):
    attempts = []

    def compile_at_second_attempt(module, _):
        attempts.append(module)
        if len(attempts) == 1:
            raise torch._dynamo.exc.TensorifyScalarRestartAnalysis
        return module.forward

    def stepped(x, slot):
        hits = counts(slot) + 2
        print("counted")
        return x / hits.sub_(1)

    function = compiled(stepped)
    monkeypatch.setattr(
        dynamo,
        "inductor",
        lambda *_: lambda m, i: compile_at_second_attempt(m, i) if "sub_" in m.code else m.forward,
    )
    assert not hazards(function, torch.ones(4), slots())
    assert len(attempts) == 2


def test_the_backend_works_inside_another_backend(backend):
    function = torch.compile(mean_per_slot, backend=lambda *args: backend.compile_graph(*args))
    assert rules(function, torch.ones(4), slots()) == ["div-by-zero"]


def test_results_state_and_random_numbers_are_as_without_it():
    def outcome(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        result = wrap(model)(torch.randn(3, 4))
        result.square().sum().backward()
        return result, model[0].weight.grad, model.state_dict(), torch.rand(1)

    torch.testing.assert_close(outcome(compiled), outcome(lambda model: model), rtol=0, atol=0)


def test_symbolic_sizes_are_taken_as_seen_and_gain_no_guard():
    def centred(x):
        return (x - x.mean(0)) / (x.shape[0] - 3)

    function = compiled(centred, dynamic=True)
    assert rules(function, torch.randn(3, 2)) == ["div-by-zero"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert function(torch.ones(7, 2)).shape == (7, 2)


def test_a_recompile_is_analysed_with_its_own_sizes_and_floats():
    def scaled(x, slot, guard):
        return x.sum() / (counts(slot) + guard)

    function = compiled(scaled)
    assert not hazards(function, torch.ones(4), slots(8), 0.5)
    assert rules(function, torch.ones(5), slots(12), 0.0) == ["div-by-zero"]


def test_autocast_and_no_grad_regions_are_followed():
    def scores(x, weight, half):
        with torch.autocast("cpu", torch.float16, enabled=half):
            return (x @ weight).square() if not half else (x @ weight) * 1e5

    def length(x, learn):
        with torch.set_grad_enabled(learn):
            return x.square().sum().sqrt()

    x, weight = torch.randn(2, 4), nn.Parameter(torch.randn(4, 4))
    assert not hazards(compiled(scores), x, weight, False)
    assert rules(compiled(scores), x, weight, True) == ["half-overflow"]
    assert not hazards(compiled(length), x.requires_grad_(), False)
    assert rules(compiled(length), x, True) == ["singular-gradient"]


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        root = x.relu().sqrt()
        ctx.save_for_backward(root)
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])


def test_a_custom_backward_is_judged_at_its_own_line():
    (warning,) = hazards(
        compiled(lambda x: Root.apply(x) + 1, fullgraph=True), torch.rand(3, requires_grad=True)
    )
    assert line_of(warning) == "return gradient / (2 * ctx.saved_tensors[0])"


def test_a_checkpointed_region_is_seen():
    def region(x, slot):
        return checkpoint(mean_per_slot, x, slot, use_reentrant=False)

    (warning,) = hazards(compiled(region, fullgraph=True), torch.ones(4, requires_grad=True), slots())
    assert line_of(warning) == "return total / counts(slot)"


def test_a_compiled_block_can_be_checkpointed():
    x = torch.ones(4, requires_grad=True)
    block = compiled(mean_per_slot)
    assert rules(lambda: checkpoint(block, x, slots(), use_reentrant=False).sum().backward()) == [
        "div-by-zero"
    ]
    assert x.grad.tolist() == [0.5] * 4


def test_an_op_that_cannot_be_followed_is_logged_once_and_is_no_evidence(caplog):
    def either(x):
        return 1 / torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    for _ in range(2):
        torch.compiler.reset()
        assert not hazards(compiled(either), torch.ones(3))
    assert caplog.text.count("fxlint left unchecked: the higher-order op cond") == 1


def test_value_dependent_ops_inside_a_full_graph():
    def picked(x):
        return x[x > x.max().item() - 1].sum() + x[x.nonzero()].mean()

    found = rules(compiled(picked, fullgraph=True), torch.randn(6, requires_grad=True))
    assert sorted(found) == ["empty-reduction", "nonzero-in-grad-path"]


def test_assume_clears_a_finding_without_a_graph_break():
    def declared(total, slot):
        return total / fxlint.assume(counts(slot), min=1)

    assert not hazards(compiled(declared, fullgraph=True), torch.ones(4), slots())


def run_script(path, text, **environment):
    path.write_text(text)
    done = subprocess.run(
        [sys.executable, path], capture_output=True, text=True, env=os.environ | environment, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


def test_assume_can_first_be_looked_up_while_another_backend_traces(tmp_path):
    script = """
import torch, fxlint
double = torch.compile(lambda x: fxlint.assume(x, min=0) * 2, backend="aot_eager", fullgraph=True)
x = torch.ones(2, requires_grad=True)
double(x).sum().backward()
print(x.grad.tolist())
"""
    assert run_script(tmp_path / "lazy.py", script).stdout == "[2.0, 2.0]\n"


@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")
def test_with_inductor_and_no_import_it_warns_on_a_cold_and_on_a_warm_cache(tmp_path):
    script = """
import torch
def mean(total, mask):
    return total / mask.sum()
print(torch.compile(mean, backend="fxlint")(torch.ones(2), torch.ones(4, dtype=torch.bool)).tolist())
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""
    for cache_hits in (0, 1):
        done = run_script(tmp_path / "train.py", script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
        assert done.stdout == f"[0.25, 0.25]\n{cache_hits}\n"
        assert "train.py:4: HazardWarning: warning[div-by-zero]" in done.stderr
