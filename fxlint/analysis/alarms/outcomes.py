"""Where each alarm's bad value ends up: masked, raised at, or in an output or a gradient."""

from __future__ import annotations

from collections.abc import Iterable

from fxlint.analysis.alarms.taint import shows_all_of
from fxlint.analysis.context import Context
from fxlint.analysis.ir import Alarm, Value
from fxlint.analysis.result import Analysis
from fxlint.domain.arrays import anywhere
from fxlint.domain.hazards import Hazard
from fxlint.ops.call import Flag


class Outcomes:
    """Writes on each alarm what its taint meets, as the interpreter goes along one path."""

    def __init__(self, analysis: Analysis, context: Context) -> None:
        self._analysis, self._context = analysis, context
        self._absent: set[Alarm] = set()

    def follow(
        self, value: Value, inherited: Flag | None, hidden: frozenset[Alarm], absorbed: frozenset[Alarm]
    ) -> None:
        """Note what an op does with its operands' taint. A mask keeps `hidden` from the op."""
        facts = [each.fact for each in value.inputs]
        if value.info.phase == "backward":
            saved = (each.fact.taint for each in value.inputs if each.info.phase == "forward")
            for alarm in frozenset().union(*saved) - hidden:
                alarm.enters_gradient_at = alarm.enters_gradient_at or value.derivative_of
            return
        if inherited is not None:
            for alarm in frozenset().union(*(each.taint | each.finite_taint for each in facts)) - hidden:
                alarm.consequences.append((value, inherited.hazard))
                alarm.raises_at = alarm.raises_at or (value if inherited.raises else None)
        for alarm in hidden | absorbed if value.dtype.kind != "bool" else ():
            alarm.masked_at = alarm.masked_at or value

    def note_test(self, condition: Value, cleared: list[tuple[Value, Alarm]], *, is_check: bool) -> None:
        """A branch has shown that these values do not hold the NaN or inf of these alarms."""
        self._absent.update(alarm for value, alarm in cleared if shows_all_of(value, alarm))
        for _, alarm in cleared if is_check else ():
            if alarm.hazard is not Hazard.NAN_INPUT:
                alarm.raises_at = alarm.raises_at or condition

    def finish(self) -> None:
        analysis, recording = self._analysis, self._analysis.recording
        results = [*recording.outputs, *recording.differentiable_outputs, *recording.updates.values()]
        gradients = list(recording.gradients.values())
        for each in recording.side_results:
            (gradients if each.kind == "gradient" else results).append(each.node)
        for fact in (analysis.by_node[node].fact for node in results):
            for alarm in self._possible(fact.taint | fact.finite_taint):
                alarm.reaches_output = True
                alarm.always_shows |= anywhere(~fact.proven.has_finite)
        for fact in (analysis.by_node[node].fact for node in gradients if node):
            for alarm in self._possible(fact.taint):
                alarm.reaches_gradient = True
                alarm.always_shows |= anywhere(~fact.proven.has_finite)
        for fact in (analysis.by_node[node].fact for node in recording.optional_gradients.values() if node):
            for alarm in self._possible(fact.taint):
                alarm.needs_optional_gradient |= not alarm.reaches_gradient
                alarm.reaches_gradient = True
        if recording.is_cut_off and not recording.outputs:
            self._reach_the_cut()
        for alarm in analysis.alarms:
            _share_outcome(alarm)

    def _reach_the_cut(self) -> None:
        """What the program does next is unknown, so whatever it has not dropped yet may reach an output."""
        unread = (each.fact for each in self._analysis.values if not each.users)
        present = {alarm for fact in unread for alarm in fact.taint | fact.finite_taint}
        for alarm in self._possible(self._analysis.alarms):
            # One that was masked somewhere may still be read elsewhere, which is worth no more than a note.
            alarm.on_unlikely_path |= alarm.masked_at is not None and alarm not in present
            alarm.reaches_output = True

    def _possible(self, alarms: Iterable[Alarm]) -> Iterable[Alarm]:
        return filter(self._can_happen, alarms)

    def _can_happen(self, alarm: Alarm) -> bool:
        """False if a later branch shows that its NaN is not there, or that none of its causes applied."""
        if alarm in self._absent and alarm.hazard is not Hazard.NAN_INPUT:
            return False
        is_excluded = (self._context.is_ruled_out(each.causes, each.extent) for each in alarm.cause_sets)
        return alarm.by_range or not alarm.cause_sets or not all(is_excluded)


def _share_outcome(alarm: Alarm) -> None:
    """An alarm that left the taint goes where the earlier one that stood for it went."""
    if (kept := alarm.merged_into) is not None:
        alarm.reaches_output |= kept.reaches_output
        alarm.needs_optional_gradient |= kept.needs_optional_gradient and not alarm.reaches_gradient
        alarm.reaches_gradient |= kept.reaches_gradient
        alarm.masked_at, alarm.raises_at = (
            alarm.masked_at or kept.masked_at,
            alarm.raises_at or kept.raises_at,
        )
