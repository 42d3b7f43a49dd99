"""Where a TARGET is: `file.py:Name`, `package.module:name` or `program.pt2`, and its place in a project."""

from __future__ import annotations

import ast
import os
from dataclasses import dataclass
from pathlib import Path

from fxlint.errors import TargetError
from fxlint.spelling import nearest

SUFFIXES = (".py", ".pt2")

_PROJECT_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", ".git", "src")
_FORMS = "a target is file.py:Name, package.module:name or an exported .pt2 file"


@dataclass(frozen=True)
class Address:
    container: str
    """The file or module, as the user wrote it."""
    name: str
    """The dotted name within it. Empty if none was given."""
    file: Path | None
    """The absolute path, unless `container` names a module."""

    @property
    def is_exported(self) -> bool:
        return self.file is not None and self.file.suffix == ".pt2"

    def __str__(self) -> str:
        return f"{self.container}:{self.name}" if self.name else self.container


def locate(target: str) -> Address:
    """Read a target, and check that its file exists."""
    container, colon, name = target.rpartition(":")
    # A colon can also be part of a path, as in C:\models\net.py.
    if not colon or "/" in name or os.sep in name or name.endswith(SUFFIXES):
        container, name = target, ""
    container = container.removesuffix(":")  # pytest's file.py::Name

    is_dotted_name = all(part.isidentifier() for part in container.split("."))
    is_path = container.endswith(SUFFIXES) or (os.path.exists(container) and not name)
    if is_dotted_name and not is_path:
        return Address(container, name, None)

    file = Path(os.path.abspath(os.path.expanduser(container)))
    if not container or os.path.isdir(file):
        raise TargetError(f"`{target}` names no file; {_FORMS}")
    if not os.path.exists(file):
        raise TargetError(f"there is no file `{container}`{_nearest_file(container, file)}")
    if file.suffix not in SUFFIXES:
        raise TargetError(f"cannot check `{container}`; {_FORMS}")
    if name and file.suffix == ".pt2":
        raise TargetError(f"an exported program takes no name; write `{container}` alone")
    return Address(container, name, file)


def _nearest_file(written: str, file: Path) -> str:
    try:
        names = [name for name in os.listdir(file.parent) if name.endswith(SUFFIXES)]
    except OSError:
        return ""
    # Compare stems: a shared directory and suffix would make any two names look alike.
    by_stem = {Path(name).stem: name for name in sorted(names)}
    stem = nearest(file.stem, by_stem)
    return f"; did you mean `{os.path.join(os.path.dirname(written), by_stem[stem])}`?" if stem else ""


def package_root(file: Path) -> Path:
    """The directory that holds the file's outermost package, or the file itself if it is in none."""
    directory = file.parent
    while directory.name.isidentifier() and (directory / "__init__.py").is_file():
        directory = directory.parent
    return directory


def project_directories(file: Path) -> list[Path]:
    """The directories from the file's own up to its project's, and the project's `src`."""
    parents = list(file.parents)
    for depth, directory in enumerate(parents):
        # A home or root directory with such a file holds much else that is not the project's.
        if directory == Path.home() or directory == directory.parent:
            break
        if any((directory / marker).exists() for marker in _PROJECT_MARKERS):
            return [*parents[: depth + 1], directory / "src"]
    return parents[:1]


def relative_reach(file: Path) -> int:
    """The most dots in any relative import of a file."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return 0  # The import will say what is wrong.
    return max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
