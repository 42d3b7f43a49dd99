"""What a caller does with a result, for functions whose results differ between releases."""

from __future__ import annotations

import dis
import sys
from itertools import islice

from fxlint.source.sites import innermost_user_frame


def _next_instructions() -> list[dis.Instruction]:
    frame = innermost_user_frame() or sys._getframe()
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return list(islice(later, 2))


def unpacks(count: int) -> bool:
    """Whether the calling line unpacks the result into this many names."""
    return any(each.opname == "UNPACK_SEQUENCE" and each.arg == count for each in _next_instructions()[:1])


def takes_first() -> bool:
    """Whether the call is followed by `[0]`."""
    steps = [(each.opname, each.argrepr or str(each.argval)) for each in _next_instructions()]
    is_indexed = len(steps) == 2 and (steps[1][0] == "BINARY_SUBSCR" or steps[1] == ("BINARY_OP", "[]"))
    return is_indexed and steps[0] in (("LOAD_CONST", "0"), ("LOAD_SMALL_INT", "0"))
