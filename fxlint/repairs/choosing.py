"""The proposals for a finding, best first, and the advice that comes from them."""

from __future__ import annotations

import os
from dataclasses import replace

from fxlint.analysis.ir import Value
from fxlint.analysis.result import Analysis
from fxlint.finding import Finding
from fxlint.repairs import empty, guards, masks, stable_forms, widening
from fxlint.repairs.fault import Fault
from fxlint.repairs.proposal import Proposal
from fxlint.rules._findings import Flagged
from fxlint.source.edits import spliced, text_of

_FAMILIES = (stable_forms, masks, empty, widening, guards)
"""What keeps the function comes before what keeps the values, and a guard, which chooses one, comes last."""


def proposals_for(flagged: Flagged, analysis: Analysis) -> list[Proposal]:
    at = flagged.diagnosis.at
    if not isinstance(at, Value):
        return []
    fault = Fault(flagged, analysis, at)
    found = {each.edits: each for family in _FAMILIES for each in family.proposals(fault) if _is_sound(each)}
    return sorted(found.values(), key=lambda each: each.choice is not None)


def with_advice(flagged: Flagged, analysis: Analysis) -> Finding:
    """The rule's own prose stays where no proposal can be told untried."""
    finding = flagged.finding
    if finding.severity == "note":
        return finding
    try:
        best = next((each for each in proposals_for(flagged, analysis) if each.is_advice), None)
        return replace(finding, help=best.advice(finding.line)) if best else finding
    except Exception:  # Source comes in more shapes than the proposals expect, and the finding stands.
        if os.environ.get("FXLINT_DEBUG"):
            raise
        return finding


def _is_sound(proposal: Proposal) -> bool:
    """False where the layout defeats it."""
    try:
        compile(spliced(text_of(proposal.file), proposal.edits), proposal.file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return bool(proposal.edits)
