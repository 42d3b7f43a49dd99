"""Which repair each cause gets, as advice and once it has been tried."""

import runpy
import textwrap

import pytest
import torch

import fxlint
from fxlint.capture.core.program import Program
from fxlint.config import Options
from fxlint.fixes.repairer import Repairer
from fxlint.fixes.request import Fixing
from fxlint.linter import lint
from fxlint.report.fixes import edited_texts
from fxlint.source.edits import edits_between, spliced

HEAD = "import torch\nimport torch.nn.functional as F\n\ndef f(x):\n"


@pytest.fixture
def function(tmp_path):
    def load(body):
        (file := tmp_path / "m.py").write_text(
            HEAD + textwrap.indent(body.replace("; ", "\n"), "    ") + "\n"
        )
        torch.manual_seed(0)
        return runpy.run_path(str(file))["f"], torch.randn(4, 6)

    return load


def tried(f, x):
    program = Program(f, (x,))
    repairer = Repairer(program, lambda: program, Options(), Fixing(True))
    return repairer.with_fixes(lint(program, Options())).shown[0]


def body_after(fix):
    (text,) = edited_texts(fix).values()
    return "; ".join(each.strip() for each in text.partition("def f(x):\n")[2].splitlines())


@pytest.mark.parametrize(
    ("body", "repaired"),
    [
        ("w = torch.exp(-x); return w / w.sum(-1, keepdim=True)", "return (-x).softmax(-1)"),
        ("return torch.log(1 + torch.exp(x))", "return F.softplus(x)"),
        ("return x.exp().sum(1).log()", "return x.logsumexp(1)"),
        ("return 1 / (1 + torch.exp(-x))", "return torch.sigmoid(x)"),
        ("p = x.sigmoid(); return p * torch.log(1 - p)", "p = x.sigmoid(); return p * F.logsigmoid(-x)"),
        (
            "p = F.softmax(x.cumsum(1), dim=1); return p * p.log()",
            "logits = x.cumsum(1); p = F.softmax(logits, dim=1); return p * logits.log_softmax(dim=1)",
        ),
        (
            "return torch.where(x > 0, x.sqrt(), x)",
            "return torch.where(x > 0, torch.where(x > 0, x, 1).sqrt(), x)",
        ),
    ],
)
def test_a_safe_repair(function, body, repaired):
    fix = tried(*function(body)).fix
    assert (fix.applicability, body_after(fix)) == ("safe", repaired)


@pytest.mark.parametrize(
    ("body", "repaired"),
    [
        ("return 1 / torch.log((x > 0).sum(1) + 1)", "return 1 / torch.log((x > 0).sum(1).clamp(min=1) + 1)"),
        ("return x[x > 0].mean()", None),
        (
            "h = x.half(); return h / h.square().sum().sqrt().clamp(min=1)",
            "h = x.half(); return (h / h.float().square().sum().sqrt().clamp(min=1)).to(h.dtype)",
        ),
    ],
)
def test_an_unsafe_repair_says_what_it_chose(function, body, repaired):
    f, x = function(body)
    fix = tried(f, x).fix
    assert (fix.applicability, bool(fix.choice)) == ("unsafe", True)
    assert repaired is None or body_after(fix) == repaired


def test_a_clamp_that_changes_true_results_is_refused(function):
    finding = tried(*function("return torch.exp(x * 2) * 1e-20"))
    assert finding.fix is None
    assert "was tried, and it changes ordinary results" in finding.notes[-1]
    assert "clamp" not in finding.help


@pytest.mark.parametrize(
    ("body", "harmful"),
    [
        ("w = torch.exp(-x.abs()); return [w / w.sum(-1, keepdim=True) for _ in range(1)][0]", "clamp"),
        ("return (x.exp() - 1).square()", "clamp"),
        ("im = x * (x.abs() > 0.01); return (x / im).atan()", "clamp"),
        ("return 10 * torch.log10(1 / (x - x.flip(0)).relu().square().mean())", "== 0, 1"),
        ("return 12 // (x > 0).sum()", "1e-"),
        ("return torch.sin(x.half() * 500 * 500)", "bfloat16"),
    ],
)
def test_advice_does_no_harm(function, body, harmful):
    f, x = function(body)
    helps = [each.help for each in fxlint.check(f, (x,)).shown]
    assert helps
    assert not [each for each in helps if harmful in each]


def test_nothing_is_computed_before_the_comprehension_that_binds_it(function):
    f, x = function("return torch.stack([row / row.relu().sum() for row in x])")
    assert "divisor =" not in fxlint.check(f, (x,)).shown[0].help
    assert "row.relu().sum().clamp(min=1e-12)" in body_after(tried(f, x).fix)


@pytest.mark.parametrize("new", ["a\nb\nc\n", "b\n", "x\na\nbb\nc\nd\n", "", "a\n\x0c\nc\n", "é\nb\nc é\n"])
def test_the_edits_between_two_texts_lead_from_one_to_the_other(new):
    assert spliced("a\nb\nc\n", edits_between("m.py", "a\nb\nc\n", new)) == new


def test_no_line_is_put_before_a_statement_that_follows_a_colon(function):
    f, x = function("if len(x): return x / x.relu().sum()")
    assert body_after(tried(f, x).fix) == "if len(x): return x / x.relu().sum().clamp(min=1e-12)"


def test_advice_shows_the_statement_before_a_semicolon(function):
    f, x = function("y = x / (x > 0).sum(); return y")
    assert "`y = x / (x > 0).sum().clamp(min=1)`" in fxlint.check(f, (x,)).shown[0].help
