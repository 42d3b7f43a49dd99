"""Revisions of which inputs there are: optional ones that turn out to be needed, and parts of containers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import nn

from fxlint.targets.inference.complaints import Complaint
from fxlint.targets.inference.guess import B, Guess, T
from fxlint.targets.inference.probe import Outcome
from fxlint.targets.inference.resizing import Move
from fxlint.targets.inference.subject import Subject
from fxlint.targets.paths import Accessor, canonical, root_of
from fxlint.targets.signatures import Parameters
from fxlint.targets.specs import SizeSpec, Spec, TensorSpec

_WANTS_A_LIST = r"(tuple|list|sequence) of Tensors|must be (a )?(tuple|list)|(expected|be) a (list|tuple)"


def restructured(
    subject: Subject,
    guess: Guess,
    outcome: Outcome,
    complaint: Complaint,
    values: Mapping[str, Any],
) -> Iterator[Move]:
    """`values` has every input and every container that the failed run was given, by name."""

    def part(name: str, step: Accessor) -> list[Spec]:
        return subject.forms(f"{name}{step}")[:1] if canonical(f"{name}{step}") else []

    error, failed = complaint.error, outcome.failed
    for name, value in values.items():
        if failed and failed.name == "__getitem__" and failed.args[0] is value:
            if isinstance(key := failed.args[1], str) and name in guess.specs:
                yield 0, guess.split(name, part(name, Accessor(key)))
        elif isinstance(error, AttributeError) and error.obj is value and error.name:
            if f".{error.name}(" in complaint.source:
                continue  # No spec describes a method.
            specs = part(name, Accessor(error.name, is_attribute=True))
            if isinstance(value, SimpleNamespace):
                yield 0, guess.with_specs(*specs)
            elif name in guess.specs and not hasattr(dict, error.name):
                yield 0, guess.split(name, specs)
        elif isinstance(error, KeyError) and isinstance(value, dict) and error.args:
            if isinstance(key := error.args[0], str) and key not in value:
                yield 0, guess.with_specs(*part(name, Accessor(key)))
        elif isinstance(value, list | tuple) and (
            complaint.says(r"(list|tuple) index out of range|not enough values|missing \d+ required")
        ):
            yield 1, guess.with_specs(*part(name, Accessor(len(value))))
            if name == subject.parameters.rest and len(value) == 1:
                yield from _passed_on(subject, guess, complaint)

    for spec in guess.tensors():
        if spec.name == root_of(spec.name) and spec.name not in guess.annotated:
            cost = 0.5 if complaint.says(_WANTS_A_LIST) else 7
            yield cost, guess.split(spec.name, _copies(spec, complaint.unpacked or 2))
    if failed and isinstance(error, TypeError):  # A tensor was given where torch takes a size.
        given = [name for name, value in values.items() if any(value is each for each in failed.operands)]
        yield 0.3, guess.with_specs(*(SizeSpec(name, T) for name in given if name in guess.specs))
    yield from _recurrent_state(guess, complaint)
    yield from _with_optional(subject, guess, complaint)


def _passed_on(subject: Subject, guess: Guess, complaint: Complaint) -> Iterator[Move]:
    """`forward(*args)` calls a method that lacks arguments. That method's parameters say what they are."""
    match = re.match(r"(?:[\w.]+\.)?(\w+)\(\) missing", complaint.text)
    method = getattr(complaint.raised_in(nn.Module), match[1], None) if match else None
    if callable(method):
        rest = subject.parameters.rest
        names = subject.name_items(rest, Parameters(method).required)
        yield -1, guess.split(rest, [spec for name in names for spec in subject.forms(name)[:1]])


def _copies(spec: TensorSpec, count: int) -> list[Spec]:
    return [replace(spec, name=f"{spec.name}[{position}]") for position in range(count)]


def _recurrent_state(guess: Guess, complaint: Complaint) -> Iterator[Move]:
    layer = complaint.raised_in(nn.RNNBase | nn.RNNCellBase)
    if layer is None or not complaint.says(r"hx|hidden|index"):
        return
    stack = (layer.num_layers * (1 + layer.bidirectional),) if isinstance(layer, nn.RNNBase) else ()
    batches = [shape[-2] for shape in complaint.shapes if len(shape) == 3][:1]
    shape = (*stack, *(guess.in_symbols(batches) or [B]), layer.hidden_size)
    states = [spec for spec in guess.tensors()[1:] if "float" in spec.dtype]
    if len(states) > 1:
        yield 0, guess.with_specs(*(replace(spec, shape=shape) for spec in states[-2:]))
    is_pair = isinstance(layer, nn.LSTM | nn.LSTMCell)
    for spec in reversed(states):
        state = TensorSpec(root_of(spec.name), spec.dtype, shape)
        yield 0.1, guess.split(state.name, _copies(state, 2) if is_pair else [state])


def _with_optional(subject: Subject, guess: Guess, complaint: Complaint) -> Iterator[Move]:
    unfilled = [name for name in subject.unfilled(guess) if subject.parameters.named[name].default is None]
    for order, name in enumerate(unfilled):
        if re.search(rf"\b{name}\b", f"{complaint.text} {complaint.source}"):
            yield 0.5 + 0.05 * order, subject.with_parameter(guess, name)
        elif complaint.says(r"None|specify|provide|requires?\b"):
            yield 1.5 + 0.2 * order, subject.with_parameter(guess, name)
        else:
            yield 3.5 + 0.5 * order, subject.with_parameter(guess, name)
