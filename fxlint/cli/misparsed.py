"""Words that argparse takes for targets, but that were meant as part of something else."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Sequence

from fxlint.errors import UsageError

_REPEATED = ("--input", "--init", "--dim")


def reject_stray_words(argv: Sequence[str], words: Collection[str]) -> None:
    """`words` are the arguments that no flag took."""
    flag = previous = ""
    for word in argv:
        if word.startswith("--"):
            flag = word.partition("=")[0]
        elif word in words:
            if flag == "--input" and word in ("grad", "in"):
                raise UsageError(
                    'put an --input that has spaces in quotes, as in --input "x=float32[B,8] grad"'
                )
            if flag in _REPEATED and _is_assignment(word):
                raise UsageError(f"{flag} takes one value; repeat it, as in {flag} {shlex.quote(word)}")
            if previous in words and previous.endswith((".py", ".py:")) and _is_name(word):
                target = shlex.quote(f"{previous.removesuffix(':')}:{word}")
                raise UsageError(f"a colon joins a file and a name; did you mean `{target}`?")
        previous = word


def _is_assignment(word: str) -> bool:
    # A target can be in a directory such as lr=0.1.
    return re.match(r"[\w.]+=", word) is not None and not re.search(r"\.(py|pt2)(:|$)", word)


def _is_name(word: str) -> bool:
    return all(part.isidentifier() for part in word.split(".")) and not word.endswith((".py", ".pt2"))
