"""What happens inside a worker. Each task gets a process, and a process group, of its own."""

from __future__ import annotations

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, Protocol, TypeVar

from fxlint.cli.process.libraries import Libraries, imported_since
from fxlint.cli.process.supervision import report_crashes_to
from fxlint.cli.streams import print_traceback_if_debugging, silenced
from fxlint.errors import UsageError

_Result_co = TypeVar("_Result_co", covariant=True)

_ALWAYS_NEEDED = (
    "fxlint.guesses",
    "fxlint.targets.loader",
    "numpy.random",
    "torch.fx.experimental.symbolic_shapes",
)


class Task(Protocol[_Result_co]):
    """A piece of work. It and its result must pickle."""

    @property
    def label(self) -> str: ...

    @property
    def timeout(self) -> float:
        """In seconds. 0 sets no limit."""

    @property
    def source(self) -> Hashable:
        """The file that it imports. Tasks with the same one need much the same libraries."""

    def run(self, on_loaded: Callable[[], None]) -> _Result_co:
        """Do the work, and call `on_loaded` once the user's imports are done."""


@dataclass(frozen=True)
class Ready:
    pid: int


@dataclass(frozen=True)
class Done:
    result: Any


@dataclass(frozen=True)
class Exited:
    code: int
    """The exit status, or minus the number of a signal."""


def can_fork() -> bool:
    """Whether a copy of this process would work. Torch's threads and devices do not survive a fork."""
    torch = sys.modules.get("torch")
    is_unused = torch is None or (torch.get_num_threads() == 1 and not torch.cuda.is_initialized())
    return sys.platform == "linux" and is_unused


def preload() -> None:
    """Import what every check needs, and hide it from the collector, which would walk it again and again."""
    gc.disable()
    try:
        _import_libraries()
    finally:
        gc.freeze()  # A forked worker's collector would also touch, and so copy, every page.
        gc.enable()


def _import_libraries() -> None:
    try:
        importlib.import_module("torch")
    except (ImportError, OSError) as error:
        raise UsageError(
            f"cannot import torch: {error}\nhelp: run fxlint in the model's environment"
        ) from error
    for name in _ALWAYS_NEEDED:
        importlib.import_module(name)
    from fxlint.ops.table import has_model

    has_model("add", "default")  # The first question loads every family of ops.


def serve(
    parent: Connection,
    trace: Connection,
    libraries: Libraries | None,
    is_one_of_many: bool,
    let_go: Sequence[Callable[[], None]],
) -> NoReturn:
    """Run one task. With `libraries`, import them, and then fork a process for each task that comes."""
    try:
        _detach(let_go, trace)
        with silenced():
            preload()
            if is_one_of_many:  # Whatever --jobs is, as the number of threads can change a sum's last bit.
                sys.modules["torch"].set_num_threads(1)
            if libraries is not None:
                libraries.load()
            is_host = libraries is not None and can_fork() and _has_one_thread()
            while is_host and (pid := os.fork()):
                parent.send(Exited(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            _run_task(parent, trace)
    except BaseException as error:
        print_traceback_if_debugging(error)
        os._exit(1)
    os._exit(0)  # Without waiting for the model's threads or exit handlers.


def _detach(let_go: Sequence[Callable[[], None]], trace: Connection) -> None:
    for close in let_go:
        close()
    multiprocessing.set_start_method(None, force=True)  # A script may want to choose.
    if sys.platform != "win32":
        os.setsid()
        os.set_blocking(trace.fileno(), False)
        report_crashes_to(trace.fileno())
    with suppress(OSError):  # When memory runs out, Linux should pick a worker and not the parent.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _has_one_thread() -> bool:
    """Leaving out those that a fork puts to rest, as it does OpenBLAS's."""
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def _run_task(parent: Connection, trace: Connection) -> None:
    if sys.platform != "win32":
        if os.getpgrp() != os.getpid():
            os.setpgrp()
        report_crashes_to(trace.fileno())  # Again, as a library may have redirected faulthandler.
        os.register_at_fork(after_in_child=parent.close)  # The model's own children must not answer for it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    earlier = frozenset(sys.modules)
    parent.send(Ready(os.getpid()))
    task, is_scout = parent.recv()

    def on_loaded() -> None:
        if is_scout:
            parent.send(imported_since(earlier))

    # Plain pickle: `send` would leave a tensor in shared memory, which ends with this process.
    parent.send_bytes(pickle.dumps(Done(task.run(on_loaded))))
