"""`pytest --fxlint`, in a project of its own."""

import json
import subprocess
import sys
from pathlib import Path

from tests.projects import scratch_project  # noqa: F401

LIBRARY = """\
import torch
from torch import nn
calls = []
def mean(x, mask):
    calls.append(1)
    if mask.dim() != 1:
        raise ValueError("one axis")
    return (x * mask).sum() / mask.sum()
def _root(x):
    return x.sqrt()
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 2), nn.Dropout())
def length(x):
    return _root(x * x + 1)
def dump(x, path):
    torch.save(x, path)
def label(name):
    return name.upper()
"""
TESTS = """\
import pytest, torch
from m import Net, calls, dump, label, length, mean
def helper(x):
    return x / x.relu().sum()
def test_refuses():
    with pytest.raises(ValueError):
        mean(torch.ones(3), torch.ones(3, 3))
@pytest.mark.parametrize("size", [3, 4])
def test_mean(size):
    calls.clear()
    assert mean(torch.ones(size), torch.ones(size, dtype=torch.bool)) == 1
    assert calls == [1]
def test_others(tmp_path):
    torch.manual_seed(0)
    first = Net()(torch.ones(5, 3))
    torch.manual_seed(0)
    assert torch.equal(first, Net()(torch.ones(5, 3)))
    with torch.inference_mode():
        length(helper(torch.ones(2)))
    dump(first, tmp_path / label("x"))
"""


def pytest_run(*flags):
    run = subprocess.run([sys.executable, "-m", "pytest", "-q", *flags], capture_output=True, text=True)
    return run.returncode, run.stdout


def test_findings_fail_a_run_whose_tests_pass(project):
    project.write("m.py", LIBRARY)
    project.write("test_m.py", TESTS)
    status, out = pytest_run("--fxlint", "--fxlint-output=out.json")
    assert (status, out.count("warning["), "4 passed" in out) == (1, 1, True), out
    assert "= called by: test_m.py::test_mean[3]\n" in out
    assert json.loads(Path("out.json").read_text())["coverage"] == {
        "analysed": ["m.py:Net", "m.py:_root", "m.py:length", "m.py:mean"],
        "skipped": [{"target": "m.py:dump", "reason": "it writes a file"}],
    }
    project.check("m.py:mean", "--write-baseline", "accepted.json")
    project.configure('baseline = "accepted.json"')
    status, out = pytest_run("--fxlint", "-n", "2")
    assert (status, out.count("m.py:mean: no new warnings, 1 in the baseline")) == (0, 1), out


def test_it_is_inert_unless_asked_for(project):
    project.write(
        "test_m.py", "import sys\ndef test(): assert not {'torch', 'fxlint.testing'} & set(sys.modules)"
    )
    status, out = pytest_run()
    assert (status, "fxlint" in out) == (0, False), out
