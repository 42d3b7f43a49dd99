"""The warnings and log lines of compiled code, each given once in a process."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Hashable, Iterable

from fxlint.finding import Finding, HazardWarning, Location, Unchecked
from fxlint.report.source import position
from fxlint.report.text import format_finding

_MAX_GAPS_NAMED = 3

log = logging.getLogger("fxlint")
_said: set[Hashable] = set()


def warn_of(findings: Iterable[Finding]) -> None:
    raised: list[HazardWarning] = []
    for finding in findings:
        if _is_news((finding.rule, finding.severity == "note", finding.file, finding.line)):
            text = format_finding(finding)
            try:
                warnings.warn_explicit(text, HazardWarning, finding.file or "<unknown>", finding.line or 0)
            except HazardWarning as warning:  # As under `-W error`. The first must not hide the others.
                if finding.advisory:
                    log.warning("%s", text)
                else:
                    raised.append(warning)
    if raised:
        raise HazardWarning("\n\n".join(map(str, raised)))


def log_gaps(state: str, gaps: Iterable[Unchecked]) -> None:
    """Logged, so that `-W error` fails on hazards alone. `state` is `unchecked` or `unguarded`."""
    texts = [
        gap.detail + (f" ({position(Location(gap.file, gap.line))})" if gap.file and gap.line else "")
        for gap in gaps
        if _is_news(gap)
    ]
    if len(texts) > _MAX_GAPS_NAMED:
        log.info("fxlint left %s: %s", state, "; ".join(texts[_MAX_GAPS_NAMED:]))
        texts[_MAX_GAPS_NAMED:] = [f"and {len(texts) - _MAX_GAPS_NAMED} more, logged at level INFO"]
    if texts:
        log.warning("fxlint left %s: %s", state, "; ".join(texts))


def warn_of_failure(error: Exception, could_not: str = "check") -> None:
    log.debug("fxlint failed", exc_info=error)
    reason = f"{type(error).__name__}: {error}"
    message = f"fxlint could not {could_not} this compiled code, which runs as usual: {reason}"
    if _is_news(message):
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _is_news(key: Hashable) -> bool:
    is_new = key not in _said
    _said.add(key)
    return is_new
