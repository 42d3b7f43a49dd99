"""Files as people keep them."""

import sys
import textwrap
from pathlib import Path

import pytest

from fxlint.config import Options
from fxlint.errors import TargetError
from fxlint.linter import lint
from fxlint.targets.address import locate
from fxlint.targets.failure import NothingToCheck
from fxlint.targets.loader import open_target
from fxlint.targets.request import Dialect, make_request

MODEL = """\
from torch import nn
{imports}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, 2)

    def forward(self, x):
        größe = self.layer(x).relu(); return {{"y": [1 / größe]}}
"""


@pytest.fixture(autouse=True)
def _in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, source=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(source), encoding="utf-8")


def opened(target, *specs, **settings):
    return open_target(locate(target), make_request(specs, Options(), Dialect.COMMAND_LINE), **settings)


def check(target):
    with opened(target) as program:
        return program.inferred, [
            (each.rule, each.line, each.column) for each in lint(program, Options()).shown
        ]


FOUND = (("x=float32[2,7]",), [("div-by-zero", 10, 53)])


@pytest.mark.parametrize(
    ("model", "imports", "sizes", "others"),
    [
        ("a/m.py", "sizes", "a/sizes.py", []),
        ("a/m.py", ".sizes", "a/sizes.py", []),
        ("a/b/m.py", "..sizes", "a/sizes.py", []),
        ("a/b/m.py", "..sizes", "a/sizes.py", ["a/b/__init__.py"]),
        ("a/b/m.py", "..sizes", "a/sizes.py", ["a/__init__.py"]),
        ("mes modèles/réseau 2.py", ".sizes", "mes modèles/sizes.py", ["mes modèles/__init__.py"]),
        ("a/1-net.py", ".", "a/__init__.py", []),
        ("a/net.v2.py", ".sizes", "a/sizes.py", ["a/__init__.py"]),
        ("p/src/lib/m.py", "lib.sizes", "p/src/lib/sizes.py", ["p/src/lib/__init__.py"]),
        ("p/src/lib/nets/m.py", "lib.sizes", "p/src/lib/sizes.py", []),
        ("p/src/lib/m.py", "src.lib.sizes", "p/src/lib/sizes.py", []),
        ("p/scripts/m.py", "lib.sizes", "p/src/lib/sizes.py", ["p/pyproject.toml"]),
        ("p/models/m.py", "utils.sizes", "p/utils/sizes.py", ["p/requirements.txt"]),
    ],
)
def test_layouts(model, imports, sizes, others):
    for name in others:
        write(name)
    write(sizes, "WIDTH = 7")
    write(model, MODEL.format(imports=f"from {imports} import WIDTH"))
    assert check(f"{model}:Model") == FOUND
    assert not [name for name in sys.modules if name.startswith(("_fxlint_target", "lib.", "utils."))]


def test_module_in_a_src_directory():
    write("src/lib/nets.py", MODEL.format(imports="WIDTH = 7"))
    assert check("lib.nets:Model") == FOUND


@pytest.mark.parametrize(
    ("encoding", "newline", "comment"),
    [("utf-8-sig", "\n", ""), ("utf-8-sig", "\r\n", ""), ("latin-1", "\r\n", "# coding: latin-1")],
)
def test_encodings(encoding, newline, comment):
    source = MODEL.format(imports="from torch import nn; WIDTH = 7").replace(
        "from torch import nn", comment, 1
    )
    Path("m.py").write_bytes(source.replace("\n", newline).encode(encoding))
    assert check("m.py:Model") == FOUND


def test_lazy_layers():
    layers = "nn.Sequential(nn.Linear(7, 3), nn.LazyBatchNorm1d(), nn.LazyLinear(2))"
    write("m.py", MODEL.format(imports="").replace("nn.Linear(WIDTH, 2)", layers))
    assert check("m.py:Model") == FOUND


def test_script_that_needs_arguments():
    write(
        "m.py",
        "import argparse\ncli = argparse.ArgumentParser()\ncli.add_argument('data')\ncli.parse_args()",
    )
    with pytest.raises(TargetError, match=r"importing `m.py` parses the command line") as caught:
        check("m.py:Model")
    assert caught.value.location.line == 4


def test_large_input_takes_no_memory():
    write("m.py", "def f(x): return x")
    with opened("m.py:f", "x=float32[100000,100000] in 0..1") as program:
        assert program.args[0].shape == (100000, 100000)


SEVERAL = """
import torch
from torch import nn
from torch.nn import Linear

class Base(nn.Module):
    pass

class Block(nn.Module):
    def __init__(self, width, scale):
        super().__init__()
        self.layer = Linear(width, width)
    def forward(self, x):
        return self.layer(x)

class Unused(Block):
    def forward(self, x):
        return x

class Critic(Base):
    def __init__(self):
        super().__init__()
        self.layer = Linear(9, 1)
    def forward(self, x):
        return self.layer(x)

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.block, self.unused = Block(width, 1), Unused(width, 1)
    def forward(self, x):
        return self.block(x)

Alias = Model

def get_init_inputs():
    return [4]

def get_inputs():
    return [torch.ones(3, 4)]
"""


def test_helpers_of_a_file_serve_the_classes_that_they_fit():
    write("m.py", SEVERAL)
    with opened("m.py:Model", is_discovered=True) as program:
        reached = {name for _, name in lint(program, Options()).reached}
    assert (program.inferred, reached) == ((), {"Block", "Linear", "Model"})
    with opened("m.py:Critic", is_discovered=True) as program:
        assert program.inferred == ("x=float32[2,9]",)
    with opened("m.py:Block", is_discovered=True) as program:
        assert program.inferred_init == ("width=32", "scale=1")
    with pytest.raises(NothingToCheck), opened("m.py:Base", is_discovered=True):
        pass


def test_training_step_stands_in_for_a_missing_forward():
    source = MODEL.format(imports="WIDTH = 7").replace(
        "forward(self, x)", "training_step(self, x, batch_idx)"
    )
    write("m.py", source)
    assert check("m.py:Model") == (("x=float32[2,7]", "batch_idx=0"), FOUND[1])
