"""Which files and lines an analysis ran through, as callers or as the place of an op."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from fxlint.analysis.result import Analysis
from fxlint.finding import Location
from fxlint.source.frames import locate
from fxlint.source.sites import Site
from fxlint.source.syntax import qualified_name


class Coverage:
    def __init__(self, paths: Sequence[Analysis]) -> None:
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

    def definitions(self) -> Iterator[tuple[str, str]]:
        """The file and the name of each top-level class and function."""
        for file, frames in self._frames.items():
            for name in {_function_of(frame, file) for frame in frames}:
                yield file, (name or "").partition(".")[0]

    def lines_of(self, file: str) -> set[int]:
        return {location.line for location in Site(tuple(self._frames[file])).stack}


def _function_of(frame: Any, file: str) -> str | None:
    if isinstance(frame, Location):
        return frame.function
    return getattr(frame[0], "co_qualname", None) or qualified_name(file, locate(*frame).line)


def modules_run(paths: Sequence[Analysis]) -> set[str]:
    """The path of each submodule in which an op ran, at any depth."""
    innermost = {value.info.site.module or "" for path in paths for value in path.values}
    return {each.rsplit(".", depth)[0] for each in innermost for depth in range(each.count(".") + 1)}
