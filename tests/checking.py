"""Short ways to ask the linter about a function."""

import torch

import fxlint

_at_bound = torch.zeros((), requires_grad=True)
CLAMP_STOPS_GRADIENT_AT_BOUND = not torch.autograd.grad(_at_bound.clamp(min=0), _at_bound)[0]
"""In newer releases of torch it does, and so keeps an infinite slope there from the weights."""


def warnings_in(function, *args, **options):
    """The rules of the warnings and errors, in source order."""
    report = fxlint.check(function, args, **options)
    assert not [gap for gap in report.unchecked if gap.kind == "op"]
    return [finding.rule for finding in report.findings if finding.severity != "note"]


def only_warning(function, *args, **options):
    (finding,) = [
        each for each in fxlint.check(function, args, **options).findings if each.severity != "note"
    ]
    return finding


def proven(function, *args, **options):
    """The proven range of the first output."""
    return fxlint.check(function, args, **options).outputs[0]


def line_of(function, text):
    """The number of the one line in a function, or a class, that holds some text."""
    import inspect

    lines, first = inspect.getsourcelines(function)
    (number,) = [first + offset for offset, line in enumerate(lines) if text in line]
    return number
