"""Annotations and the step's summary, read back as GitHub's runner and a Markdown parser read them."""

import re
from dataclasses import replace
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from fxlint.errors import UsageError
from fxlint.finding import Location, Unchecked
from fxlint.report.github import format_github, write_step_summary
from fxlint.report.result import Report
from tests.report.reporting import dependency_finding, every_kind, hostile, own_finding, written


@pytest.fixture
def summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    return tmp_path / "summary.md"


def annotations(reports, root):
    found = []
    for line in format_github(reports, root).splitlines():
        if line.startswith("::"):
            head, message = line[2:].split("::", 1)
            kind, properties = head.split(" ", 1)
            pairs = (pair.split("=", 1) for pair in properties.split(","))
            found.append({"kind": kind, "message": unquote(message), **{k: unquote(v) for k, v in pairs}})
    return found


def annotation(finding, root):
    (only,) = annotations([Report("model.py:pool", (finding,))], root)
    return only


def many(root, count, **changes):
    finding = replace(own_finding(root), **changes)
    return tuple(replace(finding, message=f"fault number {n}.") for n in range(count))


def test_a_finding_is_annotated_at_its_span_with_its_story(tmp_path):
    assert annotation(own_finding(tmp_path), tmp_path) == {
        "kind": "warning",
        "file": "model.py",
        "line": "3",
        "col": "12",
        "endColumn": "30",
        "title": "fxlint: div-by-zero",
        "message": "model.py:3: [div-by-zero] `hits` can be 0\n"
        "help: clamp it\n"
        "cause: `slot` can miss a row\n"
        "cause: a count from 0 (model.py:2)\n"
        "effect: the cast makes it an index (model.py:4)",
    }


def test_a_span_of_several_lines_has_no_columns(tmp_path):
    finding = own_finding(tmp_path)
    found = annotation(replace(finding, location=replace(finding.location, end_line=4)), tmp_path)
    assert (found["line"], found["endLine"]) == ("3", "4")
    assert not {"col", "endColumn"} & found.keys()


def test_a_fault_in_a_dependency_lands_on_the_users_call(tmp_path):
    finding = dependency_finding(tmp_path)
    found = annotation(finding, tmp_path)
    assert (found["kind"], found["file"], found["line"]) == ("warning", "model.py", "5")
    assert "library/ops.py:2" in found["message"]
    assert annotation(replace(finding, advisory=True), tmp_path)["kind"] == "notice"


def test_so_does_one_in_a_library_that_is_installed_from_another_directory(tmp_path):
    root = tmp_path / "project"
    outside = Location(str(written(tmp_path / "editable/ops.py", "x / y\n")), 1)
    found = annotation(replace(dependency_finding(root), location=outside), root)
    assert (found["file"], found["line"]) == ("model.py", "5")


def test_without_a_call_it_lands_on_the_targets_file(tmp_path):
    found = annotation(replace(dependency_finding(tmp_path), stack=()), tmp_path)
    assert (found["file"], found["line"]) == ("model.py", "1")
    assert found["message"].startswith("library/ops.py:2")


@pytest.mark.parametrize("has_git", [True, False])
def test_paths_start_at_the_top_of_the_repository(tmp_path, monkeypatch, has_git):
    if has_git:
        written(tmp_path / ".git", "gitdir: elsewhere")
    else:
        monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    assert annotation(own_finding(tmp_path / "ml"), tmp_path / "ml")["file"] == "ml/model.py"


def test_a_link_is_annotated_at_the_file_behind_it(tmp_path):
    finding = own_finding(tmp_path)
    (tmp_path / "link.py").symlink_to("model.py")
    linked = replace(finding, location=replace(finding.location, file=str(tmp_path / "link.py")))
    assert annotation(linked, tmp_path)["file"] == "model.py"


def test_escaping_round_trips(tmp_path):
    name, message = "a,line=9::b%0A é.py", "100%0A: a,b\nnext"
    found = annotation(replace(own_finding(tmp_path, name), message=message), tmp_path)
    assert (found["file"], found["line"]) == (name, "3")
    assert message in found["message"]


def test_a_long_message_is_cut_where_the_runner_would_cut_it(tmp_path):
    found = annotation(replace(own_finding(tmp_path), message="😀" * 3000), tmp_path)
    assert 4090 < len(found["message"].encode("utf-16-le")) // 2 <= 4096


def test_failures_and_gaps_are_among_the_first_ten(tmp_path):
    reports = [
        Report("a", many(tmp_path, 12) + many(tmp_path, 12, severity="error"), (Unchecked("op", "my.op"),)),
        Report("b", error="no such file"),
    ]
    found = annotations(reports, tmp_path)
    first = {kind: next(a["title"] for a in found if a["kind"] == kind) for kind in ("error", "warning")}
    assert first == {"error": "fxlint: not-checked", "warning": "fxlint: partial result"}
    assert len(found) == 27
    assert "GitHub shows ten" in format_github(reports, tmp_path)


def test_the_summary_is_appended_and_lists_everything(tmp_path, summary):
    summary.write_text("earlier")
    write_step_summary([Report("a", many(tmp_path, 30)), *every_kind(tmp_path)], tmp_path)
    text = summary.read_text(encoding="utf-8")
    assert text.startswith("earlier\n")
    assert all(f"fault number {n}." in text for n in range(30))
    assert all(words in text for words in ("partial", "too many paths", "look again", "x / x.norm()"))


def test_the_summary_makes_no_markup_of_the_users_text(tmp_path, summary):
    write_step_summary(hostile(tmp_path), tmp_path)
    page = MarkdownIt().render(summary.read_text(encoding="utf-8"))
    assert set(re.findall(r"<(\w+)", page)) == {"h2", "pre", "code", "details", "summary", "b"}
    assert page.count("<details>") == page.count("</details>") == 3


def test_the_summary_stays_within_githubs_limit_and_says_what_is_missing(tmp_path, summary):
    summary.write_bytes(b"x" * ((1 << 20) - 5000))
    write_step_summary([Report("a", many(tmp_path, 30))], tmp_path)
    assert summary.stat().st_size <= 1 << 20
    text = summary.read_text(encoding="utf-8")
    assert text.count("<details>") + int(re.search(r"(\d+) more did not fit", text)[1]) == 30


def test_outside_github_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    write_step_summary([Report("a")], tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_summary_that_cannot_be_written_names_the_cause(tmp_path, summary):
    summary.mkdir()
    with pytest.raises(UsageError, match=r"summary\.md`, which GITHUB_STEP_SUMMARY names"):
        write_step_summary([Report("a")], tmp_path)
