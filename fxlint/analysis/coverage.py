"""Which files and lines an analysis ran through, as callers or as the place of an op."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fxlint.analysis.result import Analysis
from fxlint.finding import Location
from fxlint.source.sites import Site


class Coverage:
    def __init__(self, paths: Iterable[Analysis]) -> None:
        # By identity, as hashing a code object reads all of it.
        frames: dict[Any, Any] = {
            frame if isinstance(frame, Location) else (id(frame[0]), frame[1]): frame
            for path in paths
            for value in path.values
            for frame in value.info.site.frames
        }
        self._frames: dict[str, list[Any]] = {}
        for frame in frames.values():
            file = frame.file if isinstance(frame, Location) else frame[0].co_filename
            self._frames.setdefault(file, []).append(frame)

    @property
    def files(self) -> list[str]:
        return list(self._frames)

    def lines_of(self, file: str) -> set[int]:
        return {location.line for location in Site(tuple(self._frames[file])).stack}
