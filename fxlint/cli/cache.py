"""The results of earlier sweeps, in `.fxlint_cache`. Any entry that is in doubt counts as missing.

An entry is one file: a checksum, then a pickle of fxlint's own plain data. It is replaced in one step, so
runs may share the directory.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import os
import pickle
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from fxlint.cli.job import Job, Outcome
from fxlint.source.frames import FXLINT, is_installed
from fxlint.targets.discovery.index import Index
from fxlint.targets.discovery.outline import Outline

DIRECTORY = ".fxlint_cache"
_MARKERS = {
    ".gitignore": "# Written by fxlint. The directory may be deleted.\n*\n",
    "CACHEDIR.TAG": "Signature: 8a477f597d28d172789f06886806bc55\n",
}
_CHECKSUM_BYTES = 32


class Cache:
    def __init__(self, root: Path) -> None:
        self._directory, self._started = root / DIRECTORY, time.time()
        self._altered: dict[Path, set[Path]] = {}
        self.index = Index(self._outline)

    def consider(self, files: Iterable[Path]) -> None:
        """These files may change others as they are imported, and then matter to whatever needs those."""
        self._altered = {file: others for file in files if (others := self.index.altered_by(file))}

    def outcome_of(self, job: Job) -> Outcome | None:
        if not _is_cached(job):
            return None
        match self._read(_name_of(job)):
            case (str(key), Outcome() as outcome) if key == self._key(job, self._files(job, outcome)):
                return outcome
        return None

    def store(self, job: Job, outcome: Outcome) -> None:
        if _is_cached(job) and not any(map(self._is_edited, files := self._files(job, outcome))):
            self._write(_name_of(job), (self._key(job, files), outcome))

    def _outline(self, file: Path, digest: str, make: Callable[[], Outline]) -> Outline:
        name = _digest(file)
        match self._read(name):
            case (str(key), Outline() as outline) if key == digest:
                return outline
        outline = make()
        if not self._is_edited(file):
            self._write(name, (digest, outline))
        return outline

    def _files(self, job: Job, outcome: Outcome) -> set[Path]:
        assert job.sweep is not None
        own = [Path(each) for each in outcome.files if not _is_library(each, job.sweep.group.directory)]
        files = self.index.needed_by([job.sweep.file, *own])
        patches = [file for file, others in self._altered.items() if file not in files and others & files]
        return files | self.index.needed_by(patches)

    def _key(self, job: Job, files: Collection[Path]) -> str:
        settings = (job.options, job.request, job.init, job.timeout, job.directory, os.getcwd())
        return _digest([settings, [(file, self.index.digest(file)) for file in sorted(files)]])

    def _is_edited(self, file: Path) -> bool:
        """Whether it changed during this run, which may then have seen either version."""
        return os.path.exists(file) and self._started < os.path.getmtime(file) <= time.time()

    @cached_property
    def _versions(self) -> bytes:
        """Of Python, of each installed package and of fxlint's own source; and where the cache is."""
        installed = [name for each in sys.path if os.path.isdir(each) for name in _distributions(each)]
        own = [(str(each), each.stat().st_mtime_ns) for each in sorted(Path(FXLINT).rglob("*.py"))]
        return _digest([sys.version, installed, own, os.environ.get("PYTHONPATH"), self._directory]).encode()

    def _read(self, name: str) -> object:
        try:
            data = (self._directory / name).read_bytes()
        except OSError:
            return None
        checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if checksum != self._checksum(name, body):
            return None
        with suppress(pickle.UnpicklingError):
            return _PlainData(io.BytesIO(body)).load()
        return None

    def _write(self, name: str, entry: object) -> None:
        body, draft = pickle.dumps(entry), self._directory / f"{name}.{os.getpid()}.tmp"
        with suppress(OSError):  # A checkout may be read-only, and the check is as good without a cache.
            if not self._is_marked:
                return
            draft.write_bytes(self._checksum(name, body) + body)
            draft.replace(self._directory / name)

    @cached_property
    def _is_marked(self) -> bool:
        """A link in the cache's place could lead anywhere, so nothing is written through one."""
        if self._directory.is_symlink():
            return False
        self._directory.mkdir(exist_ok=True)
        for name, text in _MARKERS.items():
            if not (self._directory / name).is_symlink():
                (self._directory / name).write_text(text)
        return True

    def _checksum(self, name: str, body: bytes) -> bytes:
        return hashlib.sha256(self._versions + name.encode() + body).digest()


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None) if module.startswith("fxlint.") else None
        if (module, name) == ("builtins", "range"):
            return range
        if not dataclasses.is_dataclass(found):
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return found


def _is_cached(job: Job) -> bool:
    return (
        job.sweep is not None
        and job.tests is None
        and not (job.fixing and (job.fixing.texts or job.fixing.edited))
    )


def _name_of(job: Job) -> str:
    """The same after an edit, so that the new entry replaces the old."""
    return _digest([job.address, job.label, job.options, job.layers, job.is_found, job.fixing])


def _is_library(file: str, package: Path) -> bool:
    return not file.startswith(str(package)) and (file.startswith(("<", FXLINT)) or is_installed(file))


def _distributions(directory: str) -> list[str]:
    return sorted(
        name for name in os.listdir(directory) if name.endswith((".dist-info", ".egg-info", ".pth"))
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(_spelled(value).encode(errors="backslashreplace")).hexdigest()


def _spelled(value: Any) -> str:
    """Like `repr`, but the same in every process."""
    if dataclasses.is_dataclass(value):
        return type(value).__name__ + _spelled(vars(value))
    if isinstance(value, Mapping):
        return _spelled(list(value.items()))
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_spelled, value)))
    return (
        f"{type(value).__name__}({','.join(map(_spelled, value))})"
        if isinstance(value, list | tuple)
        else repr(value)
    )
