"""Watches a sweep's worker: what the user's code tried to change, and which files it depends on."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fxlint.source.executed import collecting_files
from fxlint.source.frames import entries_of, file_of, is_users_file

if TYPE_CHECKING:
    from fxlint.sandbox.effects import Refusal


@dataclass
class Footprint:
    files: frozenset[str] = frozenset()
    refused: Sequence[Refusal] = ()

    def refusal(self, *, is_imported: bool) -> Refusal | None:
        """What rules a target out. A top-level statement does so only if its file cannot do without it."""
        return next((each for each in self.refused if not (is_imported and each.is_at_import)), None)


@contextmanager
def watched(scratch: Path, *, refuses: bool) -> Iterator[Footprint]:
    """The footprint is filled in as the block ends. Unless it `refuses`, the code runs as it is."""
    from fxlint.sandbox.effects import refusing_effects  # These import torch.
    from fxlint.targets.safe_import import importing_safely

    footprint = Footprint()
    with ExitStack() as stack:
        executed = stack.enter_context(collecting_files())
        if refuses:
            os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
            stack.enter_context(importing_safely(scratch))
        effects = stack.enter_context(
            refusing_effects(scratch, on_all_threads=True, instead=None if refuses else _allowed)
        )
        yield footprint
    # An import reads every module of a package, and few of those matter to one target.
    data = (each for each in effects.read if not each.endswith((".py", ".pyc")))
    files = {
        *executed,
        *(each for each in data if not each.startswith((str(scratch), "/proc/", "/sys/", "/dev/"))),
    }
    footprint.files = frozenset(filter(_is_input, files))
    footprint.refused = effects.refused


def files_behind(error: BaseException | None) -> frozenset[str]:
    """The user's files through which an error and its causes passed."""
    files = set()
    while error is not None:
        files |= {file_of(each.tb_frame) for each in entries_of(error.__traceback__)}
        files |= {error.filename} if isinstance(error, SyntaxError) and error.filename else set()
        error = error.__cause__
    return frozenset(filter(is_users_file, files))


def _is_input(file: str) -> bool:
    """A file that is missing counts too, as the target may do better once it is there."""
    return is_users_file(file) or (os.path.isabs(file) and not os.path.exists(file))


def _allowed(effect: object) -> None:
    """A target that the settings name does as it likes."""
