"""The file patterns of `exclude` and `per-file-ignores`."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path


def matches(pattern: str, file: str, root: Path) -> bool:
    """As in ruff: a pattern matches the path from the root, a directory on it, or the name alone."""
    places = [(Path(os.path.abspath(file)), root), (Path(os.path.realpath(file)), root.resolve())]
    paths = [path.relative_to(top) for path, top in places if path.is_relative_to(top)]
    names = {Path(file).name, Path(file).as_posix()}
    names |= {part.as_posix() for path in paths for part in (path, *path.parents)}
    pattern = pattern.removeprefix("./") or "."
    # `*` crosses directories, so `**/` only adds that there may be none.
    spellings = {pattern, re.sub(r"(^|(?<=/))\*\*/", "", pattern)}
    return any(fnmatchcase(name, spelling) for name in names for spelling in spellings)
