import re
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

from fxlint.capture.core.program import Declaration
from fxlint.config import make_options
from fxlint.domain.sizes import size_symbol
from fxlint.errors import TargetError, UsageError
from fxlint.targets.inputs import make_program
from fxlint.targets.request import Dialect, make_request
from fxlint.targets.signatures import Call


def model(x, y=None, n=None, *, scale=1):
    return x


def named(x, mode: str):
    return x


def program(*specs, args=(), kwargs=None, function=model, **dims):
    request = make_request(specs, make_options({"dims": dims}, ()), Dialect.COMMAND_LINE)
    return make_program(function, Call(args, kwargs or {}), request, source="get_inputs()", target="m.py:f")


def test_named_sizes_reach_shapes_bounds_and_scalars():
    made = program("x=int32[E] in 0..N-1", "y=float32[2*E,5]", "n=N", N="1..100000")
    edges, nodes = size_symbol("E"), size_symbol("N")
    assert made.example_sizes == {"E": 11, "N": 7}  # 5 is taken by a literal axis
    x, y, n = made.args
    assert (x.shape, x.dtype, y.shape, n) == ((11,), torch.int32, (22, 5), 7)
    assert 0 <= x.min() < x.max() <= 6
    assert made.declared == {
        "x": Declaration((edges,), 0, nodes - 1),
        "y": Declaration((2 * edges, 5)),
        "n": Declaration(None, nodes, nodes),
    }


@pytest.mark.parametrize(
    ("span", "size"),
    [("1..4", 4), ("0..1", 1), ("100..1000", 101), ("24..28", 28), ("1..999@64", 64), ("8", 8)],
)
def test_example_size_obeys_its_range(span, size):
    assert program("x=float32[N]", N=span).example_sizes == {"N": size}


def test_narrow_range_chooses_first():
    assert program("x=float32[A,B]", B="5..5").example_sizes == {"A": 7, "B": 5}


def test_made_up_values():
    before = torch.get_rng_state()
    x, y, n = program("x=float32[99] grad", "y=int64[9]", "n=bool[9]").args
    assert x.requires_grad
    assert x.min() < 0 < x.max()
    assert not y.any()
    assert n.all()
    assert torch.equal(x, program("x=float32[99]").args[0])
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("spec", "low", "high"),
    [
        ("bf16[999] in 0.001..0.999", 0.001, 0.999),
        ("fp16[99] in -1e9..1e9", -65504, 65504),
        ("fp64[99] in -1e308..1e308", -1e308, 1e308),
        ("fp32[99] in 2..", 2, 99),
        ("fp32[99] in ..-2", -99, -2),
        ("uint8[99] in 250..999", 250, 255),
        ("int64[99] in -2**63..2**63-1", -(2**63), 2**63 - 1),
        ("int64[9] in 3..", 3, 3),
    ],
)
def test_made_up_values_lie_in_their_range(spec, low, high):
    assert all(low <= value <= high for value in program(f"x={spec}").args[0].tolist())


def test_spec_takes_sizes_and_values_from_the_example():
    x, y = torch.randn(64, 8), torch.arange(64)
    made = program("y=int64[N] in 0..N-1", args=(x, y))
    assert made.example_sizes == {"N": 64}
    assert made.args[0] is x
    assert made.args[1] is y


def test_example_that_does_not_fit_is_replaced():
    made = program("y=int64[N] in 0..3", "scale=2", args=(torch.randn(64),), kwargs={"y": torch.arange(64)})
    assert made.args[1].shape == (64,)
    assert made.args[1].max() <= 3
    assert made.kwargs == {"scale": 2}


def test_size_one_is_kept_only_to_agree_with_other_arguments():
    assert program("x=float32[B]", args=(torch.ones(1),)).example_sizes == {"B": 5}
    assert program("x=float32[B]", args=(torch.ones(1), torch.ones(1))).example_sizes == {"B": 1}


def test_grad_leaves_the_callers_tensor_alone():
    x = torch.randn(3)
    assert program("x=float32[3] grad", args=(x,)).args[0].requires_grad
    assert not x.requires_grad


def test_arguments_after_a_gap_go_by_keyword():
    made = program("x=float32[2]", "n=3")
    assert (len(made.args), made.kwargs) == (1, {"n": 3})


@pytest.mark.parametrize(
    ("specs", "settings", "message"),
    [
        ((), {"function": named}, 'fxlint check m.py:f --input "x=float32[2,24]" --input "mode=VALUE"'),
        (("x=1", "scal=2"), {}, "has no parameter `scal`; did you mean `scale`?"),
        ((), {"args": (1, 2, 3, 4)}, "gives 4 positional arguments, but `model(x, y, n)` takes 3"),
        ((), {"args": (1,), "kwargs": {"x": 1}}, "both by position and by name"),
        ((), {"function": named, "args": (1,)}, "`mode` for `named`, and get_inputs() does not give it"),
        (("x=float32[N-9]",), {}, "is -4, which is not a size\nhelp: the example used N=5"),
        (("x=uint8[2] in 300..400",), {}, "no uint8 value lies in 300..400"),
        (("x=float32[100000,100000]",), {}, "too large to build"),
        (("x[1]=1",), {}, "`x[1]` is given, but `x[0]` is not"),
        (("x[0]=1", "x.a=2"), {}, "mix keys, positions and attributes"),
        (("x=1", "x.a=2"), {}, "both as a whole and in parts"),
        (("x['a']=1",), {"args": (torch.ones(2),)}, "`x` is a Tensor, which has no part `a`"),
        (("x=1",), {"function": lambda *tensors: None}, "are `tensors[0]`, `tensors[1]`"),
        ((), {"function": torch.nn.ModuleList()}, "`ModuleList` has no forward method"),
    ],
)
def test_inputs_that_do_not_fit(specs, settings, message):
    with pytest.raises(TargetError, match=re.escape(message)):
        program(*specs, **settings)


def test_dim_that_no_input_uses():
    with pytest.raises(
        UsageError, match=r'(?s)no input uses the size `n`; did you mean `N`.*--input "x=float32\[n'
    ):
        program("x=float32[N]", n="1..9")


def test_specs_build_containers():
    x, y, n = program("x[image]=float32[2,3]", 'x["meta"][0]=7', "y[0]=1", "y[1]=2", "n.width=3").args
    assert (x["image"].shape, x["meta"], y, n.width) == ((2, 3), [7], [1, 2], 3)


def test_specs_fill_star_args():
    made = program("first=1", "rest[0]=2", "rest[1]=int64[3] in 4..5", function=lambda first, *rest: first)
    assert made.args[:2] == (1, 2)
    assert made.declared == {"args[2]": Declaration((3,), 4, 5)}


@dataclass(frozen=True)
class Frozen:
    a: torch.Tensor
    b: torch.Tensor


@pytest.mark.parametrize(
    ("kind", "path"), [(dict, "x['b']"), (Frozen, "x.b"), (namedtuple("Pair", "a b"), "x[1]")]
)
def test_spec_replaces_one_part_of_a_copy(kind, path):
    def parts(whole):
        return list(whole.values()) if kind is dict else [whole.a, whole.b]

    a, b = torch.ones(2), torch.zeros(2)
    given = kind(a=a, b=b)
    made = program("x.b=float32[2] in 1..2", args=(given,))
    assert type(made.args[0]) is kind
    assert parts(made.args[0])[0] is a
    assert parts(made.args[0])[1].min() >= 1
    assert parts(given)[1] is b
    assert made.declared == {path: Declaration((2,), 1, 2)}
