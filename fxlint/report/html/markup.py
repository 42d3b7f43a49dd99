"""Building HTML so that text stays text: whatever `tag` did not make is escaped."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable

from fxlint.report.source import printable

_VOID = {"meta", "link"}


class Html(str):
    """Markup, as opposed to text."""

    __slots__ = ()


Content = str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """An element. `name` may carry classes, as in `span.badge.error`; `_` in an attribute stands for `-`."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(filter(None, classes)) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>" if name in _VOID else f"<{name}{written}>{joined(content)}</{name}>")


def joined(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(_escaped(content))
    return Html("".join(map(joined, content or ())))


def prose(message: str) -> Html:
    """A message, with its `quoted` parts set as code."""
    parts = re.split("`([^`\n]+)`", message)
    return joined(tag("code", part) if position % 2 else part for position, part in enumerate(parts))


def _escaped(text: str) -> str:
    # The page may be printed to a CI log, where no line of it may read as a command.
    escaped = "&#10;".join(html.escape(printable(line)) for line in text.split("\n"))
    return escaped.replace("[", "&#91;")
