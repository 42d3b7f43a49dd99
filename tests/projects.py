"""A scratch project, and the command line run in it."""

import json
import textwrap
from pathlib import Path

import pytest

from fxlint.cli.main import main

X = ("--input", "x=float32[4,3]")
MODEL = """\
import torch

def unit(x):
    x = x.relu()
    return x / x.sum()

def safe(x):
    return x.tanh()

def get_inputs():
    return [torch.randn(4, 3)]
"""


class Scratch:
    def __init__(self, capfd):
        self._capfd = capfd

    def write(self, name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text), encoding="utf-8")

    def configure(self, text):
        self.write("pyproject.toml", "[tool.fxlint]\n" + textwrap.dedent(text))

    def check(self, *argv):
        """The exit status, standard output and standard error."""
        return main(["check", *argv]), *self._capfd.readouterr()

    def entries(self, *argv):
        _, out, err = self.check(*argv, "--format", "json")
        assert out, err
        return json.loads(out)["targets"]

    def shown(self, *argv):
        """The rule and line of each warning and error."""
        entries = self.entries(*argv)
        assert all(entry["status"] != "failed" for entry in entries), entries
        findings = (finding for entry in entries for finding in entry["findings"])
        return [(each["rule"], each["line"]) for each in findings if each["severity"] != "note"]


@pytest.fixture(name="project")
def scratch_project(tmp_path, monkeypatch, capfd):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("FXLINT_DEBUG", raising=False)
    scratch = Scratch(capfd)
    scratch.write("m.py", MODEL)
    return scratch
