"""What the rules for NaN and inf in an input, and in a weight, share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fxlint.domain.arrays import anywhere
from fxlint.rules._words import op_name
from fxlint.spelling import number, quoted

if TYPE_CHECKING:
    from fxlint.analysis.ir import Value
    from fxlint.analysis.result import Analysis
    from fxlint.rules._rule import Link


def holding(sources: Sequence[Value]) -> str:
    """Such as "`a` and `b` hold NaN"."""
    from fxlint.analysis.priors.examples import seen_in  # It imports torch.

    names = [each.info.source.name for each in sources if each.info.source]
    examples = (each.info.source.example for each in sources if each.info.source)
    seen = [seen_in(each) for each in examples if each is not None]
    kinds = {"NaN": "nan", "inf": "pinf", "-inf": "ninf"}
    held = " and ".join(
        name for name, kind in kinds.items() if any(anywhere(getattr(each, kind)) for each in seen)
    )
    return f"{quoted(names, limit=4)} {'holds' if len(names) == 1 else 'hold'} {held}"


def first_use(source: Value) -> tuple[Link, ...]:
    value = source
    while (user := next((each for each in value.users if each.info.phase == "forward"), None)) is not None:
        if not (user.is_movement or user.is_cast) or not user.users:
            return ((user, f"this {op_name(user)} is the first to read it"),) if user.location else ()
        value = user
    return ()


def cast_note(source: Value, analysis: Analysis) -> tuple[str, ...]:
    if analysis.options.dtype is None or not source.dtype.is_narrow:
        return ()
    return (
        f"it was cast to {source.dtype} first, which makes inf of anything past {number(source.dtype.max)}",
    )
