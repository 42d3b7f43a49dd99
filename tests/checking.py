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


def is_silent(report):
    """Complete, with not even a note: a claim that no result can be NaN or inf."""
    return report.status == "complete" and not report.findings


def gradients_fail(function, *inputs):
    """Whether real torch gives a finite result and a gradient that is not."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    result.sum().backward()
    return bool(result.isfinite().all()) and not all(each.grad.isfinite().all() for each in inputs)


def penalty(function):
    """A loss on a function's slope, whose own gradient needs the second derivative."""

    def squashed_slope(x):
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return slope.tanh().sum()

    return squashed_slope
