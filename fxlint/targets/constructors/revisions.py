"""From an error to the constructor arguments that are worth trying next."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace

from fxlint.targets.constructors.candidates import DICT, NAMESPACE, TENSORS, Candidates, string_text
from fxlint.targets.constructors.names import LAYER_CLASSES, MODULES, WIDTHS
from fxlint.targets.inference.complaints import Complaint

Values = Mapping[str, str]
Move = tuple[float, Values]
"""New values for some slots, with a cost that is low if they are likely to be right."""


def revisions(values: Values, complaint: Complaint, candidates: Candidates) -> Iterator[Move]:
    yield from _additions(values, complaint, candidates)
    for slot, text in values.items():
        is_named = _mentions(complaint.text, slot) or _mentions(complaint.source, slot)
        is_quoted = re.search(rf"(?<![\w.]){re.escape(text)}(?![\w.])", complaint.text) is not None
        is_near = any(_mentions(each, slot) for each in complaint.statements)
        cost = 0 if is_named and is_quoted else 0.3 if is_named or is_quoted else 1 if is_near else 3
        for rank, other in enumerate(_suggested(text, complaint) if is_named or is_quoted else ()):
            yield cost + 0.15 * rank, {slot: other}
        for rank, other in enumerate(each for each in candidates.by_slot.get(slot, ()) if each != text):
            yield cost + 0.6 + 0.3 * rank, {slot: other}
    widths = [slot for slot, text in values.items() if text in WIDTHS]
    if len(widths) > 1:  # As a residual connection needs.
        cost = -0.1 if sum(int(values[slot]) in complaint.numbers for slot in widths) > 1 else 0.9
        yield cost, dict.fromkeys(widths, values[widths[0]])
    yield from _of_equal_length(values)


def _additions(values: Values, complaint: Complaint, candidates: Candidates) -> Iterator[Move]:
    """Slots that turn out to be needed."""

    def added(cost: float, *slots: str) -> Iterator[Move]:
        found = [candidates.first_values(slot) for slot in slots if slot not in values]
        if found and all(found):
            yield cost, {slot: text for each in found for slot, text in (each or {}).items()}

    error, configs = complaint.error, [slot for slot, text in values.items() if text in (NAMESPACE, DICT)]
    unset = candidates.unset(values)
    if isinstance(error, TypeError) and complaint.says(r"missing \d+ required"):
        names = re.findall(r"'(\w+)'", complaint.text)
        for prefix in dict.fromkeys(
            slot.removesuffix(names[0]) for slot in unset if _is_called(slot, names[0])
        ):
            yield from added(-1, *(prefix + name for name in names))
    if isinstance(error, KeyError) and error.args and "kwargs[" in complaint.source:
        yield from added(-1, str(error.args[0]))
    for slot in configs:
        if isinstance(error, AttributeError) and isinstance(error.obj, SimpleNamespace):
            yield from added(-1, f"{slot}.{error.name}")
        elif isinstance(error, KeyError) and error.args and str(error.args[0]).isidentifier():
            yield from added(-1, f"{slot}.{error.args[0]}")
    # A default of None or -1 is often a placeholder.
    for slot in (slot for slot, each in unset.items() if repr(each.default) in ("None", "-1")):
        if _mentions(complaint.text, slot) or _mentions(complaint.source, slot):
            yield from added(0.4 - 0.6 * _mentions(complaint.text, slot), slot)
        elif complaint.says("None|negative|^$") and any(
            _mentions(each, slot) for each in complaint.statements
        ):
            yield from added(1.2, slot)


def _suggested(text: str, complaint: Complaint) -> Iterator[str]:
    """What the error says that a value should have been."""
    if complaint.says("not callable|not a Module"):
        yield from (MODULES[0], LAYER_CLASSES[0])
    elif complaint.says(r"must be (a )?Tensor|'Tensor' and|(int|float|list)' object has no attribute"):
        yield from TENSORS[:3]
    elif text.isdigit() and complaint.says("not (iterable|subscriptable)|has no len"):
        yield from (f"[{', '.join([text] * count)}]" for count in (2, 4, 3))
    elif text.isdigit():
        value, numbers = int(text), [each for each in complaint.numbers[:6] if each != int(text)]
        if complaint.says("divisible|multiple|divide") or "%" in complaint.source:
            yield from (str(value + -value % each) for each in numbers if value % each and each < 1024)
            yield from (str(value + 1) for _ in range(2 in numbers))
        if complaint.says("(less|greater|larger|smaller|more) than"):
            yield from (str(each * 2 if each > value else max(each // 2, 1)) for each in numbers)
        yield from map(str, numbers)
    if not text[0].isdigit() or complaint.says("one of|unknown|unsupported|invalid|not supported"):
        yield from (string_text(each) for each in complaint.choices[:6] if string_text(each) != text)


def _of_equal_length(values: Values) -> Iterator[Move]:
    """Lists with an item for each stage must agree."""
    lists = {
        slot: text[1:-1].split(", ") for slot, text in values.items() if re.fullmatch(r"\[[\d., ]+\]", text)
    }
    for length in (4, 3, 2) if len(lists) > 1 else ():
        items = {slot: itertools.islice(itertools.cycle(each), length) for slot, each in lists.items()}
        yield 0.8, {slot: f"[{', '.join(each)}]" for slot, each in items.items()}


def _is_called(slot: str, name: str) -> bool:
    return slot.rpartition(".")[2] == name


def _mentions(text: str, slot: str) -> bool:
    return re.search(rf"\b{slot.rpartition('.')[2]}\b", text) is not None
