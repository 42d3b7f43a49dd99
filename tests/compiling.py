"""Running programs under the `torch.compile` backend, with plain eager code in Inductor's place."""

import linecache
import warnings

import torch

from fxlint import HazardWarning


def compiled(function, **keywords):
    return torch.compile(function, backend="fxlint", **keywords)


def hazards(function, *args):
    """The warnings of one call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    assert not [each for each in caught if "fxlint could not" in str(each.message)]
    return [each for each in caught if each.category is HazardWarning]


def rule_of(warning):
    return str(warning.message).partition("[")[2].partition("]")[0]


def rules(function, *args):
    return [rule_of(each) for each in hazards(function, *args)]


def line_of(warning):
    return linecache.getline(warning.filename, warning.lineno).strip()


def counts(slot):
    return torch.zeros(4).scatter_add(0, slot, torch.ones(len(slot)))


def slots(length=8):
    return torch.arange(length) % 4
