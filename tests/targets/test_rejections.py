import pytest
import torch
from torch.nn import functional

import fxlint
from fxlint.errors import TargetError

TABLE = torch.ones(9, 2)


def rejection(function, *specs):
    with pytest.raises(TargetError) as raised:
        fxlint.check(function, inputs=specs or ["x=float32[B]"])
    return str(raised.value)


def needs_a_multiple(x):
    if len(x) % 16:
        raise ValueError("expected a multiple of 16")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.embedding(x, TABLE),
        lambda x: TABLE[x],
        lambda x: TABLE[0].gather(0, x),
        lambda x: TABLE.index_select(0, x),
        lambda x: functional.cross_entropy(torch.ones(len(x), 3), x),
    ],
)
def test_float_ids_are_pointed_to_int64(function):
    message = rejection(function)
    assert 'write inputs=["x=int64[B]"]' in message
    assert "another size" not in message


def test_several_float_inputs_are_all_named():
    assert "int64, but `x` and `i`" in rejection(lambda x, i: x[i], "x=float32[B]", "i=float32[B]")


@pytest.mark.parametrize("function", [lambda x: x.view(16), lambda x: x + TABLE, needs_a_multiple])
def test_shape_error_offers_another_size(function):
    assert "choose another size" in rejection(function)


@pytest.mark.parametrize("function", [lambda x: x @ x.double(), lambda x: x.dtype.size, lambda x: {}["key"]])
def test_other_errors_get_no_advice(function):
    assert "help:" not in rejection(function)
