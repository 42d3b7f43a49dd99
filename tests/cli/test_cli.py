"""The command line around the linter, which is replaced here by one that returns a chosen report."""

import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import fxlint
from fxlint.cli.arguments import COMMANDS
from fxlint.cli.main import main
from fxlint.cli.streams import show
from fxlint.config import Options
from fxlint.errors import TargetError
from fxlint.finding import Finding, Unchecked
from fxlint.report.result import Report
from fxlint.report.text import render_error
from fxlint.rules import all_rules

SOURCE = "import torch\ndef f(x):\n    return x\ndef get_inputs():\n    return [torch.ones(2)]\n"
CLEAN = "m.py:f: no warnings\n"
WARNING = Finding("div-by-zero", "warning", "can be 0", "clamp it", None)
NOTE = Finding("domain", "note", "not proven", "clamp it", None)


class Linter:
    result = Report()

    @property
    def options(self):
        return pickle.loads(self.record.read_bytes())

    def __call__(self, program, options, **_):
        self.record.write_bytes(pickle.dumps(options))  # This runs in a worker.
        program.function(*program.args, **program.kwargs)
        if isinstance(self.result, Exception):
            raise self.result
        return self.result


@pytest.fixture(autouse=True)
def linter(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FXLINT_DEBUG", raising=False)
    Path("m.py").write_text(SOURCE)
    linter = Linter()
    linter.record = tmp_path_factory.mktemp("linter") / "options"
    monkeypatch.setattr("fxlint.linter.lint", linter)
    return linter


@pytest.fixture
def cli(capfd):
    return lambda *argv: (main(argv), *capfd.readouterr())


@pytest.mark.parametrize(
    ("report", "flags", "status"),
    [
        (Report(), [], 0),
        (Report(findings=(WARNING,)), [], 1),
        (Report(findings=(WARNING,)), ["--exit-zero"], 0),
        (Report(findings=(NOTE,)), [], 0),
        (Report(findings=(NOTE,)), ["--strict"], 1),
        (Report(unchecked=(Unchecked("op", "f"),)), [], 0),
        (Report(unchecked=(Unchecked("op", "f"),)), ["--strict"], 1),
        (TargetError("it raised"), ["--exit-zero"], 2),
    ],
)
def test_exit_status(cli, linter, report, flags, status):
    linter.result = report
    assert cli("check", "m.py:f", *flags)[0] == status


def test_flags_reach_the_linter(cli, linter):
    flags = (
        "--input x=fp32[N] --dim N=1..99@8 --dtype bf16 --autocast half --eval --capture dynamo --strict "
        "--select domain --select div-by-zero --ignore domain --scale 10 --max-paths 2 "
        "--no-overflow-assumption"
    )
    assert cli("check", "m.py:f", *flags.split())[0] == 0
    assert linter.options == Options(
        dims={"N": (1, 99)},
        dim_examples={"N": 8},
        dtype="bfloat16",
        autocast="float16",
        eval=True,
        capture="dynamo",
        strict=True,
        select=frozenset({"domain", "div-by-zero"}),
        ignore=frozenset({"domain"}),
        scale=10.0,
        max_paths=2,
        assume_no_overflow=False,
    )


def test_defaults_are_those_of_options(cli, linter):
    assert cli("check", "m.py:f") == (0, "m.py:f: no warnings\n", "")
    assert linter.options == Options()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "name a command"),
        ("chek m.py:f", "did you mean `check`?"),
        ("m.py:f", "did you mean `fxlint check m.py:f`?"),
        ("check", "name a target"),
        ("--strict check m.py:f", "the command comes first"),
        ("check m.py:f --jobs 0", "from 1 up"),
        ("check m.py:f --timeout nan", "a number of seconds"),
        ("check m.py:f --output sarf=x", "did you mean `sarif`?"),
        ("check m.py:f --output json=x --output html=x", "cannot both go to"),
        ("check m.py:f --output pyproject.toml", "would overwrite the settings"),
        ("check m.py:f --config gone.toml", "cannot read gone.toml"),
        ("check m.py:f --stict", "did you mean `--strict`?"),
        ("check m.py:f --format xml", "invalid choice"),
        ("check m.py:f --select div-by-0", "did you mean `div-by-zero`?"),
        ("check m.py:f --input x=float32[2] grad", "in quotes"),
        ("check m.py:f --input x=float33[2]", "unknown dtype"),
        ("check m.py:f --init size=[1,", "in --init size"),
        ("check m.py:f --dim N=1..9", "no input uses the size `N`"),
        ("check m.py:f --init config=Config(n=1+1)", "as in --init config.FIELD=VALUE"),
        ("check m.py:f --init config.=1", "cannot read the constructor argument"),
        ("check m.py:f --dtype bfloat", "did you mean `bfloat16`?"),
        ("check m.py f", "did you mean `m.py:f`?"),
        ("ranges m.py f", "did you mean `m.py:f`?"),
        ("check m.py:f --input x=float32[2] y=int64[2]", "repeat it, as in --input 'y=int64[2]'"),
        ("check --init a=1 b=2 m.py:f", "repeat it, as in --init b=2"),
        ("check --input x=1 lr=0.1/m.py:f", "there is no file"),
        ("check m.py:f --init x=2", "with --input in place of --init"),
        ("check m.py:g", "has no `g`"),
        ("ranges m.py:f m.py:f", "unexpected argument"),
        ("ranges n.py:f", "there is no file"),
        ("explain divbyzero", "did you mean `div-by-zero`?"),
    ],
)
def test_bad_call_gets_one_message(cli, command, message):
    status, out, err = cli(*command.split())
    assert (status, out) == (2, "")
    assert err.startswith("error: ")
    assert err.count("error: ") == 1
    assert message in err


