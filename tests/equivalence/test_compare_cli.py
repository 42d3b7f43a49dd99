"""`fxlint compare`."""

import json
from pathlib import Path

import pytest

from fxlint.cli.main import main
from tests.files import ROOT

EXAMPLE = ROOT / "examples" / "two_attentions.py"

MODEL = """
import torch
from helpers import SLOPE

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, 4)

    def forward(self, x):
        print("chatter")
        return torch.nn.functional.leaky_relu(self.linear(x), SLOPE)
"""
HELPERS = """
def get_init_inputs():
    return [8]

def get_inputs():
    return [torch.randn(3, 8)]
"""


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main(["compare", *map(str, words)])
        return status, *capfd.readouterr()

    return run


def version(directory, slope, text=MODEL):
    Path(directory).mkdir()
    Path(directory, "model.py").write_text(text)
    Path(directory, "helpers.py").write_text(f"SLOPE = {slope}")
    return f"{directory}/model.py:Model"


def test_the_example_is_equivalent(run):
    status, out, _ = run(f"{EXAMPLE}:manual", f"{EXAMPLE}:fused", "--format", "json")
    result = json.loads(out)
    assert (status, result["equivalent"], result["status"], result["warnings"]) == (0, True, "complete", [])
    assert all(1e-7 < target["error"] < 1e-6 for target in result["targets"])
    assert "weights @ v" in EXAMPLE.read_text().splitlines()[result["targets"][0]["line"] - 1]
    assert result["gap"] < result["atol"] + result["rtol"] / 2 < 1e-5
    assert result["edge_inputs"] > 0


def test_a_wrong_scale_is_different_in_float16(run):
    status, out, _ = run(f"{EXAMPLE}:misscaled", f"{EXAMPLE}:fused", "--dtype", "fp16")
    assert status == 1
    assert out.startswith("different: on the example, the output differs by up to")
    assert "assert_close" not in out


def test_two_versions_of_one_file_keep_their_own_siblings_and_share_its_inputs(run):
    status, out, _ = run(version("old", 0.01), version("new", 0.02, MODEL + HELPERS))
    assert status == 1
    assert "`old/model.py:Model` gives" in out
    assert "chatter" not in out


def test_inputs_are_inferred_and_init_reaches_both(run):
    status, out, _ = run(version("old", 0.01), version("new", 0.01), "--init", "width=6", "--no-edges")
    assert status == 0
    assert "inferred: --input" in out
    assert "torch.testing.assert_close(actual, expected, rtol=" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"{EXAMPLE}:manual"], "name two targets"),
        ([f"{EXAMPLE}:manual", "absent.py:f"], "there is no file `absent.py`"),
        ([f"{EXAMPLE}:manual", f"{EXAMPLE}:fuse"], "did you mean `fused`"),
        ([f"{EXAMPLE}:manual", f"{EXAMPLE}:fused", "--init", "width=3"], "--init applies to neither"),
    ],
)
def test_what_cannot_be_handled_exits_with_2(run, words, message):
    status, out, err = run(*words)
    assert (status, out) == (2, "")
    assert message in err


def test_a_failure_is_in_the_json(run):
    status, out, _ = run(f"{EXAMPLE}:manual", "absent.py:f", "--format", "json")
    result = json.loads(out)
    assert (status, result["status"], result["equivalent"]) == (2, "failed", None)
