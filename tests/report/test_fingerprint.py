"""What changes a finding's fingerprint, and what does not."""

import sys
from dataclasses import replace

import pytest

from fxlint.finding import Finding, Location
from fxlint.report.fingerprint import fingerprint

SOURCE = """\
class Net:
    def forward(self, x, n):
        y = scale(x / n, mode='a')
        return y
"""


def located(file, source, needle="x / n", encoding="utf-8"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(source.encode(encoding))
    line, text = next((n, text) for n, text in enumerate(source.splitlines(), 1) if needle in text)
    return Location(str(file), line, text.index(needle) + 1)


def finding_at(location, *stack):
    return Finding("div-by-zero", "warning", "message", "help", location, stack=stack)


def of(root, source, name="pkg/net.py", **how):
    return fingerprint(finding_at(located(root / name, source, **how)), root)


def test_the_value_is_pinned_since_baselines_store_it(tmp_path):
    assert of(tmp_path, SOURCE) == "6b96e3b1c79eabe710d8b8b84400acc5"


@pytest.mark.parametrize(
    ("source", "encoding"),
    [
        ("import os\n\n\n" + SOURCE, "utf-8"),
        (SOURCE.replace("\n", "\r\n"), "utf-8-sig"),
        (SOURCE.replace("    ", "\t"), "utf-8"),
        ("# coding: latin-1\n# caf\xe9\n" + SOURCE, "latin-1"),
        (SOURCE.replace("scale(x / n, mode='a')", 'scale(  # why\n  (x / n),\n  mode="a",\n)'), "utf-8"),
        pytest.param(
            SOURCE.replace("'a')\n        return y", "'a'); return y"),
            "utf-8",
            marks=pytest.mark.xfail(sys.version_info < (3, 11), reason="its baselines know no columns"),
        ),
        (SOURCE.replace("y = ", "é = 'éééé'; y = "), "utf-8"),
        (SOURCE.replace("y = ", "if n: y = "), "utf-8"),
        (SOURCE.replace("y = ", "try: pass\n        except E:\n            y = "), "utf-8"),
        (SOURCE.replace("y = ", "match n:\n          case 1:\n            y = "), "utf-8"),
    ],
)
def test_layout_and_checkout_path_do_not_count(tmp_path, source, encoding):
    assert of(tmp_path / "b" / "c", source, encoding=encoding) == of(tmp_path / "a", SOURCE)


@pytest.mark.parametrize(
    ("old", "new"), [("Net", "Other"), ("forward", "step"), ("'a'", "'b'"), ("x / n", "x / n + 1")]
)
def test_the_function_and_statement_count(tmp_path, old, new):
    assert of(tmp_path / "b", SOURCE.replace(old, new)) != of(tmp_path / "a", SOURCE)


def test_the_rule_and_file_count_but_the_words_do_not(tmp_path):
    finding = finding_at(located(tmp_path / "pkg/net.py", SOURCE))
    same = replace(finding, message="other", help="other", severity="error", module="a.b")
    assert fingerprint(same, tmp_path) == fingerprint(finding, tmp_path)
    assert fingerprint(replace(finding, rule="domain"), tmp_path) != fingerprint(finding, tmp_path)
    assert of(tmp_path, SOURCE, "pkg/other.py") != fingerprint(finding, tmp_path)


def test_a_header_does_not_depend_on_its_block(tmp_path):
    assert of(tmp_path / "a", "if x / n:\n    a()\n") == of(tmp_path / "b", "if x / n:\n    b()\nelse: c()\n")


def test_a_linked_root_is_the_same_project(tmp_path):
    finding = finding_at(located(tmp_path / "real/net.py", SOURCE))
    (tmp_path / "link").symlink_to(tmp_path / "real")
    assert fingerprint(finding, tmp_path / "link") == fingerprint(finding, tmp_path / "real")


def test_a_fault_in_a_dependency_is_told_by_the_call_and_not_by_the_environment(tmp_path):
    def through(root, environment, call):
        library = located(tmp_path / environment / "lib/net.py", SOURCE)
        return fingerprint(
            finding_at(library, located(tmp_path / root / "m.py", call, "net")), tmp_path / root
        )

    first = through("a", "a/.venv/lib/python3.11/site-packages", "net(x)\n")
    assert through("b", "usr/dist-packages", "\nnet( x )\n") == first
    assert through("c", "usr/dist-packages", "net(y)\n") != first


def test_findings_without_source_have_one_too(tmp_path):
    places = [
        None,
        # FX keeps the source of the graphs that other tests make, under low numbers.
        Location("<eval_with_key>.1000003", 4),
        Location("<eval_with_key>.1000009", 4),
        Location("a.py", 1),
    ]
    nowhere, first, second, gone = (fingerprint(finding_at(each), tmp_path) for each in places)
    assert first == second
    assert len({nowhere, first, gone}) == 3
