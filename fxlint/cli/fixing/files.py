"""The files that `--fix` edits: in memory for as long as it tries, and then on disk in one step."""

from __future__ import annotations

import io
import os
import tokenize
from collections.abc import Iterable
from pathlib import Path

from fxlint.cli.output import replace_file
from fxlint.finding import Fix
from fxlint.source.edits import digest_of, edits_between, spliced


class CannotEdit(Exception):
    """Says why."""


class Files:
    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        """Those that have been edited, as Python would read them."""
        self._bytes: dict[str, bytes] = {}

    def original(self, file: str) -> str:
        text = io.StringIO(self._decoded(file)[0], newline=None).read()
        return text if text.endswith("\n") else f"{text}\n"

    def check(self, fix: Fix) -> None:
        for file, digest in fix.digests:
            if digest != digest_of(self.texts.get(file) or self.original(file)):
                raise CannotEdit("it has changed since it was read")
            if not (os.access(file, os.W_OK) and os.stat(file).st_mode & 0o200):
                raise CannotEdit("it is read-only")

    def with_fixes(self, fixes: Iterable[Fix]) -> dict[str, str]:
        """The new texts. Two repairs may add the same import."""
        edits = dict.fromkeys(edit for fix in fixes for edit in fix.edits)
        return {
            file: spliced(self.texts.get(file) or self.original(file), (e for e in edits if e.file == file))
            for file in {each.file for each in edits}
        }

    def as_stored(self, file: str) -> tuple[str, str]:
        """Before and after, with the line ends that the file has."""
        stored = self._decoded(file)[0]
        return stored, spliced(stored, edits_between(file, self.original(file), self.texts[file]))

    def write(self, file: str) -> None:
        try:
            if Path(file).read_bytes() != self._bytes[file]:
                raise CannotEdit("it has changed since it was read")
            replace_file(Path(file), self.as_stored(file)[1].encode(self._decoded(file)[1]))
        except OSError as error:
            raise CannotEdit(error.strerror or str(error)) from None

    def _decoded(self, file: str) -> tuple[str, str]:
        """The text, and its encoding."""
        try:
            data = self._bytes.get(file) or self._bytes.setdefault(file, Path(file).read_bytes())
            encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
            return data.decode(encoding), encoding
        except (OSError, SyntaxError, UnicodeError):
            raise CannotEdit("it has changed since it was read") from None
