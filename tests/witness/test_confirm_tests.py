"""`--write-tests`: each test that it writes fails today, and passes once the code is repaired."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fxlint.cli.main import main
from tests.files import CASES

ONE_OF_EACH_KIND = (
    "core_scatter_mean_any_index",
    "core_search_nan_to_index",
    "core_voxel_key_int64",
    "diffusion_timestep_through_bf16",
    "set_norm_epsilon_outside_the_root",
    "nucleus_filter_guard_on_batch_axis",
    "ppo_last_minibatch_has_one_sample",
    "relative_attention_bias_never_initialised",
    "rms_norm_square_in_half",
    "top1_gate_softmax_of_one",
)
FORMS = """
from dataclasses import dataclass
import torch
from torch import nn
from .parts import count

@dataclass
class Config:
    width: int = 3

class Net(nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        self.layer = nn.Linear(config.width, 1)

    def forward(self, batch):
        return {"loss": self.layer(batch["x"]).sum() / count(batch["mask"])}

def get_inputs():
    return [{"x": torch.randn(4, 3), "mask": torch.ones(4, dtype=torch.bool)}]

def factory():
    return Net(Config()), get_inputs()

instance = Net(Config())

def function(batch):
    return instance(batch)["loss"]
"""
WITHOUT_FXLINT = "import sys, pytest; sys.modules['fxlint'] = None; sys.exit(pytest.main(sys.argv[1:]))"


def outcomes(directory):
    command = [
        sys.executable,
        "-B",
        "-c",
        WITHOUT_FXLINT,
        "-q",
        "-rA",
        "--tb=no",
        "-p",
        "no:cacheprovider",
        "-pno:fxlint",  # Where fxlint is not installed, nor is its plugin.
        directory,
    ]
    output = subprocess.run(command, capture_output=True, text=True, cwd=directory).stdout
    return re.findall(r"^(PASSED|FAILED|ERROR) ", output, re.MULTILINE)


def test_each_written_test_fails_and_then_passes(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    files = [tmp_path / f"{stem}.py" for stem in ONE_OF_EACH_KIND]
    for file in files:
        file.write_text((CASES / file.name).read_text())
    (package := tmp_path / "lib").mkdir()
    (package / "__init__.py").touch()
    (package / "net.py").write_text(FORMS)
    (package / "parts.py").write_text("def count(mask):\n    return mask.sum()\n")
    targets = [f"{file.name}:Model" for file in files]
    targets += ["lib/net.py:Net", "lib/net.py:factory", "lib.net:instance", "lib/net.py:function"]

    flags = ["--write-tests", "found", "--confirm-seconds", "60", "--format", "json", "--jobs", "1"]
    assert main(["check", *targets, *flags]) == 1
    for entry in json.loads(capfd.readouterr().out)["targets"]:
        (finding, *_) = [each for each in entry["findings"] if each["severity"] != "note"]
        assert (finding["confirmed"], finding["severity"]) == (True, "error")
        assert finding["failure"].startswith("fails ")
        assert "is a test that fails" in finding["notes"][-1]
    count = len(targets) + 1  # One of the programs leaves two tensors unwritten.
    assert outcomes(tmp_path / "found") == ["FAILED"] * count

    for file in files:
        file.write_text(file.read_text() + "\nModel = Fixed\n")
    (package / "parts.py").write_text("def count(mask):\n    return mask.sum().clamp(min=1)\n")
    assert outcomes(tmp_path / "found") == ["PASSED"] * count


def test_a_test_that_is_there_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mean.py").write_text("def mean(x, mask):\n    return x.sum() / mask.sum()\n")
    command = [
        "check",
        "mean.py:mean",
        "--input",
        "x=float32[4]",
        "--input",
        "mask=bool[4]",
        "--write-tests",
        ".",
    ]
    test = Path("test_mean_mean_div_by_zero.py")
    for _ in range(2):
        main(command)
    assert list(Path().glob("test_*")) == [test]
    test.write_text("# mine")
    main(command)
    assert test.read_text() == "# mine"
    assert Path("test_mean_mean_div_by_zero_2.py").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--write-tests", __file__], "is not a directory"),
        (["--write-tests", "found", "--no-confirm"], "needs the failing inputs"),
        (["--confirm", "--confirm-seconds", "0"], "must be a positive"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, message, capfd):
    assert main(["check", f"{CASES / ONE_OF_EACH_KIND[0]}.py:Model", *flags]) == 2
    assert message in capfd.readouterr().err
