"""`fxlint check .`: what it covers, what it must not touch, and what it remembers."""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxlint.cli import execution
from fxlint.cli.cache import DIRECTORY
from tests.projects import scratch_project  # noqa: F401

PACKAGE = {
    "pkg/__init__.py": "from .layers import Head, Pool\nfrom .limits import EPS\nfrom .maths import unit\n",
    "pkg/limits.py": "EPS = 0\n",
    "pkg/maths.py": """\
        import torch
        from pkg import limits
        def _total(x):
            return x.sum() + limits.EPS
        def unit(x):
            x = x.relu()
            return x / _total(x)
    """,
    "pkg/layers.py": """\
        from torch import nn
        from .maths import unit
        class Base(nn.Module):
            def forward(self, x):
                raise NotImplementedError
        class Pool(Base):
            def __init__(self, dim, heads):
                super().__init__()
                self.layer = nn.Linear(dim, heads)
            def forward(self, x):
                return unit(self.layer(x))
        class Head(nn.Tanh):
            def __init__(self, tokenizer):
                super().__init__()
    """,
    "pkg/plain.py": "import torch\ndef squash(x):\n    return torch.tanh(x)\n",
    "pkg/nothing.py": "raise SystemExit('never imported')\n",
    "tests/test_pool.py": "import torch\ndef helper(x): return x.log()\n",
}


@pytest.fixture
def repository(project):
    Path("m.py").unlink()
    for name, text in PACKAGE.items():
        project.write(name, text)
    return project


@pytest.fixture
def rerun(monkeypatch):
    """The targets that were not in the cache."""
    labels, surveyed = [], execution._surveyed

    def noting(jobs, pool):
        labels.extend(job.label.partition(":")[2] for job in jobs)
        return surveyed(jobs, pool)

    monkeypatch.setattr(execution, "_surveyed", noting)
    return labels


def document(project, *argv):
    status, out, err = project.check(*argv, "--format", "json")
    assert status in (0, 1), err
    return json.loads(out)


def tree():
    return {each: each.is_file() and each.read_bytes() for each in Path().rglob("*")}


def test_a_repository(repository):
    status, out, err = repository.check(".")
    assert (status, err, out.count("warning[")) == (1, "", 1)
    assert "= also through: pkg/layers.py:Pool\n" in out
    assert "analysed 4 of 5 classes and functions; 1 skipped\n" in out
    assert document(repository, ".")["coverage"] == {
        "analysed": ["pkg/layers.py:Pool", "pkg/maths.py:_total", "pkg/maths.py:unit", "pkg/plain.py:squash"],
        "skipped": [{"target": "pkg/layers.py:Head", "reason": "constructing `Head` needs `tokenizer`"}],
    }
    assert repository.check(".", "--format", "concise")[1].count("warning[") == 1
    # The flags that it prints repeat the check.
    flags = shlex.split(out.partition("pkg/layers.py:Pool: 1 warning")[2].splitlines()[1])[1:]
    (entry,) = repository.entries("pkg/layers.py:Pool", *flags)
    assert (flags[:2], entry["inferred"], entry["inferred_init"]) == (["--init", "dim=32"], [], [])
    assert [each["line"] for each in entry["findings"] if each["severity"] == "warning"] == [7]


def test_skipped_targets_fail_only_a_strict_run(repository):
    repository.write("pkg/broken.py", "import torch\ndef f(:\n")
    repository.write("extra.py", "import torch, absent\ndef f(x): return x.relu()\n")
    repository.write(
        "many.py", "import torch\n" + "".join(f"def f{n}(x): return x.relu()\n" for n in range(4))
    )
    status, out, _ = repository.check(".", "--ignore", "div-by-zero")
    assert status == 0
    assert "     1  its file needs the module `absent`: extra.py:f\n" in out
    assert "     1  the file cannot be parsed: pkg/broken.py\n" in out
    assert "many.py" not in out
    status, out, _ = repository.check("extra.py", "--strict")
    assert status == 2
    assert repository.check("ex*.py", "--strict")[0] == 1


@pytest.mark.parametrize(
    ("argv", "settings"),
    [
        (["pkg/p*.py"], ""),
        (["pkg.plain"], ""),
        (["pkg", "--exclude", "layers.py"], 'exclude = ["pkg/maths.py"]'),
        ([], 'targets = ["pkg/p*.py"]'),
        ([], 'targets = ["pkg"]\nexclude = ["layers.py", "maths.py"]'),
    ],
)
def test_ways_to_name_files(repository, argv, settings):
    repository.configure(settings)
    assert document(repository, *argv)["coverage"] == {"analysed": ["pkg/plain.py:squash"], "skipped": []}


def test_nothing_to_lint_is_no_error(repository):
    assert repository.check("pkg/nothing.py") == (0, "", "no module class or function of tensors was found\n")
    assert repository.check("pkg/z*.py")[0] == 2


