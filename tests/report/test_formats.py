"""What holds of every format, and the concise one."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from fxlint.finding import Finding, Unchecked
from fxlint.report.formats import FORMATS, render
from fxlint.report.result import Report
from fxlint.report.source import json_text, printable
from tests.report.reporting import dependency_finding, every_kind, hostile, own_finding


@pytest.fixture(autouse=True)
def in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_findings_gaps_and_failures_all_appear(name, tmp_path):
    output = render(name, every_kind(tmp_path), tmp_path)
    for words in ("can be 0", "library/ops.py", "mylib.fused", "too many paths", "no such file", "gone.py"):
        assert words in output


@pytest.mark.parametrize("name", FORMATS)
def test_a_partial_result_says_so(name, tmp_path):
    report = Report("m.py:f", unchecked=(Unchecked("op", "mylib.fused"),))
    assert "partial" in render(name, [report], tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_a_finding_without_source_and_a_target_without_a_name_are_rendered(name, tmp_path):
    finding = Finding("domain", "warning", "out of nowhere", "", None)
    assert "out of nowhere" in render(name, [Report(findings=(finding,))], tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_no_text_of_the_users_becomes_a_workflow_command_or_drives_the_terminal(name, tmp_path):
    output = render(name, hostile(tmp_path), tmp_path)
    assert "\x1b" not in output
    assert "##[" not in output.replace("\u200b", "")
    commands = [line for line in output.splitlines() if re.match(r"\s*::[a-z]", line)]
    # The notice of a partial result, the failure, the finding and the gap.
    assert len(commands) == (4 if name == "github" else 0)
    assert all("title=fxlint" in line for line in commands)


@pytest.mark.parametrize("text", ["x[::2]", "    ::2, ::-1]", "aten::add", "## [a]", "a: b", "# [c]"])
def test_ordinary_text_is_left_alone(text):
    assert printable(text) == text


@pytest.mark.parametrize("text", ["###[error]", "##vso[task.complete]", "\\##[a]", "##[##[", "##[a]" * 3])
def test_commands_are_broken_up_and_json_keeps_its_values(text):
    assert not re.search(r"##(vso)?\[", printable(text) + json_text(text))
    assert json.loads(json_text(text)) == text


def test_concise_has_one_line_for_each_entry(tmp_path):
    assert render("concise", every_kind(tmp_path), tmp_path).splitlines()[:5] == [
        "model.py:3:12: warning[div-by-zero] `hits` can be 0",
        "model.py:5:12: warning[div-by-zero] the norm can be 0 (in library/ops.py:2)",
        "model.py:2: note[unchecked] mylib.fused has no model",
        "model.py:part: note[unchecked] too many paths",
        "gone.py:Net: error[not-checked] there is no such file look again",
    ]


def test_notes_wait_for_strict_and_shared_findings_are_listed_once(tmp_path):
    report = every_kind(tmp_path)[0]
    assert "a mere note" not in render("concise", [report], tmp_path)
    strict = [replace(report, strict=True, target=target) for target in "ab"]
    assert render("concise", strict, tmp_path).count("a mere note") == 1


def test_two_faults_of_a_dependency_behind_one_call_stay_apart(tmp_path):
    first = dependency_finding(tmp_path)
    second = replace(first, location=replace(first.location, line=1))
    assert render("concise", [Report("t", (first, second))], tmp_path).count("the norm can be 0") == 2


@pytest.mark.parametrize("name", ["text", "concise", "github", "html"])
def test_hidden_findings_are_counted(name, tmp_path):
    output = render(name, [Report("t", (own_finding(tmp_path),), suppressed=37, baselined=41)], tmp_path)
    assert re.search("37[a-z ]+suppressed", output)
    assert re.search("41[a-z ]+baseline", output)


def test_no_format_imports_torch():
    program = (
        "import sys, pathlib\n"
        "from fxlint.report.formats import FORMATS, Report, render\n"
        "assert all(render(name, [Report('t')], pathlib.Path()) for name in FORMATS)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
