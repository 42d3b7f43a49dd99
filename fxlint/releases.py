"""The releases of torch that the test suite has passed on, and the notice about a newer one."""

from __future__ import annotations

import logging
import re
import sys

OLDEST, NEWEST = (2, 11), (2, 16)

_has_looked = False


def take_notice() -> str | None:
    """What to say if torch is newer than `NEWEST`. Only a process's first call gets it."""
    global _has_looked
    if _has_looked:
        return None
    _has_looked = True
    version = _torch_version()
    numbers = re.match(r"(\d+)\.(\d+)", version)
    if numbers is None or (int(numbers[1]), int(numbers[2])) <= NEWEST:
        return None
    tested = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    return f"fxlint is tested with torch {tested}; its results on torch {version} may be wrong or incomplete"


def log_notice() -> None:
    """Logged, so that `-W error` fails on hazards alone."""
    if notice := take_notice():
        logging.getLogger("fxlint").warning("%s", notice)


def _torch_version() -> str:
    """Empty if there is no torch. The command line must not import it before its workers start."""
    if version := getattr(sys.modules.get("torch"), "__version__", None):
        return str(version)
    from importlib import metadata

    try:
        return metadata.version("torch") or ""
    except metadata.PackageNotFoundError:
        return ""
