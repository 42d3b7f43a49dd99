"""Reads the `# fxlint: ignore[rule] reason` comments of a file, and the lines that each one covers."""

from __future__ import annotations

import keyword
import linecache
import re
import tokenize
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from fxlint.finding import Location

_DIRECTIVE = re.compile(r"#\s*fxlint\s*(?P<colon>:?)\s*(?P<verb>[A-Za-z-]+)\s*(?P<rest>[^#]*)", re.I)
# What people write from habit. Any other word after `fxlint:` starts a sentence, unless brackets follow it.
_VERBS = re.compile(r"(ign|igo|ingo|noqa|disable|skip$|off$|allow$|suppress$)", re.I)
_LAYOUT = (tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@dataclass(frozen=True)
class Suppression:
    """One rule of one comment."""

    rule: str
    """In lower case, with `-` for `_`. Empty if the comment is malformed."""
    location: Location
    """That of the rule's name, or else of the whole comment."""
    lines: range
    """The statement that holds the comment, or that follows a comment on a line of its own."""
    is_idle: bool = False
    """Whether those lines plainly compute nothing, as a `def` line does not."""
    written: str = ""
    """What a malformed comment says after `fxlint:`."""


@dataclass(frozen=True)
class CommentUse:
    """What one target's analysis says about the comments in the files that it ran through."""

    files: frozenset[str] = frozenset()
    """Those of the files that have such comments."""
    used: frozenset[Suppression] = frozenset()
    tried: frozenset[Suppression] = frozenset()
    """Those whose statement was analysed, with their rule selected."""


def suppressions_in(file: str) -> tuple[Suppression, ...]:
    linecache.checkcache(file)
    text = "".join(linecache.getlines(file))
    return _parse(file, text) if "fxlint" in text.lower() else ()


@lru_cache(maxsize=256)
def _parse(file: str, text: str) -> tuple[Suppression, ...]:
    return tuple(
        suppression
        for comments, code in _statements(text)
        for comment in comments
        for suppression in _read(file, comment, code)
    )


def _statements(text: str) -> Iterator[tuple[list[tokenize.TokenInfo], list[tokenize.TokenInfo]]]:
    """The comments and the code of each logical line. Of a compound statement, that is its header."""
    comments: list[tokenize.TokenInfo] = []
    code: list[tokenize.TokenInfo] = []
    lines = (f"{line}\n" for line in text.split("\n"))
    with suppress(tokenize.TokenError, SyntaxError):  # The file has been edited since it ran.
        for token in tokenize.generate_tokens(lines.__next__):
            if token.type == tokenize.COMMENT:
                comments.append(token)
            elif token.type == tokenize.NEWLINE:
                yield comments, code
                comments, code = [], []
            elif token.type not in _LAYOUT:
                code.append(token)
    yield comments, code


def _read(
    file: str, comment: tokenize.TokenInfo, code: Sequence[tokenize.TokenInfo]
) -> Iterator[Suppression]:
    line, offset = comment.start
    lines = range(code[0].start[0], code[-1].end[0] + 1) if code else range(0)

    def span(start: int, end: int) -> Location:
        return Location(file, line, offset + start + 1, line, offset + end + 1)

    for match in _DIRECTIVE.finditer(comment.string):
        verb, rest = match["verb"], match["rest"].rstrip()
        brackets = re.match(r"\[([^\]]*)\]", rest)
        if not brackets and not (match["colon"] and _VERBS.match(verb)):
            continue
        names = list(re.finditer(r"""[^\s,"']+""", brackets[1])) if brackets else []
        if verb.lower() != "ignore" or not names:
            whole = span(match.start(), match.start() + len(match[0].rstrip()))
            yield Suppression("", whole, lines, written=f"{verb} {rest}")
            continue
        start = match.start("rest") + 1
        for name in names:
            rule = name[0].lower().replace("_", "-")
            yield Suppression(rule, span(start + name.start(), start + name.end()), lines, _is_idle(code))


def _is_idle(code: Sequence[tokenize.TokenInfo]) -> bool:
    words = [token.string for token in code]
    if not words or words[0] in ("import", "from") or (words[0] in ("def", "class") and words[-1] == ":"):
        return True
    return all(
        word in ("return", "pass", "=", ",") or (word.isidentifier() and not keyword.iskeyword(word))
        for word in words
    ) and not any(word == "," for word in words[: words.index("=") if "=" in words else 0])
