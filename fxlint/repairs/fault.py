"""A finding as the repairs see it: the op at fault, its causes, and where each is written."""

from __future__ import annotations

from dataclasses import dataclass

from fxlint.analysis.ir import Alarm, Value
from fxlint.analysis.result import Analysis
from fxlint.domain.hazards import Hazard
from fxlint.domain.specials import Cause
from fxlint.repairs.code import Code, plain_name
from fxlint.rules._findings import Flagged


@dataclass(frozen=True)
class Fault:
    flagged: Flagged
    analysis: Analysis
    value: Value
    """The forward op at which the finding points."""

    @property
    def rule(self) -> str:
        return self.flagged.finding.rule

    @property
    def alarm(self) -> Alarm | None:
        return self.flagged.alarm

    @property
    def hazard(self) -> Hazard | None:
        """None for a fault in the op's slope."""
        return self.alarm.hazard if self.alarm and not self.alarm.slope_of else None

    @property
    def is_slope(self) -> bool:
        return self.alarm is not None and self.alarm.slope_of is not None

    @property
    def position(self) -> int:
        """That of the operand at fault."""
        return self.alarm.flag.operand if self.alarm and self.hazard else 0

    @property
    def operand(self) -> Value | None:
        operand = self.value.argument(self.position)
        return operand if isinstance(operand, Value) else None

    @property
    def underflows(self) -> list[Value]:
        """The ops whose underflow is enough to bring it about. The true result is then a plain number."""
        cause_sets = self.alarm.cause_sets if self.alarm else ()
        alone = (each.causes for each in cause_sets if all(map(_is_rounding, each.causes)))
        return list(dict.fromkeys(self.analysis.values[cause.origin] for each in alone for cause in each))

    @property
    def carries_gradient(self) -> bool:
        return self.value.node in self.analysis.gradient_flow.carrying


def _is_rounding(cause: Cause) -> bool:
    """An op that saturates, as `sigmoid` does, has an onset."""
    return cause.is_underflow or cause.onset is not None


def code_of(value: Value) -> Code | None:
    return None if value.info.source else Code.at(value.location)


def call_of(value: Value) -> Code | None:
    """The op's code, if that is the op itself and not a call of something around it."""
    code, info = code_of(value), value.info
    names = {
        plain_name(each) for each in (value.name, info.name, info.called_as, info.decomposed_from) if each
    }
    names |= {"div"} if "reciprocal" in names else {"sub"} if "rsub" in names else set()
    return code if code and code.name in names else None


def operand_of(value: Value, position: int) -> Code | None:
    if (call := call_of(value)) is None:
        return None
    # `1 / x` and `1 - x` run as ops on `x`.
    is_reflected = value.info.name in ("reciprocal", "rsub") and call.name in ("div", "sub")
    return call.argument(1 - position if is_reflected else position, "input" if position == 0 else "other")
