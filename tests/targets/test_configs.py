import re
from dataclasses import asdict
from pathlib import Path

import pytest

from fxlint.config import Options
from fxlint.errors import TargetError
from fxlint.linter import lint
from fxlint.targets.address import locate
from fxlint.targets.failure import NeedsArguments
from fxlint.targets.loader import open_target
from fxlint.targets.request import InitRequest, InputRequest

SOURCE = """
from dataclasses import dataclass
from typing import Optional
from torch import nn

@dataclass
class NetConfig:
    depth: int = 12
    width: int = 8

@dataclass(frozen=True)
class Sizes:
    rows: int
    inner: Optional[NetConfig] = None

class Net(nn.Module):
    def __init__(self, {parameter}):
        super().__init__()
        self.given = {name}

    def forward(self): ...
"""
SECOND = "@dataclass\nclass TrainArgs: ...\n"
REFUSES = "Net.__setattr__ = lambda *_: 1 / 0\n"  # No guess can then be built.
HELPER = "def get_init_inputs(): return [NetConfig(width=3)]\n"


@pytest.fixture(autouse=True)
def _in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def given(parameter, init, extra="", head=""):
    name = re.match(r"\w+", parameter)[0]
    Path("net.py").write_text(head + SOURCE.format(parameter=parameter, name=name) + extra)
    with open_target(locate("net.py:Net"), InputRequest(), InitRequest(init)) as program:
        return program.function.given


@pytest.mark.parametrize("head", ["", "from __future__ import annotations"])
@pytest.mark.parametrize(
    ("parameter", "init", "extra", "expected"),
    [
        ("config", {"config.depth": 2}, "", {"depth": 2, "width": 8}),
        ("config", {"config": {}}, "", {"depth": 12, "width": 8}),
        ("c", {"c": {"depth": 2}}, "", {"depth": 2, "width": 8}),
        ("c", {"c.width": 1, "c": {"depth": 2}}, "", {"depth": 2, "width": 1}),
        ("c: NetConfig", {"c": {}}, SECOND, {"depth": 12, "width": 8}),
        ("c: 'NetConfig | None' = None", {"c.depth": 2}, SECOND, {"depth": 2, "width": 8}),
        ("c=NetConfig(width=3)", {"c.depth": 2}, SECOND, {"depth": 2, "width": 3}),
        ("c", {"c.depth": 2}, HELPER, {"depth": 2, "width": 3}),
        ("c: Sizes", {"c.rows": 1, "c.inner.depth": 2}, "", {"rows": 1, "inner": {"depth": 2, "width": 8}}),
    ],
)
def test_config_is_built(parameter, init, extra, expected, head):
    assert asdict(given(parameter, init, extra, head)) == expected


@pytest.mark.parametrize(
    ("parameter", "init"),
    [
        ("weights", {"weights": {"a": 1}}),
        ("config: dict[str, int]", {"config": {"a": 1}}),
        ("config: dict", {"config.a": 1}),
    ],
)
def test_dict_stays_a_dict(parameter, init):
    assert given(parameter, init) == {"a": 1}


@pytest.mark.parametrize(
    ("parameter", "init", "extra", "message"),
    [
        ("config, n", {}, REFUSES, '--init "config={}" --init n=VALUE'),
        ("config, n", {}, REFUSES, "note: {} is `NetConfig` with its defaults"),
        ("config", {}, SECOND + REFUSES, "def build():\n          return Net(config=...)"),
        ("width", {}, REFUSES, "add --init width=VALUE"),
        ("c: Sizes", {}, REFUSES, "add --init c.rows=VALUE"),
        ("c: Sizes", {}, REFUSES, "return Net(c=Sizes(rows=...))"),
        ("c: Sizes", {"c": {}}, "", "`Sizes` needs `rows`"),
        ("config", {"config.depht": 2}, "", "`NetConfig` has no parameter `depht`; did you mean `depth`?"),
        ("config", {"depth": 2}, "", "write --init config.depth=VALUE"),
        ("config", {"config.depth": 2}, SECOND, "cannot tell which class to build for `config`"),
        ("config: 'Unknown'", {"config.depth": 2}, "", "cannot tell which class"),
        ("config", {"config": 1, "config.depth": 2}, "", "is not a dict"),
        ("config=1", {"config.depth": 2}, "", "cannot set a field of `config`"),
    ],
)
def test_error_says_how_to_give_the_config(parameter, init, extra, message):
    with pytest.raises(TargetError, match=re.escape(message)):
        given(parameter, init, extra)


def test_a_config_with_defaults_needs_no_flag():
    assert asdict(given("config", {})) == {"depth": 12, "width": 8}
    with open_target(locate("net.py:Net"), InputRequest()) as program:
        assert "the defaults of `NetConfig` for `config`" in lint(program, Options()).assumptions


def test_defaults_that_are_placeholders():
    broken = "Net.__init__ = lambda self, config: nn.Embedding(config.width - 9, 1)"
    with pytest.raises(
        NeedsArguments, match=r"(?s)raised RuntimeError.*set a field as in --init config.depth"
    ):
        given("config", {}, broken)