def test_project_wide_arguments_go_to_those_who_take_them(repository):
    repository.configure('init = { dim = 6, depth = 1 }\ninputs = ["x=float32[5,6]", "y=int64[5]"]')
    pool, head = repository.entries("pkg/layers.py")
    assert (pool["inferred_init"], pool["inferred"], head["status"]) == (["heads=4"], [], "partial")
    status, _, err = repository.check("pkg/plain.py", "--init", "dmi=3")
    assert (status, "--init gives `dmi`" in err) == (2, True)


def test_the_settings_own_targets_are_part_of_the_project(repository):
    repository.configure('targets = ["tests/test_pool.py:helper"]\nexclude = ["pkg"]')
    assert [each["target"] for each in repository.entries(".")] == ["tests/test_pool.py:helper"]


EFFECTS = """\
import os, pathlib, shutil, socket, subprocess, torch
from torch import save
os.makedirs("logs")
def saves(x: torch.Tensor): save(x, "weights.pt")
def scripts(x: torch.Tensor): torch.jit.trace(torch.nn.Tanh(), x).save("weights.pt")
def writes(x: torch.Tensor): pathlib.Path("weights.pt").write_text("")
def hides(x: torch.Tensor):
    try:
        open("new.txt", "a")
    except BaseException:
        return x
def deletes(x: torch.Tensor): shutil.rmtree("data")
def moves(x: torch.Tensor): os.replace("weights.pt", "old.pt")
def starts(x: torch.Tensor): subprocess.run(["touch", "started"])
def connects(x: torch.Tensor): socket.create_connection(("127.0.0.1", {port}))
def reads(x: torch.Tensor): return x * len(pathlib.Path("weights.pt").read_text())
"""
TRAINING = """\
import torch
from torch import nn
WIDTH = int("4")
class Net(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 1)
model = Net()
while True:
    model(torch.ones(WIDTH)).backward()
    torch.save(model.state_dict(), "weights.pt")
"""


def test_a_sweep_changes_nothing(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        project.write("m.py", EFFECTS.format(port=server.getsockname()[1]))
        project.write("train.py", TRAINING)
        project.write("user.py", "import torch\nfrom train import Net\ndef f(x): return Net()(x.relu())\n")
        project.write("weights.pt", "trained")
        project.write("data/rows.csv", "1")
        before = tree()
        coverage = document(project, ".", "--no-cache")["coverage"]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert tree() == before
    assert coverage["analysed"] == ["m.py:reads", "train.py:Net", "user.py:f"]
    reasons = {each["target"][5:]: each["reason"].partition(",")[0] for each in coverage["skipped"]}
    assert ("writes a file" if hasattr(torch.jit, "trace") else "has no attribute") in reasons.pop("scripts")
    assert reasons == {
        **dict.fromkeys(["saves", "writes", "hides", "moves"], "it writes a file"),
        "deletes": "it deletes a file",
        "starts": "it starts a process",
        "connects": "it opens a connection",
    }


def test_only_what_ran_through_an_edit_is_checked_again(repository, rerun):
    def again(*flags):
        rerun.clear()
        return repository.shown(".", *flags), sorted(rerun)

    everything = ["Base", "Head", "Pool", "squash", "unit"]
    assert again() == ([("div-by-zero", 7)] * 2, everything)
    assert again() == ([("div-by-zero", 7)] * 2, [])
    repository.write("pkg/plain.py", "import torch\ndef squash(x):\n    return torch.sin(x)\n")
    assert again()[1] == ["squash"]
    repository.write("pkg/limits.py", "EPS = 1\n")
    assert again() == ([], ["Base", "Head", "Pool", "unit"])
    repository.write("pkg/patch.py", "from pkg import limits\nlimits.EPS = 2\n")
    assert "unit" in again()[1]
    assert again("--scale", "5")[1] == everything


def test_what_a_target_reads_or_looks_up_counts(project):
    project.write("rules.py", "def floor(): return float(open('floor.txt').read())\n")
    project.write("floor.txt", "1")
    source = "import importlib\ndef f(x): return x / (x.relu() + importlib.import_module('rules').floor())\n"
    project.write("m.py", source)
    assert project.shown(".") == []
    project.write("floor.txt", "0")
    assert project.shown(".") == [("div-by-zero", 2)]
    project.write("rules.py", "def floor(): return 2\n")
    assert project.shown(".") == []


def test_a_damaged_or_foreign_cache_is_ignored(project, rerun, monkeypatch):
    expected = project.check(".")
    entries = [each for each in Path(DIRECTORY).iterdir() if len(each.name) == 64]
    for entry, other in zip(entries, [b"", *(each.read_bytes() for each in entries)], strict=False):
        entry.write_bytes(other)
    assert (project.check("."), len(rerun)) == (expected, 4)
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("moved")))
    assert (project.check("."), len(rerun)) == (expected, 6)


def test_runs_share_a_cache_that_spares_them_torch(project):
    code = "import sys; from fxlint.cli.main import main; main(['check', '.']); print('torch' in sys.modules)"
    runs = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) for _ in range(2)
    ]
    first, _ = (each.communicate()[0] for each in runs)
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert (last.rsplit(maxsplit=1), "warning[" in last) == ([first.rsplit(maxsplit=1)[0], "False"], True)
    assert Path(DIRECTORY, ".gitignore").read_text().splitlines()[-1] == "*"
