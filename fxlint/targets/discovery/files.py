"""Which Python files under a directory belong to the project."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from pathspec import GitIgnoreSpec

from fxlint.source.patterns import matches

_TEST_DIRECTORIES = ("test", "tests")
_TEST_FILES = ("test_*.py", "*_test.py", "tests.py", "conftest.py")
_TOOL_FILES = ("setup.py", "noxfile.py", ".*")
_NEVER_SOURCE = (".*", "__pycache__", "site-packages", "dist-packages", "node_modules", "*.egg-info")
_BUILD_OUTPUT = ("build", "_build", "dist", "venv")
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


@dataclass
class FileFilter:
    """What to leave out below a directory. The directory itself is searched whatever it is called."""

    excluded: Sequence[tuple[str, Path]] = ()
    """Patterns, each with the directory from which it names files."""
    with_tests: bool = False
    _gitignores: dict[Path, GitIgnoreSpec] = field(default_factory=dict)

    def files_under(self, top: Path) -> Iterator[Path]:
        """In a fixed order. Links to directories are not followed."""
        for parent, directories, names in os.walk(top):
            directories[:] = [each for each in sorted(directories) if self._enters(Path(parent, each), top)]
            files = (Path(parent, name) for name in sorted(names) if name.endswith(".py"))
            yield from (file for file in files if self._takes(file, top))

    def includes(self, file: Path, top: Path) -> bool:
        """Whether `files_under(top)` would reach this file."""
        if not file.is_relative_to(top) or file.suffix != ".py":
            return False
        between = (each for each in file.parents if top in each.parents)
        return self._takes(file, top) and all(self._enters(each, top) for each in between)

    def _enters(self, directory: Path, top: Path) -> bool:
        name = directory.name
        if _is_among(name, _NEVER_SOURCE) or (name in _TEST_DIRECTORIES and not self.with_tests):
            return False
        if name in _BUILD_OUTPUT and not os.path.exists(directory / "__init__.py"):
            return False
        is_environment = any(os.path.exists(directory / marker) for marker in _ENVIRONMENT_MARKERS)
        return not (is_environment or self._is_left_out(directory, top, "/"))

    def _takes(self, file: Path, top: Path) -> bool:
        unwanted = _TOOL_FILES if self.with_tests else (*_TOOL_FILES, *_TEST_FILES)
        return os.path.isfile(file) and not (_is_among(file.name, unwanted) or self._is_left_out(file, top))

    def _is_left_out(self, path: Path, top: Path, slash: str = "") -> bool:
        if any(matches(pattern, str(path), root) for pattern, root in self.excluded):
            return True
        # As in git, the nearest file that has a word on the path decides.
        for directory in path.parents:
            spec = self._gitignore_in(directory)
            # Whoever names an ignored directory wants what is in it.
            if directory in top.parents and spec.match_file(f"{top.relative_to(directory).as_posix()}/"):
                break
            verdict = spec.check_file(path.relative_to(directory).as_posix() + slash).include
            if verdict is not None:
                return verdict
            if os.path.exists(directory / ".git"):
                break
        return False

    def _gitignore_in(self, directory: Path) -> GitIgnoreSpec:
        if directory not in self._gitignores:
            files = [directory / ".git/info/exclude", directory / ".gitignore"]
            texts = [file.read_text("utf-8-sig", "replace") for file in files if os.path.isfile(file)]
            lines = [line for text in texts for line in text.splitlines() if _is_pattern(line)]
            self._gitignores[directory] = GitIgnoreSpec.from_lines(lines)
        return self._gitignores[directory]


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_among(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