def test_failed_targets_do_not_stop_the_others(cli):
    Path("exits.py").write_text("raise SystemExit(0)")
    Path("late.py").write_text(SOURCE.replace("return x", "raise SystemExit(0)"))
    targets = ["gone.py:f", "exits.py:f", "late.py:f", "m.py:f"]
    status, out, err = cli("check", targets[0], "--format", "json", *targets[1:])
    entries = json.loads(out)["targets"]
    assert status == 2
    assert [entry["target"] for entry in entries] == targets
    assert [entry["status"] for entry in entries] == ["failed", "failed", "failed", "complete"]
    assert "error: late.py:f: the model called sys.exit(0)\n  --> late.py:3" in err


def test_rejected_example_says_how_to_choose_a_size(cli, linter):
    linter.result = TargetError("the model raised RuntimeError: shape '[16]' is invalid")
    err = cli("check", "m.py:f", "--input", "x=float32[N]", "--dim", "N=1..4096")[2]
    assert "the example used N=5; choose another size as in --dim N=1..4096@64" in err


def test_internal_error_is_owned_up_to(cli, linter, monkeypatch):
    linter.result = KeyError("oops")
    status, _, err = cli("check", "m.py:f")
    assert status == 2
    assert "KeyError: 'oops'\n  This is a bug in fxlint" in err
    assert "Traceback" not in err
    monkeypatch.setenv("FXLINT_DEBUG", "1")
    assert "Traceback" in cli("check", "m.py:f")[2]


def test_what_the_model_prints_is_dropped(cli):
    noise = "import os, sys; print('a'); os.write(1, b'b'); os.write(2, b'c'); sys.stdout.close()\n"
    Path("m.py").write_text(noise + SOURCE.replace("return x", "os.system('echo d')"))
    assert cli("check", "m.py:f") == (0, "m.py:f: no warnings\n", "")


def test_output_replaces_a_report_and_keeps_its_link(cli):
    Path("real.json").write_text("old")
    Path("report.json").symlink_to("real.json")
    assert cli("check", "m.py:f", "--format", "json", "--output", "report.json") == (0, CLEAN, "")
    assert json.loads(Path("real.json").read_text())["targets"][0]["status"] == "complete"
    assert sorted(os.listdir()) == ["m.py", "real.json", "report.json"]


