"""The tested range of torch, and the notice about a newer release."""

import importlib.metadata
import json
import logging
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import fxlint
from fxlint import releases
from fxlint.cli.main import main
from tests.files import ROOT
from tests.projects import MODEL, scratch_project  # noqa: F401

MAJOR, MINOR = releases.NEWEST
NEWER = f"{MAJOR}.{MINOR + 1}.0"
OWN_VERSION = releases._torch_version


@pytest.fixture
def install(monkeypatch):
    """Be a new process that has this release of torch."""

    def install(version):
        monkeypatch.setattr(releases, "_has_looked", False)
        monkeypatch.setattr(releases, "_torch_version", lambda: version)

    return install


def test_the_package_asks_for_the_oldest_tested_release_and_refuses_no_newer_one():
    text = (ROOT / "pyproject.toml").read_text()
    assert re.findall(r'"torch([<>=!~][^"]*)"', text) == [">={}.{}".format(*releases.OLDEST)]


@pytest.mark.parametrize(
    ("version", "is_newer"),
    [
        (f"{MAJOR}.{MINOR}.0", False),
        (f"{MAJOR}.{MINOR}.12+cu130", False),
        (f"{MAJOR}.9.1", False),
        (NEWER, True),
        (f"{NEWER}a0+git0abc123", True),
        (f"{NEWER}.dev20270101+cpu", True),
        (f"{MAJOR}.100.0", True),
        (f"{MAJOR + 1}.0.0", True),
        ("", False),
        ("Unknown", False),
    ],
)
def test_which_releases_get_a_notice(install, version, is_newer):
    install(version)
    notice = releases.take_notice()
    assert (notice is not None) == is_newer
    assert not is_newer or (f"torch {version} " in notice and "\n" not in notice)
    assert releases.take_notice() is None


def test_the_version_is_that_of_the_imported_torch_or_else_of_the_installed_one(monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    assert OWN_VERSION() == str(torch.__version__)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        assert OWN_VERSION() == importlib.metadata.version("torch")
        patch.setattr(importlib.metadata, "version", missing)
        assert OWN_VERSION() == ""
        assert "torch" not in sys.modules


def watched(x):
    with fxlint.watch():
        x.tanh().sum()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    "use",
    [
        lambda x: fxlint.check(torch.tanh, (x,)),
        lambda x: fxlint.compare(torch.tanh, torch.tanh, (x,)),
        lambda x: torch.compile(lambda y: y.tanh(), backend="fxlint")(x),
        lambda x: fxlint.guard(lambda y: y.tanh(), inductor=False)(x),
        watched,
    ],
    ids=["check", "compare", "backend", "guard", "watch"],
)
def test_python_logs_it_once_and_warns_of_nothing(install, caplog, use):
    install(NEWER)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        use(torch.ones(2))
        use(torch.ones(2))
    assert not [each for each in caught if NEWER in str(each.message)]
    told = [(each.name, each.levelno) for each in caplog.records if NEWER in each.getMessage()]
    assert told == [("fxlint", logging.WARNING)]


def test_explain_says_nothing_of_it(install, capfd):
    install(NEWER)
    assert main(["explain"]) == 0
    assert capfd.readouterr().err == ""


SCRIPT = """\
import torch, fxlint
fxlint.check(torch.tanh, (torch.ones(2),))
torch.ones(2, requires_grad=True).tanh().sum().backward()
"""


@pytest.mark.parametrize("command", ["check m.py:safe n.py:safe --jobs 2", "run --format json train.py"])
def test_a_command_says_it_once_and_succeeds(project, monkeypatch, command):
    project.write("n.py", MODEL)
    project.write("train.py", SCRIPT)
    # Every process of the command takes this torch for an untested one.
    project.write("site/sitecustomize.py", "from fxlint import releases\nreleases.NEWEST = (2, 0)\n")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    monkeypatch.setenv("FXLINT_DEBUG", "1")  # Or what the workers print would be dropped.
    argv = [sys.executable, "-W", "error", "-m", "fxlint", *command.split()]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("note: fxlint is tested with torch ")
    assert (done.stdout + done.stderr).count("is tested with") == 1
    assert "json" not in command or json.loads(done.stdout)["targets"]
