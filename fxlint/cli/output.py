"""A file that a run writes: a report or a baseline."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fxlint.errors import UsageError
from fxlint.targets.address import SUFFIXES


class OutputFile:
    """Checked before any work is done, and replaced only by a whole one."""

    def __init__(
        self, name: str, targets: Iterable[str], what: str = "report", keep: Iterable[Path | None] = ()
    ) -> None:
        self._name, self._what = name, what
        self._given = Path(os.path.abspath(os.path.expanduser(name)))
        self.path = Path(os.path.realpath(self._given))
        self.is_standard_output = self._given.as_posix() in ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
        # Such as /dev/stdout or a named pipe, which must be written and not replaced.
        self._is_stream = self.is_standard_output or (
            os.path.exists(self._given) and not os.path.isfile(self._given)
        )
        if os.path.isdir(self._given):
            raise self._refusal("it is a directory")
        if self._is_stream:
            return
        if self._is_source(targets):
            raise self._refusal("that would overwrite a program")
        if self.path.name == "pyproject.toml" or any(each and each.resolve() == self.path for each in keep):
            raise self._refusal("that would overwrite the settings or the baseline")
        if not os.path.isdir(self.path.parent):
            raise self._refusal("its directory does not exist")
        if not os.access(self.path if os.path.exists(self.path) else self.path.parent, os.W_OK):
            raise self._refusal("permission denied")

    def write(self, text: str) -> None:
        data = f"{text}\n".encode(errors="replace")
        try:
            if self._is_stream:
                with self._given.open("ab") as stream:
                    stream.write(data)
            else:
                replace_file(self.path, data)
        except OSError as error:
            raise self._refusal(error.strerror or str(error)) from None

    def _is_source(self, targets: Iterable[str]) -> bool:
        if not os.path.exists(self.path):
            return False
        # The suffix also covers module targets and siblings, whose files are unknown until they are imported.
        if self._given.suffix in SUFFIXES or self.path.suffix in SUFFIXES:
            return True
        files = (file for target in targets for file in (target, target.rpartition(":")[0]))
        return any(os.path.exists(file) and os.path.samefile(file, self.path) for file in files)

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"cannot write the {self._what} to `{self._name}`: {reason}")


def replace_file(path: Path, data: bytes) -> None:
    """In one step, and with the mode that it had."""
    draft = path.with_name(f".fxlint-{os.getpid()}.tmp")
    try:
        draft.write_bytes(data)
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
