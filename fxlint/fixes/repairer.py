"""Tries the proposals for each finding of a program, and keeps the best that passes every test.

One fault can hide the next, or share its failing input with another. A repair is then a chain of proposals,
and it is the chain that must pass.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

from fxlint.capture.core.program import Program, is_weightless
from fxlint.capture.eager.copies import in_dtype, materialised
from fxlint.config import Options
from fxlint.errors import TargetError
from fxlint.finding import Finding, Fix
from fxlint.fixes.agreement import Failing, Ordinary, Rejected
from fxlint.fixes.offer import fix_of
from fxlint.fixes.request import Fixing
from fxlint.fixes.version import Version, for_trials
from fxlint.guesses import with_optional_inputs
from fxlint.repairs.code import Code
from fxlint.repairs.proposal import Proposal
from fxlint.report.result import Report
from fxlint.source.edits import text_of
from fxlint.source.overlay import Texts, loaded_functions, overlaid
from fxlint.torch_compat.wrappers import is_opaque
from fxlint.witness.search import Key, key_of
from fxlint.witness.suspects import Sign

_LONGEST_CHAIN, _MOST_TRIES = 5, 14
_MODERATE = 1e4
"""A repair whose values at the failing input are this many times the usual ones gives way to a milder one."""
_MOST_CORRECTION = 0.01
_WITHOUT_A_FORM = ("nonzero-in-grad-path", "blocked-gradient")
_ONLY_AT_BUILDING = "uninitialized-read"
_ONLY_BY_TRIAL = "cancellation"
"""A repair can clear this warning and leave the result wrong."""


class Repairer:
    def __init__(
        self, program: Program, rebuild: Callable[[], Program], options: Options, fixing: Fixing
    ) -> None:
        self._program, self._rebuild, self._options, self._fixing = program, rebuild, options, fixing

    def with_fixes(self, report: Report) -> Report:
        return replace(report, findings=tuple(map(self._with_fix, report.findings)))

    def objection(self, edited: Texts) -> str | None:
        """Why an edit does not hold for this target, which may not be the one that it was made for."""
        if self._obstacle:
            return self._obstacle
        try:
            for bench in self._benches:
                bench.vet(edited)
        except Rejected as reason:
            return str(reason)
        return None

    def _with_fix(self, finding: Finding) -> Finding:
        if finding.severity == "note" or Code.at(finding.location) is None:
            return finding
        found: Fix | str | None = self._obstacle and f"no repair was tried, since {self._obstacle}"
        for bench in () if found else self._benches:
            if own := next(
                (each for each in bench.original.warnings if key_of(each) == key_of(finding)), None
            ):
                try:
                    found = _Search(bench, own).run()
                except Exception as error:  # The finding stands, whatever becomes of its repair.
                    if os.environ.get("FXLINT_DEBUG"):
                        raise
                    found = (
                        f"no repair is offered, since trying one failed with {type(error).__name__}: {error}"
                    )
                break
        if isinstance(found, str):
            return replace(finding, notes=(*finding.notes, found)) if self._fixing.is_asked_for else finding
        return replace(finding, fix=found)

    @cached_property
    def _obstacle(self) -> str | None:
        if is_weightless(self._program):
            return "the model is too large to run"
        return (
            "an input is not a plain tensor" if any(map(is_opaque, self._program.inputs.values())) else None
        )

    @cached_property
    def _benches(self) -> list[_Bench]:
        benches = [_Bench(self._program, self._rebuild, self._options)]
        if fuller := with_optional_inputs(self._program):
            with suppress(TargetError):  # The check has not used these inputs either.
                benches.append(_Bench(fuller, self._rebuild, self._options))
        return benches


class _Bench:
    """One call of the original, with all that an edited version is held against."""

    def __init__(self, program: Program, rebuild: Callable[[], Program], options: Options) -> None:
        self._rebuild, self._dtype, self.options = rebuild, options.dtype, for_trials(options)
        self.originals: dict[str, str] = {}
        self._functions_in = cache(loaded_functions)
        self.original = Version(self._prepared(program), self.options, {}, {})

    @cached_property
    def ordinary(self) -> Ordinary:
        return Ordinary(self.original)

    def version(self, texts: Texts, stack: ExitStack, *, is_rebuilt: bool = False) -> Version:
        """The overlay stays in place for as long as the stack does."""
        self.originals = {file: text_of(file) for file in texts} | self.originals
        try:
            stack.enter_context(overlaid(texts, self._functions_in))
            program = self._prepared(self._rebuild()) if is_rebuilt else self.original.program
            version = Version(program, replace(self.options, confirm=False), texts, self.originals)
        except (TargetError, ValueError) as error:
            raise Rejected(f"it does not run: {str(error).splitlines()[0]}") from None
        if len(version.report.unchecked) > len(self.original.report.unchecked):
            raise Rejected("it leaves more of the program unchecked")
        return version

    def vet(self, edited: Texts) -> None:
        known, ordinary = set(map(key_of, self.original.warnings)), self.ordinary
        with ExitStack() as stack:
            version = self.version(edited, stack)
            if new := next((each for each in version.warnings if version.key(each) not in known), None):
                raise Rejected(f"it brings a new warning, {new.rule}")
            ordinary.difference()

    def _prepared(self, program: Program) -> Program:
        program = materialised(program)
        return in_dtype(program, self._dtype) if self._dtype else program


@dataclass(frozen=True)
class _Passed:
    chain: tuple[Proposal, ...]
    texts: Texts
    evidence: str
    excess: float

    @property
    def keeps_the_function(self) -> bool:
        return self.chain[0].choice is None


class _Search:
    def __init__(self, bench: _Bench, finding: Finding) -> None:
        self._bench, self._finding, self._tries = bench, finding, 0
        self._others = set(map(key_of, bench.original.warnings)) - {key_of(finding)}
        self._is_rebuilt = finding.rule == _ONLY_AT_BUILDING
        self._reasons: list[str] = []
        self._failing: Failing | None = None

    def run(self) -> Fix | str | None:
        """The repair, or why there is none, or None if nothing was proposed."""
        original, bench = self._bench.original, self._bench
        if not original.proposals(self._finding):
            return None
        if original.follows_from(self._finding, _WITHOUT_A_FORM):
            return "no repair is offered, since its cause has a warning that needs another design"

        def is_own(finding: Finding) -> bool:
            return key_of(finding) == key_of(self._finding)

        # An input that fails for this reason alone lets the repair stand alone.
        witnesses = original.witnesses(is_own, alone=True) if self._others else []
        witnesses = witnesses or original.witnesses(is_own)
        usable = [each for each in witnesses if each.symptom.sign is not Sign.STALE_MEMORY]
        self._failing = Failing(usable[0], original, bench.ordinary) if usable else None
        if self._failing is None and self._finding.rule == _ONLY_BY_TRIAL:
            return "no repair is offered, since no failing input was found to try one on"
        self._ordinary = bench.ordinary
        passed = []
        with ExitStack() as stack:
            chains = self._chains(original, self._finding, ())
            stack.callback(chains.close)
            for each in chains:
                passed.append(each)
                if each.excess <= _MODERATE or each.keeps_the_function:
                    break
        if not passed:
            return f"no repair is offered: {self._reasons[0]}" if self._reasons else None
        best = min(passed, key=lambda each: (not each.keeps_the_function, each.excess))
        return fix_of(best.chain, best.texts, best.evidence)

    def _chains(
        self, version: Version, finding: Finding, chain: tuple[Proposal, ...]
    ) -> Generator[_Passed, None, None]:
        for proposal in version.proposals(finding) if len(chain) < _LONGEST_CHAIN else ():
            self._tries += 1
            if self._tries > _MOST_TRIES:
                return
            texts = {**version.texts, os.path.realpath(proposal.file): proposal.edited_text()}
            with ExitStack() as stack:
                try:
                    edited = self._bench.version(texts, stack, is_rebuilt=self._is_rebuilt)
                    yield from self._judged(edited, version, finding, (*chain, proposal))
                except Rejected as reason:
                    self._reasons.append(f'"{(*chain, proposal)[0].title}" was tried, and {reason}')

    def _judged(
        self, edited: Version, earlier: Version, finding: Finding, chain: tuple[Proposal, ...]
    ) -> Iterator[_Passed]:
        def going_on(left: list[Finding], otherwise: str) -> Iterator[_Passed]:
            # The op that was just edited would only get the same repair again.
            if left and not (
                edited.key(left[0]) == earlier.key(finding) and self._is_edited(left[0], edited, chain[-1])
            ):
                yield from self._chains(edited, left[0], chain)
            raise Rejected(otherwise)

        if left := [each for each in edited.warnings if edited.key(each) not in self._others]:
            is_same = edited.key(left[0]) == key_of(self._finding)
            yield from going_on(
                left, "the warning stays" if is_same else f"it brings a new warning, {left[0].rule}"
            )
        after = self._failing and self._failing.outcome()
        if self._failing and after is None:
            yield from going_on(
                [each for each in edited.warnings if edited.proposals(each)], "the failing input still fails"
            )
        difference, is_by_twin = (0.0, False) if self._is_rebuilt else self._ordinary.difference()
        if is_by_twin and difference > _MOST_CORRECTION and self._finding.trigger != "example":
            raise Rejected(
                f"it corrects ordinary results by {difference:.0%}, which trained weights may rely on"
            )
        is_true = bool(self._failing and after and self._failing.gives_true_result(after))
        if others := edited.witnesses(lambda each: self._is_in_question(each, edited)):
            yield from going_on([each.finding for each in others], f"it then {others[0].sentence}")
        excess = self._failing.excess(after) if self._failing and after else 0
        yield _Passed(chain, edited.texts, self._evidence(difference, is_by_twin, is_true), excess)

    def _is_edited(self, finding: Finding, version: Version, proposal: Proposal) -> bool:
        code = Code.at(finding.location)
        return code is None or code.text not in self._bench.originals[os.path.realpath(proposal.file)]

    def _is_in_question(self, finding: Finding, version: Version) -> bool:
        """Whether a fresh search should try a note: the fault may only have lost its cause, or have moved."""
        key = version.key(finding)
        is_known = key in self._known_notes and key[1:] != key_of(self._finding)[1:]
        return finding.severity == "note" and not is_known and key not in self._others

    @cached_property
    def _known_notes(self) -> set[Key]:
        return set(map(key_of, self._bench.original.report.findings))

    def _evidence(self, difference: float, is_by_twin: bool, is_true: bool) -> str:
        if self._is_rebuilt:
            return "verified: the warning is gone, and the model built anew has no other"
        if self._failing is None:
            first = "the warning is gone, though no failing input was found to try"
        else:
            what = "the true result" if is_true else "finite results"
            first = (
                f"the failing input now gives {what}"
                + (" and finite gradients" if is_true else " and gradients") * self._failing.has_gradients
            )
        if is_by_twin:
            return f"verified: {first}; ordinary results are closer to float64's than before"
        second = f"differ by at most {difference:.0e}".replace("e-0", "e-") if difference else "are the same"
        return f"verified: {first}; ordinary results {second}"
