"""Stops code that was called with invented arguments from changing anything outside its process.

It guards against accidents. Native code that Python does not audit, and code that means harm, get past it.
"""

from __future__ import annotations

import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch

from fxlint.finding import Location
from fxlint.source.frames import file_of, is_installed, is_users_file, location_of, outwards
from fxlint.torch_compat.interop import FILE_WRITERS
from fxlint.torch_compat.patches import Shared, replaced

WRITES, DELETES = "writes a file", "deletes a file"
STARTS, CONNECTS = "starts a process", "opens a connection"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Each audit event, with what it does and the positions of the paths that it does it to.
_EVENTS: dict[str, tuple[str, tuple[int, ...]]] = {
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), (DELETES, (0,))),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), (WRITES, (0, 1))),
    **dict.fromkeys(("open", "os.mkdir", "os.truncate", "sqlite3.connect"), (WRITES, (0,))),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "os.setxattr"), (WRITES, (0,))),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty"), (STARTS, ())),
    **dict.fromkeys(("os.posix_spawn", "os.spawn", "os.startfile", "webbrowser.open"), (STARTS, ())),
    **dict.fromkeys(("os.kill", "os.killpg"), ("signals a process", ())),
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"), (CONNECTS, ())),
    **dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname"), (CONNECTS, ())),
}
# Libraries' functions that write from native code, with the position of the path.
_NATIVE_WRITERS = (("safetensors.torch", "serialize_file", 1), ("cv2", "imwrite", 0))


class Refused(BaseException):
    """Not an `Exception`, so that a loop which retries on errors ends."""


@dataclass(frozen=True)
class Effect:
    kind: str
    event: str
    path: str | None = None
    flags: int = 0
    """Those of an `open`."""


@dataclass(frozen=True)
class Refusal:
    effect: str
    location: Location | None
    is_at_import: bool


@dataclass(eq=False)
class Effects:
    """What the code in one block tried to do."""

    scratch: Path | None
    thread: int | None
    instead: Callable[[Effect], None] | None
    refused: list[Refusal] = field(default_factory=list)
    read: set[str] = field(default_factory=set)
    """The paths that it opened to read."""

    def refuse(self, effect: str) -> NoReturn:
        frames = [each for each in outwards(sys._getframe(1)) if is_users_file(file_of(each))]
        location = location_of(frames[0]) if frames else None
        self.refused.append(Refusal(effect, location, any(map(_is_being_imported, frames))))
        raise Refused(effect)


_active: list[Effects] = []


@contextmanager
def refusing_effects(
    scratch: Path | None = None,
    *,
    on_all_threads: bool = False,
    instead: Callable[[Effect], None] | None = None,
) -> Iterator[Effects]:
    """Raise `Refused` in place of each effect. Files under `scratch` may be written.

    With `instead` nothing is refused: that is called before each effect.
    """
    _install_hook()
    audit_libraries()
    effects = Effects(
        scratch and scratch.resolve(), None if on_all_threads else threading.get_ident(), instead
    )
    with _native_code_audited():
        _active.append(effects)
        try:
            yield effects
        finally:
            _active.remove(effects)


def audit_libraries() -> None:
    """Have the native writers of the libraries that are loaded by now announce themselves, for good."""
    for module, name, position in _NATIVE_WRITERS:
        writer = getattr(sys.modules.get(module), name, None)
        if writer is not None and not hasattr(writer, "__wrapped__"):
            setattr(sys.modules[module], name, _writer(writer, position))


def is_refusing() -> bool:
    return (effects := _innermost()) is not None and effects.instead is None


def _innermost() -> Effects | None:
    return next((each for each in _active[::-1] if each.thread in (None, threading.get_ident())), None)


@contextmanager
def _auditing_native_code() -> Iterator[None]:
    others = [
        (multiprocessing.process.BaseProcess, "start", "os.fork"),
        (torch.distributed, "init_process_group", "socket.connect"),
    ]
    with replaced(
        *((o, name, _writer(getattr(o, name), at)) for o, name, at in FILE_WRITERS if hasattr(o, name)),
        *((o, name, _announcing(getattr(o, name), event)) for o, name, event in others if hasattr(o, name)),
    ):
        yield


_native_code_audited = Shared(_auditing_native_code)


def _writer(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    @wraps(function, updated=())
    def audited(*args: Any, **kwargs: Any) -> Any:
        for path in (*args[position : position + 1], *kwargs.values()):
            if isinstance(path, str | os.PathLike):
                _on_event("os.truncate", (path,))
        return function(*args, **kwargs)

    return audited


def _announcing(function: Callable[..., Any], event: str) -> Callable[..., Any]:
    @wraps(function)
    def audited(*args: Any, **kwargs: Any) -> Any:
        _on_event(event, ())
        return function(*args, **kwargs)

    return audited


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)  # Python cannot remove it again.


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (effects := _innermost()) is None:
        return
    effect, positions = _EVENTS[event]
    if event == "open" and not args[2] & _WRITING:
        if not isinstance(args[0], int):
            effects.read.add(os.path.abspath(os.fsdecode(args[0])))
        return
    is_harmless = positions and all(_is_harmless(event, args, at, effects.scratch) for at in positions)
    if is_harmless or _is_importing_a_library():
        return
    if effects.instead is None:
        effects.refuse(effect)
    path = args[positions[-1]] if positions else None
    path = os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None
    effects.instead(Effect(effect, event, path, args[2] if event == "open" else 0))


def _is_harmless(event: str, args: tuple[Any, ...], position: int, scratch: Path | None) -> bool:
    if isinstance(args[position], int):
        return event == "open"  # It wraps a descriptor that is open already.
    path = os.fsdecode(args[position])
    if event in ("os.remove", "os.rmdir") and args[1] not in (None, -1):
        path = os.path.join(f"/proc/self/fd/{args[1]}", path)
    if (event, path) in (("open", os.devnull), ("sqlite3.connect", ":memory:")):
        return True
    if event == "os.mkdir" and os.path.isdir(path):
        return True
    return scratch is not None and Path(os.path.realpath(path)).is_relative_to(scratch)


def _is_importing_a_library() -> bool:
    """An installed library sets itself up as it always does, as by asking for the processor's name."""
    for frame in outwards(sys._getframe(1)):
        if is_users_file(file_of(frame)):
            break
        if _is_being_imported(frame):
            return is_installed(file_of(frame))
    return False


def _is_being_imported(frame: FrameType) -> bool:
    return (
        frame.f_code.co_name == "<module>"
        and frame.f_back is not None
        and "importlib" in file_of(frame.f_back)
    )
