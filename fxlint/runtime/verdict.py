"""From the flags of a pass to the first place that went wrong, if anything did."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from fxlint.finding import Finding, Phase
from fxlint.report.source import position
from fxlint.runtime.buffers import Slot
from fxlint.runtime.guarded_call import CheckFlags, GuardedCall, Sources
from fxlint.runtime.knowledge import Knowledge
from fxlint.runtime.plan import Kind, Watch
from fxlint.runtime.readings import non_finite_in, read
from fxlint.runtime.rewrite import Check
from fxlint.source.sites import Site

_INTEGER_FAULTS = {
    Kind.WRAP: "an integer wrapped around here",
    Kind.CAST: "NaN, inf or too large a number was cast to an integer here",
    Kind.DIVISOR: "an integer was divided by 0 here",
    Kind.INDEX: "an index was out of range here",
    Kind.RANGE: "a tensor left its declared range",
}
_WIDEN = 'to find the line, run this batch again with `checks="unproven"`'


class Certainty(IntEnum):
    """When ranks disagree, the lowest wins: the others have inherited its NaN."""

    SOURCE = 0
    CHECK = 1
    SYMPTOM = 2


@dataclass(frozen=True)
class Fault:
    headline: str
    finding: Finding
    step: int
    certainty: Certainty


class _Failure(NamedTuple):
    """A check that has failed."""

    check: Check
    watch: Watch
    flag: float
    module: str | None

    @property
    def made(self) -> str:
        """A check of a divisor alone cannot tell which."""
        return "NaN" if math.isnan(self.flag) else "inf" if math.isinf(self.flag) else "NaN or inf"


class Judge:
    """Picks the first fault from the check flags of one guarded call."""

    def __init__(
        self,
        step: GuardedCall,
        knowledge: Knowledge,
        sources: Callable[[], Sources],
        name_of: Callable[[object], str | None],
    ) -> None:
        """`sources` surveys the inputs and weights, which is done only once something has gone wrong."""
        self._step, self._knowledge, self._sources, self._name_of = step, knowledge, sources, name_of

    def fault(self, raised_at: Iterable[tuple[str, int]] = ()) -> Fault | None:
        """`raised_at` has the lines that an exception of the call's own has passed through."""
        return self._in_forward(set(raised_at)) or self._in_backward()

    def suspect(self, error: Exception) -> Fault:
        """For a call that has failed a test of its own, which may be one for NaN."""
        failures = [each for each in self._failed_forward() if each.check.kind is Kind.NON_FINITE]
        symptom = f"the call raised {type(error).__name__}"
        if source := self._source("forward", symptom):
            return source
        if failures:
            return self._at(failures[0], "forward", f", and then {symptom}")
        finding = Finding(Kind.NON_FINITE.value, "note", f"{symptom}, and no check had failed", _WIDEN, None)
        return Fault(symptom, finding, self._step.number, Certainty.SYMPTOM)

    def _in_forward(self, raised_at: set[tuple[str, int]]) -> Fault | None:
        failures = self._failed_forward()
        live = [each for each in failures if not each.watch.is_discarded]
        decisive = next(
            (each for each in live if each.watch.is_decisive or each.watch.raises_at in raised_at), None
        )
        symptom = next(self._bad_results(live), None)
        if decisive is not None and decisive.check.kind is Kind.RANGE:
            return self._at(decisive, "forward", "")
        if decisive is not None:
            effect = _INTEGER_FAULTS.get(decisive.check.kind, "").replace(" here", "")
            earlier = [each for each in live[: live.index(decisive)] if each.watch.leads_to_fault]
            first = (*earlier, decisive)[0]
            outcome = f", and then {effect}" if first is not decisive and effect else ""
            outcome = outcome if effect else ", and the values computed from it are wrong"
            is_from_nan = any(each.check.kind in (Kind.CAST, Kind.NON_FINITE) for each in (first, decisive))
            source = self._source("forward", effect or "the result is wrong") if is_from_nan else None
            return source or self._at(first, "forward", outcome)
        if symptom is None:
            return None
        key, held = symptom
        where = f"the buffer `{key.name}`" if isinstance(key, Slot) else _output(key)
        failures.sort(key=lambda each: (each.watch.is_discarded, not each.watch.may_reach_output))
        return self._blamed("forward", failures, where, held, self._knowledge.totals.get(str(key)))

    def _bad_results(self, live: list[_Failure]) -> Iterator[tuple[object, set[str]]]:
        """The outputs and buffers that hold NaN or inf, other than on purpose."""
        spoiling = [each for each in live if each.watch.may_reach_output]
        for key, held in non_finite_in(self._step.forward.results):
            name = key.name if isinstance(key, Slot) else str(key)
            unmeant = held - self._knowledge.meant.get(name, set())
            # -inf is a mask, unless it is a sum or something has gone wrong on the way.
            may_be_mask = name not in self._knowledge.totals and all(each.made == "NaN" for each in spoiling)
            if not unmeant or (unmeant == {"-inf"} and may_be_mask):
                continue
            if isinstance(key, Slot):
                sources = self._sources()
                before = dict(non_finite_in(sources.buffers + sources.parameters)).get(name, set())
                if "nan" in before or not (unmeant := unmeant - before):
                    continue  # It is not this call's doing.
            yield key, unmeant
        # A program may return `float("nan")` for a metric that it has no data for.
        read(each.reading for each in self._step.read_out_surveys)
        is_read_out = any(non_finite_in(self._step.read_out_surveys))
        if self._step.numbers and (spoiling or is_read_out or self._source("forward", "")):
            yield from ((name, {str(number)}) for name, number in self._step.numbers.items())

    def _in_backward(self) -> Fault | None:
        backward = self._step.backward
        bad = next(non_finite_in(backward.results), None)
        if bad is None:
            return None
        failures = [each for flags in backward.flags for each in self._failed_backward(flags)]
        if _may_be_loss_scaling(self._step.scaler):
            failures = [each for each in failures if not _may_be_overflow(each)]
            if not failures:
                return None
        where = f"the gradient of `{name}`" if (name := self._name_of(bad[0])) else "a gradient"
        seeds = [] if failures else self._step.seed_surveys()
        read(each.reading for each in seeds)
        if seed := next(non_finite_in(seeds), None):
            message = f"the gradient of {_output(seed[0])} held {_spoken(seed[1])} when it arrived"
            finding = Finding(
                "non-finite-input", "error", message, "guard the loss as well", None, "backward"
            )
            return Fault(
                f"it did not start in this model: {message}", finding, self._step.number, Certainty.SOURCE
            )
        hidden = sorted(self._failed_forward(), key=lambda each: each.watch.is_discarded)
        return self._blamed("backward", [*failures, *hidden], where, bad[1])

    def _blamed(
        self,
        phase: Phase,
        failures: list[_Failure],
        where: str,
        held: set[str],
        sum_of_mask: Site | None = None,
    ) -> Fault:
        symptom = f"{where} holds {_spoken(held)}"
        first = next((each for each in failures if each.check.kind is Kind.NON_FINITE), None)
        if source := self._source(phase, symptom, only_if_sure=first is not None):
            return source
        if first is not None:
            return self._at(first, phase, f", and reached {where}")
        if sum_of_mask is not None and "nan" not in held:
            finding = Finding(
                "inf-arithmetic",
                "error",
                "this adds up values that a mask has made infinite",
                "leave the masked positions out of the sum, or mask with a finite number",
                sum_of_mask.location,
                stack=sum_of_mask.stack[1:],
                module=sum_of_mask.module,
                confirmed=True,
            )
            return Fault(symptom, finding, self._step.number, Certainty.CHECK)
        message = f"{symptom}, and it started at none of the operations that were checked"
        suspects = tuple(
            f"`{each.rule}` at {position(each.location)} has no check: {each.message}"
            for each in self._knowledge.unguarded.values()
            if each.location
        )
        finding = Finding(Kind.NON_FINITE.value, "error", message, _WIDEN, None, phase, notes=suspects)
        return Fault(symptom, finding, self._step.number, Certainty.SYMPTOM)

    def _source(self, phase: Phase, symptom: str, only_if_sure: bool = True) -> Fault | None:
        """An input or a weight that was not finite to begin with."""
        sources, handled = self._sources(), self._knowledge.handled
        inputs, buffers = (
            list(non_finite_in(each, with_masks=False)) for each in (sources.inputs, sources.buffers)
        )
        suspects = [("weight", *each) for each in non_finite_in(sources.parameters)]
        suspects += [
            ("input", name, held) for name, held in inputs if held != {"-inf"} and name not in handled
        ]
        if not only_if_sure:  # A log-probability may be -inf, and a buffer may have had no part in it.
            suspects += [("buffer", name, held) for name, held in buffers if "nan" in held]
            suspects += [*(("input", *each) for each in inputs), *(("buffer", *each) for each in buffers)]
        if not suspects:
            return None
        kind, name, held = suspects[0]
        site = self._knowledge.first_use.get(str(name), Site())
        others = [f"`{other}`" for each_kind, other, _ in suspects[1:] if each_kind == kind and other != name]
        finding = Finding(
            "non-finite-input" if kind == "input" else "non-finite-weight",
            "error",
            f"the {kind} `{name}` already held {_spoken(held)} when the model was called",
            "look at the data, and with `fxlint.verify_transfers()` at its copy to the device"
            if kind == "input"
            else "look at the last optimizer step, the checkpoint or the initialisation",
            site.location,
            phase,
            site.stack[1:],
            notes=(f"so did {', '.join(others[:3])}{' and more' * (len(others) > 3)}",) if others else (),
            module=site.module if kind == "input" else str(name).rpartition(".")[0] or None,
        )
        headline = (
            f"{symptom}, but it did not start in this step's computation: the {kind} `{name}` was not finite"
        )
        return Fault(headline, finding, self._step.number, Certainty.SOURCE)

    def _at(self, failure: _Failure, phase: Phase, outcome: str) -> Fault:
        check, finding = failure.check, failure.watch.finding
        what = _INTEGER_FAULTS.get(check.kind) or f"{failure.made} started here"
        module = ".".join(filter(None, (failure.module, check.origin.site.module))) or None
        if not failure.watch.is_explained and finding.rule == check.kind.value:
            finding = replace(finding, message=what.replace(" here", f" at this {check.watch.operation}"))
        finding = replace(finding, severity="error", phase=phase, module=module, confirmed=True)
        return Fault(what + outcome, finding, self._step.number, Certainty.CHECK)

    def _failed_forward(self) -> list[_Failure]:
        return [
            _Failure(check, self._knowledge.about(check), flag, flags.module)
            for flags in self._step.forward.flags
            for check, flag in zip(flags.checks, flags.reading.values, strict=False)
            if flag
        ]

    def _failed_backward(self, flags: CheckFlags) -> Iterator[_Failure]:
        values = flags.reading.values[: 2 * len(flags.checks)]
        for check, arriving, leaving in reversed(
            list(zip(flags.checks, values[::2], values[1::2], strict=True))
        ):
            if leaving and not arriving:
                yield _Failure(check, self._knowledge.about(check), leaving, flags.module)


def _output(path: object) -> str:
    return f"`output{path}`" if path else "the output"


def _spoken(held: set[str]) -> str:
    return "NaN" if "nan" in held else " and ".join(sorted(held, reverse=True))


def _may_be_loss_scaling(scaler: Any) -> bool:
    """Once the scale has fallen below 1, it is no longer what makes the gradients overflow."""
    return scaler is not None and scaler.get_scale() >= 1


def _may_be_overflow(failure: _Failure) -> bool:
    is_narrow = failure.watch.finding.dtype == "float16"
    return failure.watch.is_overflow or (
        is_narrow and (failure.made == "inf" or not failure.watch.is_pointwise)
    )
