"""`[tool.fxlint]`, as each way in reads it."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import fxlint
from fxlint.rules import all_rules
from fxlint.settings import configured_entry, find_project, live_options
from tests.files import ROOT
from tests.projects import MODEL, scratch_project  # noqa: F401

pytestmark = pytest.mark.usefixtures("project")

FAULT = [("div-by-zero", 5)]
IDS = "def ids(row, n):\n    return row * n\n"
CLASSES = """\
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, h):
        h = self.linear(h).relu()
        return h / h.sum()

class Spare(Block):
    def forward(self, h):
        return h

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(3)

    def forward(self, x):
        return self.block(x)
"""


def test_bare_check_lints_the_project_from_any_directory(project, monkeypatch):
    project.write("data.txt", "3")
    project.write("reads.py", MODEL + "open('data.txt').close()")
    project.write("docs/pyproject.toml", "[tool.other]")
    project.configure('targets = ["reads.py:unit", "m:safe"]')
    assert project.shown() == FAULT
    monkeypatch.chdir("docs")
    assert [(each["target"], each["status"]) for each in project.entries()] == [
        ("../reads.py:unit", "complete"),
        ("m:safe", "complete"),
    ]


@pytest.mark.parametrize("target", [[], ["ids.py:ids"], ["./ids.py:ids"], ["ids:ids"], ["ids.py"]])
def test_named_target_picks_up_its_entry(project, target):
    import torch._dynamo  # noqa: F401  Named sizes need it, and the workers then find it loaded.

    project.write("ids.py", IDS)
    project.configure("""
        dims = { N = "1..100000", UNUSED = 3 }
        [[tool.fxlint.targets]]
        target = "ids.py:ids"
        inputs = ["row=int32[E] in 0..N-1", "n=N"]
    """)
    assert project.shown(*target) == [("int-overflow", 2)]
    assert project.shown(*target, "--dim", "N=1..100") == []
    assert project.shown(*target, "--input", "row=int64[E] in 0..N-1") == []


def test_flags_override_settings(project):
    project.configure('ignore = "div-by-zero"\nstrict = true')
    assert project.shown("m.py:unit") == project.shown("m.py:unit", "--ignore", "domain") == []
    assert project.shown("m.py:unit", "--select", "div-by-zero") == FAULT
    assert project.shown("m.py:unit", "--isolated") == FAULT
    project.write("other.toml", "[tool.fxlint]")
    assert project.shown("m.py:unit", "--config", "other.toml") == FAULT
    project.write("n.py", "def f(x):\n    return 1 / (x + 0.3)\n")
    argv = ("n.py:f", "--input", "x=float32[2]", "--select", "div-by-zero")
    assert (project.check(*argv)[0], project.check(*argv, "--no-strict")[0]) == (1, 0)


def test_one_target_in_two_precisions(project):
    project.write("e.py", "def f(x):\n    return x.exp()\n")
    entry = '[[tool.fxlint.targets]]\ntarget = "e.py:f"\ninputs = "x=float32[2] in 0..20"\n'
    project.configure(f'{entry}{entry}dtype = "half"')
    for argv in ([], ["e.py:f"]):
        entries = project.entries(*argv)
        assert [(each["target"], len(each["findings"])) for each in entries] == [
            ("e.py:f", 0),
            ("e.py:f (dtype=float16)", 1),
        ]


def test_constructor_arguments(project):
    project.write(
        "c.py",
        """
        import dataclasses, torch
        @dataclasses.dataclass
        class Config:
            width: int = 1
            depth: int = 1
        class Net(torch.nn.Identity):
            def __init__(self, config: Config, *rest, bias, dtype, kernel, name):
                super().__init__()
                assert config == Config(3, 4)
                assert (bias, dtype, kernel, name) == (None, torch.half, (3, 3), "1")
        """,
    )
    project.configure("""
        [[tool.fxlint.targets]]
        target = "c.py:Net"
        inputs = { input = "float32[2]" }
        [tool.fxlint.targets.init]
        config = { width = 3, depth = 9 }
        bias = "None"
        dtype = "torch.float16"
        kernel = "(3, 3)"
        name = "1"
    """)
    assert project.shown("--init", "config.depth=4") == []


@pytest.mark.parametrize(
    ("text", "message", "line"),
    [
        ("selct = []", "unknown key `selct`; did you mean `select`?", 2),
        ('\nignore = ["div-by-0"]', "did you mean `div-by-zero`?", 3),
        ("select = []", "nothing would be checked", 2),
        ('strict = "yes"', "`strict` must be", 2),
        ("strict = True", "in lower case", 2),
        ("ignore = [“domain”]", "straight quotes", 2),
        ("max-paths = 1\nmax_paths = 2", "given twice", 3),
        ('dependencies = "warning"', "did you mean `warn`?", 2),
        ('[tool.fxlint.severity]\ndomain = "eror"', "did you mean `error`?", 2),
        ('[tool.fxlint.per-file-ignores]\nm.py = ["domain"]', 'in quotes, as in "m.py"', 2),
        ('inputs = "x=flot32[2]"', "unknown dtype", 2),
        ('exclude = "!old"', "cannot be negated", 2),
        ("timeout = -1", "a number of seconds", 2),
        ("targets = [3]", "target 1 of", None),
        ("[[tool.fxlint.targets]]\neval = true", "names no target", None),
        ('[[tool.fxlint.targets]]\ntarget = "m.py"\nbaseline = "b"', "move it up", 4),
        ('[[tool.fxlint.targets]]\ntarget = "m.py:unit"\ninput = ""', "did you mean `inputs`?", 4),
        ('[[tool.fxlint.targets]]\ntarget = "m.py:unit"\ninputs = "x=flot32[2]"', "unknown dtype", 4),
        ('[[tool.fxlint.targets]]\ntarget = "m.py:unit"\ndims.N = 3', "no input uses the size `N`", None),
        ("[tool.FxLint]", "is called [tool.fxlint]", 2),
    ],
)
def test_mistake_names_its_file_and_writes_nothing(project, text, message, line):
    project.configure(text)
    project.write("report.json", "old")
    status, out, err = project.check("--output", "report.json")
    assert (status, out, Path("report.json").read_text()) == (2, "", "old")
    assert err.startswith("error: pyproject.toml")
    assert message in err
    assert line is None or f"--> pyproject.toml:{line}:" in err


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_file_as_people_save_it(encoding, newline):
    text = '# café\n[tool.fxlint]\nIgnore = "Div_By_Zero"\nmax_paths = 2\ntargets = "modèles\\\\a b.py:Net"\n'
    Path("pyproject.toml").write_text(text, encoding=encoding, newline=newline)
    found = find_project(all_rules())
    assert (found.options.ignore, found.options.max_paths) == ({"div-by-zero"}, 2)
    assert found.entries[0].file == Path.cwd() / "modèles" / "a b.py"


def test_only_our_own_broken_file_is_an_error():
    Path("pyproject.toml").write_bytes(b"# caf\xe9\n[project\n")
    assert find_project(all_rules()).file is None
    Path("pyproject.toml").write_bytes(b"# caf\xe9\n[tool.fxlint]\n")
    with pytest.raises(fxlint.FxlintError, match="line 1 is not UTF-8"):
        find_project(all_rules())


def test_python_reads_the_same_settings(project):
    unit, x = runpy.run_path("m.py")["unit"], torch.randn(4, 3)
    assert not fxlint.check(unit, x).passed
    project.configure('ignore = "div-by-zero"\nautocast = "bf16"')
    assert fxlint.check(unit, x).passed
    assert not fxlint.check(unit, x, select="div-by-zero").passed
    options = live_options({"strict": True}, all_rules())
    assert (options.ignore, options.strict, options.autocast) == ({"div-by-zero"}, True, None)


def test_python_uses_an_entry_but_keeps_the_given_arguments(project):
    project.configure('[[tool.fxlint.targets]]\ntarget = "m.py:unit"\ninputs = "x=float32[B,3] in 1..2"')
    unit = runpy.run_path("m.py")["unit"]
    assert fxlint.check(unit).passed
    assert fxlint.check(unit, torch.ones(7, 3)).passed
    assert not fxlint.check(unit, torch.ones(7, 5)).passed


def test_entry_is_matched_by_file_and_name(project, monkeypatch):
    project.write("matched.py", CLASSES + "spare = Spare(2)\n")
    project.write("twin.py", CLASSES)
    project.configure('targets = ["matched.py:Net", "matched:spare"]')
    monkeypatch.syspath_prepend(Path.cwd())
    matched, twin = __import__("matched"), __import__("twin")
    try:
        models = [matched.Net(), matched.Net().forward, matched.spare, matched.Spare(2), twin.Net()]
        entries = [configured_entry(model, all_rules()) for model in models]
    finally:
        del sys.modules["matched"], sys.modules["twin"]
    assert [entry and entry.name for entry in entries] == ["Net", "Net", "spare", None, None]


def test_file_alone_checks_its_models_and_owns_up_to_the_rest(project):
    project.write("nets.py", CLASSES.replace("width", "tokenizer"))
    argv = ("nets.py", "--input", "x=float32[2,3]")
    block, spare, net = project.entries(*argv)
    assert block["inferred_init"] == ["tokenizer=3"]  # As `Net` builds it.
    assert (net["target"], net["status"]) == ("nets.py:Net", "complete")
    assert [finding["line"] for finding in net["findings"]] == [11]
    assert (spare["target"], spare["status"]) == ("nets.py:Spare", "partial")
    assert "needs `tokenizer`" in spare["unchecked"][0]["detail"]
    assert "nets.py:Spare: skipped, as no guess at its constructor" in project.check(*argv)[1]
    argv += ("--ignore", "div-by-zero")
    assert (project.check(*argv)[0], project.check(*argv, "--strict")[0]) == (0, 1)


def test_file_in_which_nothing_can_be_checked_fails(project):
    project.write("nets.py", CLASSES.replace("width", "tokenizer").partition("class Net")[0])
    assert project.check("nets.py")[0] == 2


def test_finding_of_two_targets_is_told_and_counted_once(project):
    project.write("two.py", MODEL + "def outer(x):\n    return unit(x)\n")
    out = project.check("two.py:unit", "two.py:outer")[1]
    assert out.count("return x / x.sum()") == 1
    assert "as shown for two.py:unit" in out
    assert "2 targets: 1 warning" in out


def test_stored_formats_are_still_read(project):
    """The settings, baseline and report of format version 1, as a project would have committed them."""
    shutil.copytree(ROOT / "tests" / "stored" / "v1", ".", dirs_exist_ok=True)
    Path("settings.toml").rename("pyproject.toml")
    entries, stored = project.entries(), json.loads(Path("report.json").read_text())

    def assert_same_shape(now, then, key=""):
        """Keys may be added and sentences reworded, but nothing else may change."""
        assert type(now) is type(then), key
        if isinstance(then, dict):
            for name in then:
                assert_same_shape(now[name], then[name], name)
        elif key in ("targets", "findings", "outputs"):
            for pair in zip(now, then, strict=True):
                assert_same_shape(*pair)
        elif key not in ("message", "help", "assumptions", "steps", "notes", "proven_safe", "column"):
            assert now == then, key

    assert_same_shape(entries, stored["targets"], "targets")
    assert sum(entry["baselined"] for entry in entries) == 2
