"""Writes rules.md from the rules' docstrings. Run it as `python docs/make_rules.py`."""

import re
from pathlib import Path

from fxlint.rules._comments import every_rule

PAGE = Path(__file__).parent / "reference" / "rules.md"
INTRODUCTION = """\
<!-- Generated from the docstrings in fxlint/rules. Edit those, then run `python docs/make_rules.py`. -->

# Rules

```sh
fxlint explain div-by-zero
```

`fxlint explain RULE` prints a rule's section of this page. The names are those that `--select`, `--ignore`
and `# fxlint: ignore[RULE]` take.

| Rule | What it reports |
|---|---|"""


def rules_page() -> str:
    rules = every_rule().values()
    rows = [f"| [`{rule.name}`](#{rule.name}) | " + rule.summary.replace("|", r"\|") + " |" for rule in rules]
    sections = [f"## {rule.name}\n\n{rule.summary}\n\n{_demoted(rule.explanation)}" for rule in rules]
    return "\n\n".join(["\n".join([INTRODUCTION, *rows]), *sections]) + "\n"


def _demoted(markdown: str) -> str:
    return re.sub(r"(?m)^## (.*)\n+", r"### \1\n\n", markdown)


if __name__ == "__main__":
    PAGE.write_text(rules_page(), encoding="utf-8", newline="\n")
