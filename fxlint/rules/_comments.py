"""The two rules that are about `# fxlint: ignore[...]` comments, and not about tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fxlint.config import COMMENT_RULES
from fxlint.finding import Finding
from fxlint.rules import Rule, all_rules
from fxlint.spelling import nearest, suggest
from fxlint.suppressions import Suppression

INVALID = Rule(
    "invalid-ignore",
    """An `# fxlint: ignore` comment that is malformed or names no rule.

    ## What it finds
    A comment for fxlint, in a file that a target runs through, that is not of the form
    `# fxlint: ignore[rule] reason`, or whose rule does not exist.

    ## Why it matters
    Such a comment hides nothing, though its author believes that it does.

    ## Example
    ```python
    mean = total / count  # fxlint: ignore
    ```

    ## Use instead
    ```python
    mean = total / count  # fxlint: ignore[div-by-zero] the loader drops empty clouds
    ```
    """,
)

UNUSED = Rule(
    "unused-ignore",
    """An `# fxlint: ignore` comment that hides nothing.

    ## What it finds
    A comment whose statement was analysed, and whose rule found nothing there in any target of the
    run. Only `fxlint check` reports it, and only if no failed, partial or omitted target may need it.

    ## Why it matters
    The comment would hide the next real fault on its line.

    ## Example
    ```python
    mean = total / count.clamp(min=1)  # fxlint: ignore[div-by-zero] the loader drops empty clouds
    ```

    ## Use instead
    ```python
    mean = total / count.clamp(min=1)
    ```
    """,
)


def every_rule() -> Mapping[str, Rule]:
    """Every rule that a finding can name, in alphabetical order."""
    return dict(sorted({**all_rules(), INVALID.name: INVALID, UNUSED.name: UNUSED}.items()))


def invalid_comment(comment: Suppression) -> Finding | None:
    if comment.rule in all_rules() or comment.rule in COMMENT_RULES:
        return None
    if comment.rule:
        message = f"unknown rule `{comment.rule}`{suggest(comment.rule, every_rule())}"
        return Finding(INVALID.name, "warning", message, "`fxlint explain` lists the rules", comment.location)
    words = re.findall(r"[\w-]+", comment.written)[1:]
    meant = nearest(words[0], all_rules()) if words else None
    advice = f"write `# fxlint: ignore[{meant or 'RULE'}] reason`"
    return Finding(INVALID.name, "warning", "this comment hides nothing as written", advice, comment.location)


def unused_comment(comment: Suppression) -> Finding:
    message = f"there is no `{comment.rule}` finding here to ignore"
    advice = "remove it from the comment, or remove the comment"
    if comment.is_idle:
        advice = "a comment covers one statement: move it to the one that is reported, or remove it"
    return Finding(UNUSED.name, "warning", message, advice, comment.location)
