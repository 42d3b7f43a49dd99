"""A repair, in words and as a diff."""

from __future__ import annotations

import textwrap

from fxlint.finding import Fix
from fxlint.report.source import display_path
from fxlint.source.edits import spliced, text_of, unified_diff


def headline(fix: Fix) -> str:
    return f"{fix.title} ({fix.choice})" if fix.choice else fix.title


def edited_texts(fix: Fix) -> dict[str, str]:
    return {file: spliced(text_of(file), (e for e in fix.edits if e.file == file)) for file, _ in fix.digests}


def diff_of(fix: Fix) -> str:
    texts = edited_texts(fix)
    return "".join(unified_diff(display_path(file), text_of(file), text) for file, text in texts.items())


def changed_lines(fix: Fix) -> list[str]:
    """The lines that go and those that come, without their common indent."""
    lines = [
        each
        for each in diff_of(fix).split("\n")
        if each[:1] in ("+", "-") and each[:4] not in ("+++ ", "--- ")
    ]
    code = textwrap.dedent("\n".join(each[1:] for each in lines)).split("\n")
    return [f"{line[0]} {text}" for line, text in zip(lines, code, strict=True)]
