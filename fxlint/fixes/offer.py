"""A chain of proposals that has passed, as the `Fix` that a report carries."""

from __future__ import annotations

from collections.abc import Sequence

from fxlint.finding import Fix
from fxlint.repairs.proposal import Proposal
from fxlint.source.edits import digest_of, edits_between, text_of
from fxlint.source.overlay import Texts


def fix_of(chain: Sequence[Proposal], texts: Texts, evidence: str) -> Fix:
    title = ", and ".join(dict.fromkeys(each.title for each in chain))
    choice = "; ".join(dict.fromkeys(each.choice for each in chain if each.choice)) or None
    edits = tuple(edit for file, text in texts.items() for edit in edits_between(file, text_of(file), text))
    return Fix(title, choice, evidence, edits, tuple((file, digest_of(text_of(file))) for file in texts))
