"""SARIF. With SARIF_SCHEMA naming the schema's file, every log here is also validated against it."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from fxlint.finding import Finding, Location
from fxlint.report.result import Report
from fxlint.report.sarif import format_sarif
from fxlint.rules._comments import every_rule
from tests.report.reporting import MODEL, dependency_finding, every_kind, hostile, own_finding, span, written


def run_of(reports, root):
    """The log's one run, checked for what code scanning requires of any upload."""
    log = json.loads(format_sarif(reports, root))
    if schema := os.environ.get("SARIF_SCHEMA"):
        import jsonschema

        jsonschema.validate(
            log, json.loads(Path(schema).read_bytes()), format_checker=jsonschema.FormatChecker()
        )
    assert log["version"] == "2.1.0"
    assert log["$schema"]
    (run,) = log["runs"]
    for result in run["results"]:
        assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"]
        assert result["level"] in ("error", "warning", "note")
        assert result["message"]["text"]
        for location in [result["locations"][0], *result.get("relatedLocations", []), *flow_of(result)]:
            uri, line = place(location)
            assert re.fullmatch(r"(file://)?[\w./%~-]+", uri, re.ASCII)
            assert line >= 1
    assert len({str(result["partialFingerprints"]) for result in run["results"]}) == len(run["results"])
    return run


def result_of(finding, root):
    (result,) = run_of([Report("model.py:pool", (finding,))], root)["results"]
    return result


def place(location):
    physical = location["physicalLocation"]
    return physical["artifactLocation"]["uri"], physical["region"]["startLine"]


def flow_of(result):
    threads = (flow["threadFlows"][0] for flow in result.get("codeFlows", []))
    return [step["location"] for thread in threads for step in thread["locations"]]


def test_a_clean_run_has_help_for_every_rule(tmp_path):
    run = run_of([Report("a")], tmp_path)
    assert run["results"] == []
    assert run["invocations"][0]["executionSuccessful"]
    rules = {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}
    for name, rule in every_rule().items():
        assert rules[name]["shortDescription"]["text"] == rule.summary
        assert 20 < len(rules[name]["fullDescription"]["text"]) <= 1024
        assert rule.explanation in rules[name]["help"]["markdown"]
        assert "```" not in rules[name]["help"]["text"]


def test_a_finding_has_its_span_and_its_chain_as_a_code_flow(tmp_path):
    result = result_of(own_finding(tmp_path), tmp_path)
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "model.py", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 3, "startColumn": 12, "endLine": 3, "endColumn": 31},
    }
    assert "help: clamp it" in result["message"]["text"]
    assert [(place(step)[1], step["message"]["text"]) for step in flow_of(result)] == [
        (3, "`slot` can miss a row"),
        (2, "a count from 0"),
        (3, "`hits` can be 0"),
        (4, "the cast makes it an index"),
    ]


def test_a_fault_in_a_dependency_is_at_the_call_and_shows_the_librarys_line(tmp_path):
    result = result_of(dependency_finding(tmp_path), tmp_path)
    assert place(result["locations"][0]) == ("model.py", 5)
    assert [place(step) for step in flow_of(result)] == [("model.py", 5), ("library/ops.py", 2)]
    assert result["relatedLocations"][0]["physicalLocation"]["region"]["snippet"]["text"] == "x / x.norm()"
    assert "library/ops.py:2" in result["message"]["text"]


def test_the_log_is_the_same_in_another_checkout(tmp_path):
    first, second = (format_sarif(every_kind(root), root) for root in (tmp_path / "a", tmp_path / "b/c"))
    assert first == second


def test_fingerprints_survive_moved_lines_and_tell_twins_apart(tmp_path):
    finding = own_finding(tmp_path)
    before = result_of(finding, tmp_path)["partialFingerprints"]
    moved = span(written(tmp_path / "model.py", "import torch\n\n" + MODEL), "values.sum() / hits")
    twins = (replace(finding, location=moved), replace(finding, location=replace(moved, column=13)))
    first, second = run_of([Report("t", twins)], tmp_path)["results"]
    assert first["partialFingerprints"] == before != second["partialFingerprints"]


def test_paths_are_uris_from_the_top_of_the_repository(tmp_path):
    (tmp_path / ".git").mkdir()
    result = result_of(own_finding(tmp_path / "ml", "my modèle#1.py"), tmp_path / "ml")
    assert place(result["locations"][0]) == ("ml/my%20mod%C3%A8le%231.py", 3)


def test_failures_and_gaps_are_notifications_and_results(tmp_path):
    run = run_of(every_kind(tmp_path), tmp_path)
    (invocation,) = run["invocations"]
    assert not invocation["executionSuccessful"]
    assert [each["level"] for each in invocation["toolExecutionNotifications"]] == [
        "warning",
        "warning",
        "error",
    ]
    assert [each["ruleId"] for each in run["results"][2:]] == ["unchecked", "unchecked", "not-checked"]
    assert [each["status"] for each in run["properties"]["targets"]] == ["complete", "partial", "failed"]


@pytest.mark.parametrize("location", [None, Location("<string>", 0), Location("/opt/elsewhere.py", 4)])
def test_every_result_has_a_place(tmp_path, location):
    finding = Finding("domain", "warning", "m", "", location)
    assert result_of(finding, tmp_path)["locations"]
    written(tmp_path / "model.py", MODEL)
    assert place(result_of(finding, tmp_path)["locations"][0]) == ("model.py", 1)


def test_messages_hold_no_links_or_placeholders(tmp_path):
    text = run_of(hostile(tmp_path), tmp_path)["results"][0]["message"]["text"]
    assert r"\[e\](f) {{0}}" in text
    plain = result_of(replace(own_finding(tmp_path), message="in [0, 1]"), tmp_path)
    assert plain["message"]["text"].startswith("in [0, 1]")
