"""What the syntax tree says of a project, with nothing imported."""

import ast
import textwrap
from pathlib import Path

import pytest

from fxlint.targets.discovery.definitions import definitions_in
from fxlint.targets.discovery.files import FileFilter
from fxlint.targets.discovery.index import Index
from fxlint.targets.discovery.precedents import Precedent, Precedents
from fxlint.targets.discovery.scripts import is_script, without_work


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".git").mkdir()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def found(top=".", **settings):
    files = FileFilter(**settings).files_under(Path(top).absolute())
    return [each.relative_to(Path.cwd()).as_posix() for each in files]


def names_in(name):
    return [each.name for each in definitions_in(Path(name).absolute(), Index())]


def test_tests_environments_and_build_output_are_left_out():
    names = "a.py test_a.py a_test.py conftest.py setup.py tests/b.py .hidden/b.py build/lib/a.py env/b.py"
    write(dict.fromkeys([*names.split(), "env/pyvenv.cfg", "p/build/__init__.py", "p/notes.txt"], ""))
    Path("loop").symlink_to(".")
    assert found() == ["a.py", "p/build/__init__.py"]
    assert found("tests") == ["tests/b.py"]


def test_gitignore_is_read_as_git_reads_it():
    write(
        dict.fromkeys(
            ["a.py", "old_a.py", "old_b.py", "runs/a.py", "p/runs/a.py", "p/old_c.py", "p/x.py"], ""
        )
    )
    write({".gitignore": "\ufeffold_*\r\n!old_b.py\n/runs/\n!\n", "p/.gitignore": "x.py\n!old_c.py\n"})
    assert found() == ["a.py", "old_b.py", "p/old_c.py", "p/runs/a.py"]
    assert found("runs") == ["runs/a.py"]


@pytest.mark.parametrize("pattern", ["legacy", "p/legacy", "*/legacy/*", "**/b.py", "b.py"])
def test_exclude(pattern):
    write({"p/a.py": "", "p/legacy/b.py": ""})
    assert found(excluded=[(pattern, Path.cwd())]) == ["p/a.py"]


def test_classes_are_followed_to_their_bases():
    write(
        {
            "p/__init__.py": "from .base import *\nfrom .pool import pool",
            "p/pool.py": "def pool(x): return x.clamp(0)",
            "p/base.py": "from torch.nn import Module as M\nclass Base(M): ...\nclass Plain: ...",
            "m.py": """
                import enum, p
                from p import Plain, pool
                from torch import nn
                from torch.utils.data import Dataset
                class A(p.Base): ...
                class B(Plain): ...
                class C(Dataset): ...
                class D(enum.Enum): ...
                if True:
                    class E(nn.Sequential): ...
                def wrapper(y): return pool(y)
                if __name__ == "__main__":
                    class F(nn.Module): ...
            """,
        }
    )
    assert names_in("m.py") == ["A", "E", "wrapper"]


@pytest.mark.parametrize(
    ("source", "takes_tensors"),
    [
        ("import torch\ndef f(x: torch.Tensor): return x", True),
        ("from torch import Tensor\ndef f(x: 'Tensor | None'): return x", True),
        ("import torch.nn.functional as F\ndef f(a, b): return F.mse_loss(a, b)", True),
        ("import torch\ndef f(p, t):\n    both = p * t\n    return both.sum()", True),
        ("def f(p): return p.sum(dim=1)", True),
        ("import numpy\ndef f(p): return p.sum()", False),
        ("import torch\ndef f(p): return p.sum(axis=1)", False),
        ("import torch\ndef f(n): return torch.zeros(n)", False),
        ("import torch\ndef f(path): return torch.load(path)", False),
        ("import torch\ndef f(logger): logger.log('done')", False),
        ("import torch\ndef f(x: torch.Tensor): yield x", False),
        ("import torch\ndef f(): return torch.nn.ReLU()", False),
    ],
)
def test_functions_of_tensors(source, takes_tensors):
    write({"m.py": source})
    assert names_in("m.py") == ["f"] * takes_tensors


def test_a_file_needs_what_it_uses_and_not_all_that_its_package_exports():
    write(
        {
            "p/__init__.py": "from .a import A\nfrom .b import B\nfrom .limits import EPS",
            "p/a.py": "from p import EPS\nclass A: eps = EPS",
            "p/b.py": "import p\nB = getattr(p, 'A')",
            "p/limits.py": "from .tiny import TINY\nEPS = TINY",
            "p/tiny.py": "TINY = 0",
        }
    )
    needed = {
        name: {each.stem for each in Index().needed_by([Path(f"p/{name}.py").absolute()])} for name in "ab"
    }
    assert needed == {"a": {"a", "__init__", "limits", "tiny"}, "b": {"a", "b", "__init__", "limits", "tiny"}}


def test_precedents():
    write(
        {
            "m.py": 'class Pool:\n    """\n    >>> Pool(3)\n    """',
            "net.py": """
                from torch import nn
                import m
                KIND = "max"
                def build(depth, width=16):
                    return m.Pool(width, depth, kind=KIND, act=nn.GELU)
            """,
            "other.py": "from elsewhere import Pool\nPool(5)",
            "tests/test_m.py": "from m import Pool\nPool(7)\nwith pytest.raises(ValueError):\n    Pool(-1)",
        }
    )
    assert Precedents(Index()).of(Path("m.py").absolute(), "Pool") == (
        Precedent(("16", None), (("kind", "'max'"), ("act", "(torch.nn.GELU)")), True),
        Precedent(("3",), (), False),
        Precedent(("7",), (), False),
    )


SCRIPT = """
import argparse
cli = argparse.ArgumentParser()
cli.add_argument("--width")
args = cli.parse_args()
RATE = 0.1
data = download()
class Net:
    width = args.width
def train():
    for batch in data:
        batch.backward()
model = Net()
if args.width:
    train()
"""


def test_a_script_keeps_what_its_classes_need():
    tree = ast.parse(SCRIPT)
    assert is_script(tree)
    kept = ast.unparse(without_work(tree)).splitlines()
    dropped = [line for line in ast.unparse(ast.parse(SCRIPT)).splitlines() if line not in kept]
    assert dropped == ["data = download()", "model = Net()", "if args.width:", "    train()"]
    assert not is_script(ast.parse(SCRIPT.replace("if args.width", "if __name__ == '__main__'")))


def test_files_that_all_import_each_other_with_a_star_are_each_read_once(tmp_path):
    names = [f"part_{number}" for number in range(14)]
    stars = "".join(f"from .{name} import *\n" for name in names)
    for name in ("__init__", *names):
        (tmp_path / f"{name}.py").write_text(f"{stars}class In_{name}: pass\n")
    assert {each.file for each in Index().resolve(tmp_path / "part_0.py", "In_part_13")} == {
        tmp_path / "part_13.py"
    }
    assert Index().resolve(tmp_path / "part_0.py", "Missing") == ()
