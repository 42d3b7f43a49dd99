"""The message for inputs that cannot be inferred: a command to fill in, with all that was found."""

from __future__ import annotations

import textwrap

from fxlint.source.frames import user_location
from fxlint.spelling import quoted
from fxlint.targets.failure import NeedsInputs, describe
from fxlint.targets.inference.search import Inference
from fxlint.targets.paths import root_of
from fxlint.targets.request import Dialect, InputRequest
from fxlint.targets.signatures import Call, Parameters
from fxlint.targets.specs import spec_text

_LONGEST_ERROR = 300


def ask_for_inputs(
    parameters: Parameters,
    known: Call,
    found: Inference,
    source: str | None,
    request: InputRequest,
    target: str,
) -> NeedsInputs:
    """`source` is what gave the other arguments, if anything did."""
    guessed = dict.fromkeys(root_of(spec.name) for spec in found.specs)
    names = found.unknown or parameters.missing(known) or list(guessed)
    lines = [f"cannot infer {quoted(names)} for `{parameters.owner}`"]
    if source:
        lines[0] += f", and {source} does not give {'it' if len(names) == 1 else 'them'}"
    specs = [*map(spec_text, found.specs), *(f"{name}=VALUE" for name in found.unknown)]
    flags = request.dialect.inputs(*specs)
    task = "fill in each VALUE" if found.unknown else "correct the closest guess"
    if request.dialect is Dialect.PYTHON:
        lines.append(f"help: pass example inputs in `args`, or {task}: {flags}")
    elif target:
        lines.append(f"help: define get_inputs() in the target's file, or {task}:")
        lines.append(f"      fxlint check {target} {flags}")
    else:
        lines.append(f"help: {task}, and add it to the command: {flags}")
    if found.error is None:
        return NeedsInputs("\n".join(lines))
    reason = textwrap.shorten(describe(found.error), _LONGEST_ERROR, placeholder=" ...")
    lines.append(f"note: on that guess the model raised {reason}")
    error = NeedsInputs("\n".join(lines), user_location(found.error))
    error.__cause__ = found.error
    return error
