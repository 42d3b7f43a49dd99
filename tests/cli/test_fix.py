"""`--fix`, `--unsafe-fixes` and `--diff`: which files change, and how."""

import json
import os
from pathlib import Path

import pytest

from fxlint.cli.fixing.files import CannotEdit, Files
from fxlint.cli.fixing.fixer import FORMATS_WITH_FIXES
from fxlint.cli.main import main
from fxlint.finding import Edit, Fix
from fxlint.source.edits import digest_of
from tests.projects import X, scratch_project  # noqa: F401

LOSS = """\
# coding: latin-1
import torch


def loss(x):
\tsure = "é" and torch.log(torch.sigmoid(x * 2))  # größer
\tpositive = x > 0
\treturn (sure * positive).sum() / positive.sum()"""


def test_safe_repairs_come_first_and_the_file_keeps_its_form(project):
    Path("m.py").write_bytes(before := LOSS.replace("\n", "\r\n").encode("latin-1"))
    os.chmod("m.py", 0o751)
    status, out, err = project.check("m.py:loss", *X, "--fix")
    safe = before.replace(b"torch.log(torch.sigmoid(x * 2))", b"F.logsigmoid(x * 2)")
    safe = safe.replace(b"import torch\r\n", b"import torch\r\nimport torch.nn.functional as F\r\n")
    assert Path("m.py").read_bytes() == safe
    assert (status, os.stat("m.py").st_mode & 0o777) == (1, 0o751)
    assert "verified: the failing input now gives" in err
    assert "applied 1 repair in 1 file; --unsafe-fixes has 1 more" in err
    assert "m.py:9:9" in out
    assert "an empty mean becomes 0" in out

    assert project.check("m.py:loss", *X, "--fix", "--unsafe-fixes")[0] == 0
    assert Path("m.py").read_bytes() == safe + b".clamp(min=1)"


def test_a_diff_writes_nothing_and_the_reports_carry_the_fix(project):
    project.write(
        "m.py", source := "def ratio(x):\n    kept = x > 0\n    return (x * kept).sum() / kept.sum()\n"
    )
    outputs = ["--output", "r.json", "--output", "r.sarif", "--output", "r.html"]
    status, out, _ = project.check("m.py:ratio", *X, "--diff", "--unsafe-fixes", *outputs)
    assert (status, Path("m.py").read_text()) == (1, source)
    assert out.startswith("--- m.py\n+++ m.py\n")
    assert out.endswith("+    return (x * kept).sum() / kept.sum().clamp(min=1)\n")
    fix = json.loads(Path("r.json").read_text())["targets"][0]["findings"][0]["fix"]
    span = {"line": 3, "column": 41, "end_line": 3, "end_column": 41}
    assert (fix["applicability"], fix["edits"]) == (
        "unsafe",
        [{"file": "m.py", **span, "text": ".clamp(min=1)"}],
    )
    (change,) = json.loads(Path("r.sarif").read_text())["runs"][0]["results"][0]["fixes"][0][
        "artifactChanges"
    ]
    assert change["replacements"][0]["insertedContent"] == {"text": ".clamp(min=1)"}
    assert 'class="added"' in Path("r.html").read_text()


def test_json_has_the_fix_unasked(project, monkeypatch):
    monkeypatch.setattr("fxlint.cli.fixing.fixer.FORMATS_WITH_FIXES", FORMATS_WITH_FIXES)
    project.write("m.py", "def scores(x):\n    return x.softmax(-1).log()\n")
    (finding,) = project.entries("m.py:scores", *X)[0]["findings"]
    assert (finding["fix"]["applicability"], finding["fix"]["evidence"][:9]) == ("safe", "verified:")


def test_a_line_must_hold_for_every_target_of_a_sweep(project):
    project.write(
        "m.py",
        """\
        import torch

        def _share(part, whole):
            return part / whole

        class Counted(torch.nn.Module):
            def forward(self, x):
                return _share(x.sum(), (x > 0).sum())

        class Scaled(torch.nn.Module):
            def forward(self, x):
                return _share(x, 0.1 + 0.5 * x.sigmoid())

        class Alone(torch.nn.Module):
            def forward(self, x):
                return x.softmax(-1).log()
        """,
    )
    status, _, err = project.check(".", *X, "--fix", "--unsafe-fixes")
    assert "return part / whole\n" in Path("m.py").read_text()
    assert "return x.log_softmax(-1)\n" in Path("m.py").read_text()
    assert status == 1
    assert "for m.py:Scaled, it changes ordinary results" in err


def test_a_file_that_is_not_the_projects_is_left_alone(project):
    project.write("vendor/lib.py", source := "def scores(x):\n    return x.softmax(-1).log()\n")
    project.write("m.py", "from vendor.lib import scores\ndef loss(x):\n    return scores(x).sum()\n")
    status, _, err = project.check("m.py:loss", *X, "--fix", "--exclude", "vendor")
    assert (status, Path("vendor/lib.py").read_text()) == (1, source)
    assert "not one of the project's own files" in err


def test_a_file_that_has_changed_is_not_written(tmp_path):
    (path := tmp_path / "m.py").write_text("a = 1\n")
    file, files = str(path), Files()
    fix = Fix("", None, "", (Edit(file, 1, 5, 1, 6, "2"),), ((file, digest_of("a = 1\n")),))
    files.check(fix)
    files.texts |= files.with_fixes([fix])
    path.write_text("a = 1  # saved meanwhile\n")
    for refused in (lambda: files.write(file), lambda: Files().check(fix)):
        with pytest.raises(CannotEdit, match="changed since it was read"):
            refused()
    assert path.read_text() == "a = 1  # saved meanwhile\n"


def test_a_script_is_repaired(project, capfd):
    project.write(
        "train.py",
        """\
        import torch
        model = torch.nn.Linear(3, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        while True:
            loss = -model(torch.randn(5, 3)).softmax(-1).log()[:, 0].mean()
            loss.backward()
            optimizer.step()
        """,
    )
    assert main(["run", "--steps", "3", "--fix", "train.py"]) == 0
    assert "loss = -model(torch.randn(5, 3)).log_softmax(-1)[:, 0].mean()\n" in Path("train.py").read_text()
    assert "the first 3 losses" in capfd.readouterr().err
