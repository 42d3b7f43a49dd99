"""Comments, per-file ignores, severities and dependencies."""

import runpy
from pathlib import Path

import pytest
import torch

import fxlint
from tests.projects import MODEL, X, scratch_project  # noqa: F401

IGNORE = "# fxlint: ignore[div-by-zero] never blank"
CALLERS = f"""\
from m import unit
def quiet(x):
    return unit(x)  {IGNORE}
def both(x):
    a = unit(x)  {IGNORE}
    return a, unit(-x)
"""
BRANCHY = f"""\
def f(x, risky=False):
    x = x.relu()
    if risky:
        x = x / x.sum()  {IGNORE}
    return x / (x.sum() + (not risky))  {IGNORE}
"""


def with_body(project, body):
    project.write("b.py", f"def f(x):\n    x = x.relu()\n{body}\n")
    return project.shown("b.py:f", *X)


@pytest.mark.parametrize(
    "body",
    [
        f"    return x / x.sum()  {IGNORE}",
        f"    return (  {IGNORE}\n        x / x.sum()\n    )",
        f"    return (\n        x / x.sum()\n    )  {IGNORE}",
        f"    {IGNORE}\n    return x / x.sum()",
        "    return x / x.sum()  # noqa: E501  #FXLint:Ignore [Div_By_Zero]",
        f"    if True:\n        return x \\\n   / x.sum()  {IGNORE} é\r",
    ],
)
def test_comment_covers_its_statement(project, body):
    assert with_body(project, body) == []
    assert "no warnings, 1 suppressed" in project.check("b.py:f", *X)[1]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f'    return x / x.sum(), "{IGNORE}"', [("div-by-zero", 3)]),
        ("    return x / x.sum()  # fxlint: ignore[domain]", [("div-by-zero", 3), ("unused-ignore", 3)]),
        ("    return x / x.sum()  # fxlint: ignore[domain, div-by-zero]", [("unused-ignore", 3)]),
        (f"    x = x * 2  {IGNORE}\n    return x / x.sum()", [("unused-ignore", 3), ("div-by-zero", 4)]),
        (f"    if True:  {IGNORE}\n        return x / x.sum()", [("div-by-zero", 4)]),
        (f"    y = x / x.sum()\n    return y  {IGNORE}", [("div-by-zero", 3), ("unused-ignore", 4)]),
        ("    return x  # fxlint: this line is fine", []),
        ("    return x * 2  # fxlint: ignore[domain, unused-ignore] only in float16", []),
    ],
)
def test_comment_covers_no_more(project, body, expected):
    assert with_body(project, body) == expected


@pytest.mark.parametrize(
    ("comment", "advice"),
    [
        ("ignore[div-by-0]", "did you mean `div-by-zero`?"),
        ("ignore", "ignore[RULE]"),
        ("ignore[]", "ignore[RULE]"),
        ("ignore[div-by-zero", "ignore[div-by-zero]"),
        ("ingore[div-by-zero]", "ignore[div-by-zero]"),
        ("disable=div-by-zero", "ignore[div-by-zero]"),
    ],
)
def test_malformed_comment_hides_nothing(project, comment, advice):
    assert with_body(project, f"    return x / x.sum()  # fxlint: {comment}") == [
        ("div-by-zero", 3),
        ("invalid-ignore", 3),
    ]
    assert advice in project.check("b.py:f", *X)[1]


def test_one_suppressed_caller_does_not_hide_another(project):
    project.write("c.py", CALLERS)
    assert project.shown("c.py:quiet", *X) == []
    (finding,) = project.entries("c.py:both", *X)[0]["findings"]
    assert finding["stack"] == [{"file": "c.py", "line": 6}]


def test_comment_is_stale_only_where_that_is_known(project):
    project.write("s.py", BRANCHY + "def risky(x):\n    return f(x, True)\n")
    stale = [("unused-ignore", 5)]  # Line 4 does not run, so nothing is known of it.
    assert project.shown("s.py:f", *X) == project.shown("s.py:f", "s.py:f", *X) == stale
    assert project.shown("s.py:f", *X, "--select", "domain") == []
    assert project.shown("s.py:f", *X, "--ignore", "unused-ignore") == []
    assert "unused-ignore" not in project.check("s.py:f", "gone.py:f", *X)[1]
    project.configure('targets = ["s.py:f", "s.py:risky"]')
    assert project.shown("s.py:f", *X) == []


