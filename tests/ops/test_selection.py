import math

import numpy as np
import pytest
import torch

from fxlint.domain.dtypes import BOOL, FLOAT32, INT64
from tests.ops.placement import (
    N,
    apply,
    assert_keeps_constants,
    assert_sound_when_partly_known,
    between,
    constant,
    ends,
    sample,
)

EDGES = torch.tensor([-math.inf, -2, 0, 0, 1, 3])
SEARCHES = {
    "nonzero": lambda x: (x.nonzero(), x.nonzero_static(size=30), x.nonzero_static(size=2, fill_value=7)),
    "unique": lambda x: (*x.unique(return_inverse=True, return_counts=True), x.unique()),
    "repeat_interleave": lambda x: x.repeat_interleave(torch.tensor([2, 0, 1, 1]), 0),
    "searchsorted": lambda x: (torch.searchsorted(EDGES, x), torch.bucketize(x, EDGES, right=True)),
    "isin": lambda x: (torch.isin(x, EDGES), torch.isin(x, 1, invert=True), torch.isin(0, x)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
@pytest.mark.parametrize("name", SEARCHES)
def test_searches_are_sound(name, dtype):
    assert_sound_when_partly_known(SEARCHES[name], sample(4, 5, dtype=dtype).detach(), rounds=8)


@pytest.mark.parametrize("name", SEARCHES)
def test_searches_keep_constants(name):
    assert_keeps_constants(SEARCHES[name], sample(4, 5, dtype=torch.int64))


def test_distinct_slices_and_runs_are_sound():
    def distinct(x):
        return *x.unique(True, True, True, dim=1), *x.unique_consecutive(True, True)

    assert_sound_when_partly_known(distinct, sample(2, 9, dtype=torch.int64) // 4)


def test_each_column_of_nonzero_stays_on_its_axis():
    mask = between(0, np.array([0, 1, 1, 0]), (9, 4), BOOL)
    assert ends(apply("nonzero", mask, shape=(N, 2), dtype=INT64)[1]) == ([0, 1], [8, 2])
    assert apply("nonzero", between(0, 1, (N,), BOOL), shape=(5, 1), dtype=INT64)[1].symbolic == (0, N - 1)


def test_every_distinct_value_occurs():
    results = [(FLOAT32, (7,)), (INT64, (N,)), (INT64, (7,))]
    _, (values, inverse, counts) = apply("_unique2", between(2, 3, (N,)), True, True, True, results=results)
    assert (ends(values), ends(inverse), counts.symbolic) == ((2, 3), (0, 6), (1, N))


def test_a_search_can_end_past_the_last_boundary():
    edges = constant([0.0, 0.5, 1.0])
    assert ends(apply("bucketize", between(0.1, 1, (N,)), edges, shape=(N,), dtype=INT64)[1]) == (1, 2)
    assert ends(apply("bucketize", between(0.1, 1, (N,)), edges, right=True, shape=(N,), dtype=INT64)[1]) == (
        1,
        3,
    )
    _, found = apply("searchsorted", between(0, 1, (N,)), between(0, 1, (4,)), shape=(4,), dtype=INT64)
    assert found.symbolic == (0, N)
