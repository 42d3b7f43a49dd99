"""The whole report, notes included, for each case, example and healthy architecture.

`make snapshots` rewrites them. Read the diff: each changed line is one that users will see.
"""

import inspect
import os
import re
import runpy
import shlex
import sysconfig
from dataclasses import replace

import pytest
import torch

import fxlint
from fxlint.cli.main import main
from tests.files import ROOT
from tests.test_cases import check, each_case

SNAPSHOTS = ROOT / "tests" / "snapshots"
PINNED = re.search(r"^torch==(.*)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
EXAMPLES = {
    path.stem: commands
    for path in sorted(ROOT.glob("examples/*.py"))
    if (commands := re.findall(r"^ +fxlint (check .*)", path.read_text().replace("\\\\\n", ""), re.MULTILINE))
}
ZOO = runpy.run_path(str(ROOT / "benchmarks" / "zoo.py"))
ARCHITECTURES = [name for name, each in ZOO.items() if inspect.isfunction(each) and not name.startswith("_")]

pytestmark = pytest.mark.skipif(
    torch.__version__.partition("+")[0] != PINNED, reason="another release of torch records other ops"
)


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.chdir(ROOT)
    # Compiling anything turns these checks off for good.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


def assert_matches(name, text):
    libraries = sysconfig.get_path("purelib")
    text = text.replace(f"{libraries}/", "").replace(f"{os.path.relpath(libraries)}/", "").strip() + "\n"
    file = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    assert text == file.read_text(encoding="utf-8")


@each_case
def test_a_case_and_its_repair(case):
    reports = (replace(check(case, name), target=name, strict=True) for name in ("Model", "Fixed"))
    assert_matches(f"cases/{case.stem}", "\n\n".join(map(str, reports)))


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_commands_of_an_example(name, capfd):
    for command in EXAMPLES[name]:
        assert main([*shlex.split(command, comments=True), "--strict"]) in (0, 1)
        print()
    assert_matches(f"examples/{name}", capfd.readouterr().out)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_healthy_architecture(name):
    torch.manual_seed(0)
    model, inputs = ZOO[name]()
    assert_matches(f"zoo/{name}", str(fxlint.check(model, inputs, strict=True)))