def test_comment_that_another_target_needs_is_not_stale(project):
    project.write(
        "s.py",
        f"""
        def f(x, least=1):
            return x / x.relu().sum().clamp(min=least)  {IGNORE}
        def g(x):
            return f(x, 0)
        """,
    )
    assert project.shown("s.py:f", *X) == [("unused-ignore", 3)]
    assert project.shown("s.py:f", "s.py:g", *X) == []


def test_partial_result_calls_no_comment_stale(project):
    project.write("s.py", f"def f(x):\n    y = x * 2  {IGNORE}\n    return y if x.sum() > 0 else -y\n")
    assert project.shown("s.py:f", *X) == [("unused-ignore", 2)]
    assert project.shown("s.py:f", *X, "--max-paths", "0") == []


def test_python_honours_comments_and_calls_none_stale(project):
    project.write("m.py", MODEL.replace("sum()", f"sum()  {IGNORE}").replace("tanh()", f"tanh()  {IGNORE}"))
    names = runpy.run_path("m.py")
    reports = [fxlint.check(names[name], torch.randn(3)) for name in ("unit", "safe")]
    assert [(report.passed, report.suppressed) for report in reports] == [(True, 1), (True, 0)]


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        *((each, True) for each in ("old/v1/a.py", "./old/", "old/*", "old/**/*.py", "**/old/**", "a.py")),
        *((each, False) for each in ("ol", "v1/a.py", "new/*", "b.py")),
    ],
)
def test_per_file_ignores(project, pattern, matches):
    project.write("old/v1/a.py", MODEL)
    project.configure(f'per-file-ignores = {{ "{pattern}" = "div-by-zero" }}')
    assert fxlint.check(runpy.run_path("old/v1/a.py")["unit"], torch.randn(3)).passed == matches


@pytest.mark.parametrize(("level", "status"), [("note", 0), ("error", 1)])
def test_severity(project, level, status):
    project.configure(f'severity = {{ div-by-zero = "{level}" }}')
    assert [each["severity"] for each in project.entries("m.py:unit")[0]["findings"]] == [level]
    assert project.check("m.py:unit")[0] == status
    assert [each.severity for each in fxlint.check(lambda x: 1 / (x + 0.3), torch.ones(2)).findings] == [
        "note"
    ]


@pytest.fixture
def with_library(project, monkeypatch):
    project.write("env/site-packages/normlib.py", MODEL)
    monkeypatch.syspath_prepend(Path("env/site-packages").resolve())
    project.write("u.py", "from normlib import unit\ndef f(x):\n    a = unit(x)\n    return a, unit(-x)\n")
    return ("u.py:f", *X)


def test_fault_in_a_dependency_shows_both_lines_for_each_call(project, with_library):
    status, out, _ = project.check(*with_library)
    assert (status, out.count("return x / x.sum()")) == (1, 2)
    assert "a = unit(x)" in out
    assert out.count("your code calls it here") == 2
    annotations = project.check(*with_library, "--format", "github")[1]
    assert "file=u.py,line=3" in annotations
    assert "file=u.py,line=4" in annotations


@pytest.mark.parametrize(
    ("setting", "summary"),
    [
        ('dependencies = "warn"', "2 warnings (2 in dependencies, not failing)"),
        ('dependencies = "ignore"', "no warnings, 2 suppressed"),
        ('per-file-ignores = { "u.py" = "div-by-zero" }', "no warnings"),
    ],
)
def test_dependency_need_not_fail_the_run(project, with_library, setting, summary):
    project.configure(setting)
    status, out, _ = project.check(*with_library)
    assert status == 0
    assert f"u.py:f: {summary}" in out
    assert project.check("m.py:unit")[0] == 1
