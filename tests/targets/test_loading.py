import os
import random
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from fxlint.config import Options
from fxlint.errors import TargetError
from fxlint.targets.address import locate
from fxlint.targets.loader import open_target
from fxlint.targets.request import Dialect, InitRequest, make_request
from fxlint.torch_compat.dispatch import storage_id

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width, bias=True):
        super().__init__()
        self.layer = nn.Linear(width, 2, bias=bias)

    def forward(self, x, mask=None):
        return self.layer(x)

class Plain(nn.Module):
    def forward(self, x):
        return x

instance = Net(4)

def function(x):
    return x

def factory(width=4):
    return Net(width)

def with_inputs():
    return Net(6), {"x": torch.ones(3, 6)}

def get_inputs():
    return [torch.randn(3, 4)]

def get_init_inputs():
    return [4]
"""


@pytest.fixture(autouse=True)
def _in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, source):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(source), encoding="utf-8")


def opened(target, *specs, **init):
    return open_target(
        locate(target), make_request(specs, Options(), Dialect.COMMAND_LINE), InitRequest(init)
    )


def load(target, *specs, **init):
    with opened(target, *specs, **init) as program:
        return program


def run(target):
    with opened(target) as program:
        return program.function(*program.args, **program.kwargs)


@pytest.mark.parametrize(
    ("target", "shape"),
    [
        ("net.py:Net", (3, 2)),
        ("net.py:Plain", (3, 4)),
        ("net.py:instance", (3, 2)),
        ("net.py:instance.layer", (3, 2)),
        ("net.py:function", (3, 4)),
        ("net.py:factory", (3, 2)),
        ("net.py:with_inputs", (3, 2)),
        ("net.py::Net", (3, 2)),
        ("net:Net", (3, 2)),
    ],
)
def test_kinds_of_target(target, shape):
    write("net.py", MODEL)
    assert run(target).shape == shape


def test_installed_module():
    program = load("torch.nn:Linear", "input=float32[B,3]", in_features=3, out_features=2)
    assert program.function(*program.args).shape == (5, 2)


def test_exported_program():
    torch.export.save(torch.export.export(torch.nn.Linear(3, 2), (torch.ones(4, 3),)), "linear.pt2")
    assert run("linear.pt2").shape == (4, 2)


def test_init_overrides_get_init_inputs_and_reaches_factories():
    write("net.py", MODEL)
    layer = load("net.py:Net", width=9, bias=False).function.layer
    assert (layer.in_features, layer.bias) == (9, None)
    assert load("net.py:factory", width=7).function.layer.in_features == 7


def test_get_inputs_gives_what_specs_leave_out():
    write("net.py", MODEL)
    assert [tuple(x.shape) for x in load("net.py:Net", "mask=bool[3]").args] == [(3, 4), (3,)]


def test_get_inputs_is_not_called_when_specs_give_everything():
    write("net.py", "def f(x): return x\ndef get_inputs(): raise OSError('no data set')")
    assert load("net.py:f", "x=float32[2]").args[0].shape == (2,)


def test_memory_that_an_instance_never_wrote_is_recorded():
    write("net.py", MODEL + "instance.gain = nn.Parameter(torch.empty(4))\n")
    program = load("net.py:instance")
    assert list(program.unwritten) == [storage_id(program.function.gain)]


def test_same_stems_and_siblings_do_not_collide():
    for directory in "ab":
        write(f"{directory}/early.py", f"NAME = {directory!r}")
        write(f"{directory}/parts/late.py", f"NAME = {directory!r}")
        write(
            f"{directory}/net.py",
            """
            import early
            def f(x):
                from parts import late
                return early.NAME + late.NAME
            def get_inputs(): return [0]
            """,
        )
    assert [run(f"{directory}/net.py:f") for directory in "aba"] == ["aa", "bb", "aa"]
    assert not list(Path().rglob("__pycache__"))


def test_sibling_wins_over_a_library_that_an_earlier_target_imported(tmp_path, monkeypatch):
    write("site/some_library.py", "NAME = 'library'")
    write("b/some_library.py", "NAME = 'sibling'")
    for directory in "ab":
        write(f"{directory}/net.py", "import some_library\ndef f(): return lambda: some_library.NAME")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert [run(f"{directory}/net.py:f") for directory in "aba"] == ["library", "sibling", "library"]
    del sys.modules["some_library"]


def test_relative_imports_in_a_package():
    write("src/pkg/__init__.py", "")
    write("src/pkg/sizes.py", "WIDTH = 3")
    write("src/pkg/net.py", "from .sizes import WIDTH\nimport pkg.sizes\ndef f(): return lambda: WIDTH")
    assert run("src/pkg/net.py:f") == 3


@pytest.mark.parametrize("name", ["random.py", "torch.py", "my modèle.v2.py"])
def test_awkward_file_names(name):
    write(
        name,
        "from dataclasses import *\n@dataclass\nclass C:\n    n: 'int' = 1\ndef f(): return lambda: C().n",
    )
    assert run(f"{name}:f") == 1
    assert sys.modules["random"] is random


@pytest.mark.parametrize("name", ["ops.py", "my-ops.py"])
def test_file_that_cannot_be_imported_twice(name):
    op = f"fxlint_loading_test::once_{len(name)}"
    write(name, f"import torch\ntorch.library.define({op!r}, '() -> ()')\ndef f(): return lambda: 1")
    assert [run(f"{name}:f") for _ in range(3)] == [1, 1, 1]


def test_random_values_do_not_depend_on_earlier_targets():
    source = """
        import random, numpy, torch
        def draw(): return random.random(), numpy.random.rand(), torch.rand(()).item()
        at_import = draw()
        def f():
            built = draw()
            return lambda given: (at_import, built, given)
        def get_inputs(): return [draw()]
    """
    write("net.py", source)
    first = run("net.py:f")
    torch.rand(3), random.random()
    assert run("net.py:f") == first


def test_process_settings_are_restored():
    source = """
        import argparse, os, sys, torch
        argparse.ArgumentParser().parse_args()
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        sys.path.append("nowhere")
        os.chdir("..")
        def f(): return lambda: torch.ones(1).dtype
    """
    write("net.py", source)
    before = os.getcwd(), list(sys.path), list(sys.argv), torch.get_rng_state().tolist()
    assert run("net.py:f") == torch.float64
    assert (os.getcwd(), sys.path, sys.argv, torch.get_rng_state().tolist()) == before
    assert (torch.get_default_dtype(), torch.is_grad_enabled()) == (torch.float32, True)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("nett.py:Net", "there is no file `nett.py`; did you mean `net.py`?"),
        ("nett:Net", "there is no module `nett`; did you mean `net`?"),
        ("torch.nn.functionl:relu", "did you mean `torch.nn.functional`?"),
        ("net.py:Nett", "`net.py` has no `Nett`; did you mean `Net`?"),
        ("net.py:Zebra", "it defines `Net`, `Plain`, `instance`, `function`"),
        ("net.py", "as in `net.py:Plain`"),
        ("net.py:torch", "`torch` is a value of type module; a target is"),
        (".", "names no file"),
        ("notes.txt", "cannot check `notes.txt`"),
        ("junk.pt2", "not a program saved by torch.export.save"),
        ("junk.pt2:Net", "takes no name"),
    ],
)
def test_bad_addresses(target, message):
    for name in ("net.py", "notes.txt", "junk.pt2"):
        write(name, MODEL)
    with pytest.raises(TargetError, match=re.escape(message)):
        load(target)


@pytest.mark.parametrize(
    ("source", "message", "line"),
    [
        ("x = 1\ndef f(:", "importing `net.py` raised SyntaxError", 2),
        ("\nimport no_such_package", "No module named 'no_such_package'", 2),
        ("import sys\nsys.exit(3)", "called sys.exit(3)", 2),
        ("import torch\ndef f():\n    return torch.nn.Linear(-1, 2)", "calling `f()` raised RuntimeError", 3),
        ("def f(x): ...\ndef get_inputs():\n    return 1 / 0", "`get_inputs()` raised ZeroDivisionError", 3),
        ("def f(x): ...\ndef get_inputs(): ...", "`get_inputs()` gave None", None),
        ("def f(): return 3", "it must return a module or (module, inputs)", None),
        ("class f: ...", "is not an nn.Module", None),
        (
            "import torch\nclass f(torch.nn.Tanh):\n  def __init__(self, path): ...",
            "add --init path=VALUE",
            None,
        ),
    ],
)
def test_bad_programs(source, message, line):
    write("net.py", source)
    with pytest.raises(TargetError, match=re.escape(message)) as raised:
        load("net.py:f")
    location = raised.value.location
    assert (location and (Path(location.file).name, location.line)) == (line and ("net.py", line))


@pytest.mark.parametrize(
    ("name", "message"), [("Net", "did you mean `width`?"), ("instance", "already built")]
)
def test_bad_init(name, message):
    write("net.py", MODEL)
    with pytest.raises(TargetError, match=re.escape(message)):
        load(f"net.py:{name}", widht=3)


def test_suggested_target_is_the_whole_even_if_it_comes_first():
    source = """
        from torch import nn
        class Whole(nn.Module):
            def __init__(self): self.parts = [Part() for _ in range(2)]
        class Part(nn.Module): ...
    """
    write("net.py", source)
    with pytest.raises(TargetError, match=re.escape("as in `net.py:Whole`")):
        load("net.py")


def test_syntax_error_column_counts_characters():
    write("net.py", 'x = "é重"; y = 1 / / 2\n')
    with pytest.raises(TargetError) as raised:
        load("net.py:f")
    assert raised.value.location.column == 19


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_file_in_another_encoding(encoding):
    Path("net.py").write_text('x = "café"\n', encoding=encoding)
    with pytest.raises(TargetError, match=r"save the file as UTF-8|null bytes"):
        load("net.py:f")
