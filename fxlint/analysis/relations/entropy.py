"""A term of an entropy is small, though its log is not: `p * log(p) >= -1/e`."""

from __future__ import annotations

import math

from fxlint.analysis import match
from fxlint.analysis.ir import Value
from fxlint.analysis.relations.registry import Bound, Known, relation
from fxlint.domain.ranges import INF

_BASES = {"log": math.e, "log2": 2.0}


@relation("mul", proves=False)
def entropy_term(product: Value, known: Known) -> Bound | None:
    factors = match.factors_of(product)
    for share, log in zip(factors, factors[::-1], strict=True):
        is_own_log = log.name in _BASES and match.unguarded(log.args[0]) is match.unguarded(share)
        if is_own_log and share.shape == log.shape and known.range_of(share).is_nonnegative:
            return -1 / (math.e * math.log(_BASES[log.name])), INF
    return None
