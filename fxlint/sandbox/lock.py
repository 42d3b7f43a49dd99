"""The process-wide lock under which checks take turns.

It is re-entrant. A checked model may wait for a thread that starts another check, so a holder that only
waits is overtaken instead of causing a deadlock.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 2.0
"""How long a holder must have done nothing before it is overtaken."""
_MOST_SECONDS = 600.0
"""Any holder is overtaken after this long, since one that spins as it waits looks busy."""


@dataclass(eq=False)
class _Turn:
    thread: int = field(default_factory=threading.get_ident)
    undo: ExitStack = field(default_factory=ExitStack)


_turns: list[_Turn] = []
"""The last one's thread holds the lock."""
_changed = threading.Condition()


@contextmanager
def locked(*, overtake: bool = False) -> Iterator[ExitStack]:
    """Hold the lock. Changes to the whole process go on the stack that this yields.

    Such changes are always undone newest first: a turn that ends before the one that overtook it leaves
    its stack to that one.
    """
    turn = _Turn()
    with _changed:
        if not overtake:
            _wait()
        _turns.append(turn)
    try:
        yield turn.undo
    finally:
        with _changed:
            position = _turns.index(turn)
            del _turns[position]
            _changed.notify_all()
            if position == len(_turns):
                turn.undo.close()
            else:
                heir = _turns[position].undo
                turn.undo.push(heir.pop_all())
                heir.push(turn.undo)


def on_fresh_thread(function: Callable[[], _Result]) -> _Result:
    """Call a function under the lock, free of the caller's torch modes, autocast, grad mode and hooks."""

    def call() -> _Result:
        with locked(overtake=True):
            return function()

    with locked(), ThreadPoolExecutor(1, "fxlint") as thread:
        return thread.submit(call).result()


def _wait() -> None:
    holder, since, last_busy = None, 0.0, 0.0
    while _turns and _turns[-1].thread != threading.get_ident():
        if holder != _turns[-1].thread:
            holder = _turns[-1].thread
            since = last_busy = time.monotonic()
        start, used = time.monotonic(), time.process_time()
        _changed.wait(_POLL_SECONDS)
        now = time.monotonic()
        if time.process_time() - used > (now - start) / 20 and not _waits_for_thread(holder):
            last_busy = now
        is_stuck = now - last_busy > _IDLE_SECONDS or now - since > _MOST_SECONDS
        if is_stuck and _turns and _turns[-1].thread == holder:
            return


def _waits_for_thread(thread: int) -> bool:
    """Whether it is in `join`, or in the `wait` behind an event, a future or a queue."""
    frame = sys._current_frames().get(thread)
    return frame is None or frame.f_code.co_filename == threading.__file__
