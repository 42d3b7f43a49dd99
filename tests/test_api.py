import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxlint
from fxlint.errors import TargetError, UsageError


class MaskedMean(nn.Module):
    def forward(self, x, mask):
        return (x * mask).sum() / mask.sum()


ARGS = (torch.ones(6), torch.ones(6, dtype=torch.bool))


def rules(report):
    return [finding.rule for finding in report.shown]


def test_import_is_light():
    code = "import sys, fxlint; fxlint.Report; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_public_names():
    assert all(getattr(fxlint, name) for name in fxlint.__all__)
    assert set(fxlint.__all__) <= set(dir(fxlint))
    assert not hasattr(fxlint, "chek")


def test_finding_in_a_module():
    report = fxlint.check(MaskedMean(), ARGS)
    assert (report.target, rules(report)) == ("MaskedMean", ["div-by-zero"])
    assert report.shown[0].file == __file__
    with pytest.raises(AssertionError, match=r"mask\.sum\(\)"):
        report.raise_for_findings()


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [(list(ARGS), None), (ARGS[0], {"mask": ARGS[1]}), ({"x": ARGS[0], "mask": ARGS[1]}, None)],
)
def test_ways_to_pass_arguments(args, kwargs):
    assert rules(fxlint.check(MaskedMean(), args, kwargs)) == ["div-by-zero"]


def test_graph_module():
    assert rules(fxlint.check(torch.fx.symbolic_trace(MaskedMean()), ARGS)) == ["div-by-zero"]


def test_exported_program_brings_its_inputs():
    assert rules(fxlint.check(torch.export.export(MaskedMean(), ARGS))) == ["div-by-zero"]


def test_options_apply():
    report = fxlint.check(MaskedMean(), ARGS, ignore="div-by-zero", strict=True)
    assert report.strict
    assert "div-by-zero" not in rules(report)


def test_declared_range_replaces_the_examples_kind():
    def log(x):
        return x.log()

    x = torch.randn(8)
    assert rules(fxlint.check(log, x)) == ["domain"]
    assert rules(fxlint.check(log, x, inputs="x=float32[8] in 1..2")) == []


@pytest.mark.parametrize(("largest", "expected"), [(40_000, []), (100_000, ["int-overflow"])])
def test_named_sizes(largest, expected):
    inputs = ["row=int32[E] in 0..N-1", "n=N"]
    assert rules(fxlint.check(lambda row, n: row * n, inputs=inputs, dims={"N": (1, largest)})) == expected


def test_model_that_raises():
    with pytest.raises(TargetError, match=re.escape('dims={"N": "64"}')) as raised:
        fxlint.check(lambda x: x.view(-1, 16), inputs="x=float32[N]")
    assert isinstance(raised.value.__cause__, RuntimeError)
    assert raised.value.location.file == __file__


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        (("model.py:Model", ARGS), {}, UsageError, "must be a module or a function"),
        ((MaskedMean(), 3), {}, UsageError, "`args` must be a tuple"),
        ((MaskedMean(), *ARGS), {}, UsageError, "go in one tuple"),
        ((MaskedMean(),), {"inputs": ARGS}, UsageError, "example tensors go in `args`"),
        ((MaskedMean(), ARGS), {"dim": {}}, UsageError, "did you mean `dims`?"),
        ((MaskedMean(), ARGS), {"dims": {"N": 4}}, UsageError, 'inputs=["x=float32[N,8]"]'),
        ((lambda x, loader: x + loader.peek(), ARGS[0]), {}, TargetError, "`loader`"),
    ],
)
def test_mistakes(args, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fxlint.check(*args, **options)


def test_a_notebook_shows_the_text_report():
    report, shown = fxlint.check(torch.relu, torch.randn(3)), []
    report._repr_pretty_(SimpleNamespace(text=shown.append), False)
    assert shown == [str(report)]