def test_one_run_prints_one_format_and_writes_others(cli, linter, monkeypatch):
    linter.result = Report(findings=(WARNING,))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    status, out, _ = cli("check", "m.py:f", "--format", "github", "--output", "a.sarif", "--output", "JSON=b")
    assert status == 1
    assert out.startswith("::warning")
    assert json.loads(Path("a.sarif").read_text())["version"] == "2.1.0"
    assert json.loads(Path("b").read_text())["schema"] == 1
    assert "can be 0" in Path("summary.md").read_text()


@pytest.mark.parametrize(
    ("name", "start"), [("r.json", '{\n  "schema"'), ("r.HTML", "<!"), ("r.log", "m.py:f")]
)
def test_suffix_chooses_the_format(cli, name, start):
    assert cli("check", "m.py:f", "--output", name) == (0, CLEAN, "")
    assert Path(name).read_text().startswith(start)


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_report_on_standard_output_is_alone_there(cli, name):
    assert json.loads(cli("check", "m.py:f", "--format", "json", "--output", name)[1])["schema"] == 1


def test_inferred_inputs_are_shown_as_flags(cli, linter):
    linter.result = Report(inferred=("x=float32[2,3]", "ids=int64[2] in 0..9"))
    assert 'inferred: --input "x=float32[2,3]" --input "ids=int64[2] in 0..9"' in cli("check", "m.py:f")[1]
    entry = json.loads(cli("check", "m.py:f", "--format", "json")[1])["targets"][0]
    assert entry["inferred"] == list(linter.result.inferred)


def test_text_output_holds_errors_too(cli):
    assert cli("check", "gone.py:f", "--output", "report.txt")[0] == 2
    assert "there is no file `gone.py`" in Path("report.txt").read_text()


@pytest.mark.parametrize("target", ["m.py:f", "m:f"])
@pytest.mark.parametrize("output", ["m.py", "link.txt", ".", "missing/report.txt"])
def test_output_that_is_refused(cli, target, output):
    Path("link.txt").symlink_to("m.py")
    status, _, err = cli("check", target, "--output", output)
    assert (status, Path("m.py").read_text()) == (2, SOURCE)
    assert f"cannot write the report to `{output}`" in err


def test_failed_write_keeps_the_old_report(cli, monkeypatch):
    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    Path("report.txt").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    status, _, err = cli("check", "m.py:f", "--output", "report.txt")
    assert (status, Path("report.txt").read_text()) == (2, "old")
    assert "No space left" in err
    assert sorted(os.listdir()) == ["m.py", "report.txt"]


@pytest.mark.parametrize(
    ("is_terminal", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour(monkeypatch, is_terminal, no_color, coloured):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    show(render_error("long " * 50), stream)
    assert ("\x1b[" in stream.getvalue()) == coloured
    assert stream.getvalue().count("\n") == 1


def test_terminal_that_cannot_encode_the_source():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    show("0 × inf", stream)
    assert stream.buffer.getvalue() == b"0 ? inf\n"


def test_explain(cli):
    listing = cli("explain")[1]
    for name, rule in all_rules().items():
        assert f"{name} " in listing
        status, out, _ = cli("explain", name.upper())
        assert status == 0
        assert rule.explanation.strip() in out


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--version", fxlint.__version__),
        ("--help", "explain"),
        ("check --help", "--input SPEC"),
        ("explain div-by-zero", "# div-by-zero"),
    ],
)
def test_quick_commands_do_not_import_torch(command, expected):
    argv = [sys.executable, "-X", "importtime", "-m", "fxlint", *command.split()]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert expected in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_characters_that_the_stream_lacks_keep_their_width():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    show("e\u0301 é 重 x", stream)
    assert stream.buffer.getvalue() == b"e ? ?? x\n"


@pytest.mark.parametrize(
    "argv", [["explain", "div-by-zero"], ["--help"], *([name, "--help"] for name in COMMANDS)]
)
def test_help_waits_for_no_large_library(argv):
    program = (
        "import contextlib, sys; from fxlint.cli.main import main\n"
        f"with contextlib.suppress(SystemExit): main({argv})\n"
        "print(sorted({'torch', 'sympy'} & sys.modules.keys()))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    imported = printed.splitlines()[-1]
    assert "torch" not in imported
    assert "sympy" not in imported or "--help" not in argv
