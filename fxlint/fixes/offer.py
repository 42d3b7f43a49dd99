"""Proposals as the `Fix` that a report carries."""

from __future__ import annotations

import os
from collections.abc import Sequence

from fxlint.analysis.result import Analysis
from fxlint.finding import Fix
from fxlint.repairs.choosing import proposals_for
from fxlint.repairs.proposal import Proposal
from fxlint.rules._findings import flagged_in
from fxlint.source.edits import digest_of, edits_between, text_of
from fxlint.source.overlay import Texts
from fxlint.witness.search import Key, key_of


def fix_of(chain: Sequence[Proposal], texts: Texts, evidence: str) -> Fix:
    title = ", and ".join(dict.fromkeys(each.title for each in chain))
    choice = "; ".join(dict.fromkeys(each.choice for each in chain if each.choice)) or None
    edits = tuple(edit for file, text in texts.items() for edit in edits_between(file, text_of(file), text))
    return Fix(title, choice, evidence, edits, tuple((file, digest_of(text_of(file))) for file in texts))


def untried_in(analyses: Sequence[Analysis]) -> dict[Key, tuple[Fix, ...]]:
    """For a caller that tries them in another process."""
    found: dict[Key, tuple[Fix, ...]] = {}
    for flagged, analysis in ((each, one) for one in analyses for each in flagged_in(one)):
        if flagged.finding.severity != "note" and key_of(flagged.finding) not in found:
            found[key_of(flagged.finding)] = tuple(
                fix_of([each], {os.path.realpath(each.file): each.edited_text()}, "")
                for each in proposals_for(flagged, analysis)
            )
    return found
