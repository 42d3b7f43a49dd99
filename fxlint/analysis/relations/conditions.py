"""What an earlier branch says about a total."""

from __future__ import annotations

from fxlint.analysis import index_maps, match
from fxlint.analysis.ir import Value
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.domain.ranges import INF


@relation("sum")
def count_after_any(total: Value, known: Known) -> Bound | None:
    """After `if mask.any()`, `mask.sum()` is 1 or more."""
    terms, tested = total.args[0], known.learned.not_all_zero
    counts = known.range_of(terms).is_nonnegative and known.range_of(terms).whole and 0 not in terms.shape
    if not (tested and counts and total.dtype.holds(terms.dtype)):
        return None

    def is_copy(value: Value) -> bool:
        return value not in tested and (
            index_maps.keeps_every_element(value) or index_maps.is_exact_cast(value)
        )

    is_whole = len(index_maps.reduced_axes(total)) == len(terms.shape)
    return (1.0, INF) if is_whole and match.through(terms, is_copy) in tested else None
