"""docs/reference/rules.md is generated from the rules' docstrings."""

import runpy

from fxlint.rules._comments import every_rule
from tests.files import ROOT

SCRIPT = runpy.run_path(str(ROOT / "docs" / "make_rules.py"))


def test_the_page_is_current():
    assert SCRIPT["PAGE"].read_text(encoding="utf-8") == SCRIPT["rules_page"](), (
        "docs/reference/rules.md is out of date; run `python docs/make_rules.py`"
    )


def test_each_rule_has_one_section_and_a_link_to_it():
    page = SCRIPT["rules_page"]()
    assert [line[3:] for line in page.splitlines() if line.startswith("## ")] == list(every_rule())
    assert all(f"](#{name})" in page for name in every_rule())
