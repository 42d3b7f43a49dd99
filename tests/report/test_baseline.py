import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import fxlint
from tests.projects import MODEL, X, scratch_project  # noqa: F401

WRITE, READ = ("--write-baseline", "b.json"), ("--baseline", "b.json")
LINE = "    out.append(x / x.sum())\n"


def repeated(times):
    return (
        "def f(x):\n    out, x = [], x.relu()\n"
        + (LINE + "    x = (1 - x).relu()\n") * times
        + "    return out\n"
    )


def targets_in_baseline():
    return list(json.loads(Path("b.json").read_text())["targets"])


def test_only_new_findings_fail(project, monkeypatch):
    status, out, err = project.check("m.py:unit", *WRITE)
    assert (status, err) == (0, "baseline: wrote 1 finding to b.json\n")
    assert "no new warnings, 1 in the baseline" in out

    monkeypatch.chdir(shutil.copytree(".", "../another checkout"))
    moved = "# moved\n\n" + MODEL.replace("x / x.sum()", "(\n        x/x.sum()  # reformatted\n    )")
    project.write("m.py", moved)
    assert project.shown("./m.py:unit", *READ) == []
    project.write("m.py", moved.replace("x = x.relu()", "x = x.relu() / x.relu().max()"))
    assert project.shown("m.py:unit", *READ) == [("div-by-zero", 6)]


def test_duplicates_are_counted(project):
    project.write("d.py", repeated(2))
    project.check("d.py:f", *X, *WRITE)
    assert project.shown("d.py:f", *X, *READ) == []
    project.write("d.py", repeated(3))
    status, out, _ = project.check("d.py:f", *X, *READ)
    assert (status, out.count("warning[")) == (1, 1)
    assert "the baseline holds 2 of the 3" in out
    project.write("d.py", repeated(1))
    status, _, err = project.check("d.py:f", *X, *READ)
    assert status == 0
    assert "1 finding in b.json no longer came up" in err


def test_accepted_note_does_not_cover_the_warning_that_it_becomes(project):
    project.write("m.py", MODEL.replace("x.relu()", "x + 0.3"))
    assert project.check("m.py:unit", "--strict")[0] == 1
    assert project.check("m.py:unit", "--strict", *WRITE)[0] == project.check("m.py:unit", *WRITE)[0] == 0
    assert project.check("m.py:unit", "--strict", *READ)[0] == 0
    project.write("m.py", MODEL)
    assert project.shown("m.py:unit", *READ) == [("div-by-zero", 5)]


def test_failed_target_leaves_the_baseline_as_it_was(project):
    project.write("n.py", MODEL)
    project.check("m.py:unit", "n.py:unit", *WRITE)
    before = Path("b.json").read_bytes()
    project.write("n.py", "raise ValueError")
    status, _, err = project.check("m.py:unit", "n.py:unit", *WRITE)
    assert (status, Path("b.json").read_bytes()) == (2, before)
    assert "did not write b.json" in err


def test_narrower_run_keeps_what_it_did_not_check(project):
    project.write("n.py", MODEL)
    project.configure('targets = ["m.py:unit", "n.py:unit"]')
    project.check(*WRITE)
    before = Path("b.json").read_bytes()
    project.check("m.py:unit", *WRITE)
    project.check("--select", "domain", *WRITE)
    assert Path("b.json").read_bytes() == before
    project.configure('targets = ["m.py:unit"]')
    project.check(*WRITE)
    assert targets_in_baseline() == ["m.py:unit"]


def test_baseline_of_the_settings_serves_python_too(project):
    project.configure('baseline = "b.json"')
    assert "create it with `fxlint check --write-baseline b.json`" in project.check("m.py:unit")[2]
    project.check("m.py:unit", *WRITE)
    Path("b.json").write_text(Path("b.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert (project.check("m.py:unit")[0], project.check("m.py:unit", "--no-baseline")[0]) == (0, 1)
    assert fxlint.check(runpy.run_path("m.py")["unit"], torch.randn(3)).baselined == 1
    assert "would overwrite" in project.check("m.py:unit", "--output", "b.json")[2]


@pytest.mark.parametrize("flags", [READ, WRITE])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"fxlint_baseline": 1, "targets": {', "not valid JSON"),
        ('{"schema": 1, "targets": []}', "not written by --write-baseline"),
        ('{"fxlint_baseline": 2}', "upgrade fxlint"),
        ('{"fxlint_baseline": 1, "targets": []}', "must map each target"),
        ('{"fxlint_baseline": 1, "targets": {"m": [{}]}}', "no valid `file`"),
        ('{"fxlint_baseline": 1, "targets": {"m": [], "m": []}}', "given twice"),
        ("{\n<<<<<<< HEAD\n", "merge conflict at line 2"),
    ],
)
def test_broken_baseline_is_named_and_kept(project, flags, text, cause):
    project.write("b.json", text)
    status, out, err = project.check("m.py:unit", *flags)
    assert (status, out, Path("b.json").read_text()) == (2, "", text)
    assert "cannot read the baseline `b.json`" in err
    assert cause in err


def test_a_finding_that_two_targets_reach_counts_once(project):
    project.write("m.py", MODEL + "\ndef twice(x):\n    return 2 * unit(x)\n")
    _, out, err = project.check("m.py:unit", "m.py:twice", *WRITE)
    assert ("wrote 1 finding" in err, "1 in the baseline" in out.splitlines()[-1]) == (True, True)
