"""The fields of a report, apart from its rendering."""

from __future__ import annotations

from dataclasses import dataclass, field

from fxlint.finding import Bounds, Finding, LayerRange, Location, Status, TensorRange, Unchecked
from fxlint.suppressions import CommentUse


@dataclass(frozen=True)
class ReportData:
    target: str = ""
    findings: tuple[Finding, ...] = ()
    """Errors, warnings and notes."""
    unchecked: tuple[Unchecked, ...] = ()
    outputs: tuple[Bounds, ...] = ()
    """The proven range of each output tensor."""
    assumptions: tuple[str, ...] = ()
    inferred: tuple[str, ...] = ()
    """The specs of the inputs that nobody gave, as `--input` takes them."""
    inferred_init: tuple[str, ...] = ()
    """The constructor arguments that nobody gave, as `--init` takes them."""
    proven_safe: int = 0
    """How many risky operations were proven safe."""
    suppressed: int = 0
    """How many errors and warnings were hidden by a comment, or for being in a dependency."""
    baselined: int = 0
    """How many findings were left out because the baseline holds them."""
    comment_use: CommentUse = field(default_factory=CommentUse, repr=False, compare=False)
    ranges: tuple[TensorRange, ...] = ()
    layers: tuple[LayerRange, ...] = ()
    error: str | None = None
    """Why the target could not be checked."""
    error_location: Location | None = None
    reached: frozenset[tuple[str, str]] = field(default=frozenset(), repr=False, compare=False)
    """The file and the name of each top-level class and function whose code was analysed."""
    definition: str = field(default="", repr=False)
    """What the coverage calls the target, if not by its own name."""
    called_by: str = field(default="", repr=False)
    """The test whose call was the example, if any was."""
    accepted: frozenset[tuple[str, int]] = field(default=frozenset(), repr=False, compare=False)
    """The fingerprint of each of the `baselined` findings, and which copy it is."""
    is_swept: bool = field(default=False, repr=False)
    """Whether it was found in a file or directory, and not named."""
    skipped: str | None = None
    """Why such a target was not analysed, in words that others may share. All of it is then `unchecked`."""
    strict: bool = False
    """Whether notes are shown, and whether they and unchecked parts fail the check."""

    @property
    def status(self) -> Status:
        if self.error is not None:
            return "failed"
        return "partial" if self.unchecked else "complete"

    @property
    def shown(self) -> tuple[Finding, ...]:
        """The errors and warnings; in a strict report, the notes too."""
        return tuple(finding for finding in self.findings if self.strict or finding.severity != "note")

    @property
    def passed(self) -> bool:
        """Whether the command line would exit with 0."""
        has_findings = any(not finding.advisory for finding in self.shown)
        return self.error is None and not has_findings and not (self.strict and self.unchecked)
