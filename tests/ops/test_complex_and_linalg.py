"""Complex tensors, Fourier transforms and linear algebra."""

import math

import pytest
import torch

from tests.ops.harness import assert_sound
from tests.ops.layers import N, bounds, call, filled, random, span
from tests.ops.models import hazards

COMPLEX = {
    "parts": lambda z: [z.real, z.imag, torch.view_as_complex(torch.view_as_real(z)), torch._neg_view(z)],
    "conjugate": lambda z: [z.conj(), z.conj_physical()],
    "polar": lambda z: [torch.polar(z.real, z.imag), z.angle(), z.real.angle()],
    "div": lambda z: [z / 3, z / (1 - 2j), z / z.flip(0), z / z.real, z.reciprocal()],
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "pow": lambda z: [z**2, z**0.3, z**-1],
    "sgn": torch.sgn,
    "mean": lambda z: [z.mean(), z.mean(1, keepdim=True), z.cumsum(0)],
    "fft": lambda z: [
        transform(z, norm=norm)
        for transform in (torch.fft.fft2, torch.fft.irfft)
        for norm in ("backward", "ortho", "forward")
    ],
    "real fft": lambda z: [torch.fft.rfft(z.real), torch.fft.rfft2(z.real, norm="forward")],
}
LINALG = {
    "svd": torch.linalg.svd,
    "eigh": torch.linalg.eigh,
    "eig": torch.linalg.eig,
    "qr": lambda a: [*torch.linalg.qr(a), *torch.geqrf(a)],
    "lu": lambda a: [*torch.linalg.lu(a), *torch.lu_unpack(*torch.linalg.lu_factor_ex(a)[:2])],
    "ldl": torch.linalg.ldl_factor_ex,
    "cholesky": torch.linalg.cholesky_ex,
    "solvers": lambda a: [*torch.linalg.inv_ex(a), *torch.linalg.solve_ex(a, a), torch.linalg.pinv(a)],
    "lstsq": lambda a: torch.linalg.lstsq(a[..., :2], a, driver="gelsd"),
    "determinants": lambda a: [a.det(), *a.slogdet()],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_ops_are_sound(name, dtype):
    parts = random(3, 17, dtype=dtype, grad=False), random(17, 3, dtype=dtype, grad=False).T
    assert_sound(lambda a, b: COMPLEX[name](torch.complex(a, b)), *parts, rounds=24)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("name", LINALG)
def test_linear_algebra_is_sound(name, dtype):
    a = random(2, 4, 4, grad=False).to(dtype)
    for matrix in (a, a * 1e-40, a * 1e18, a * 0, a * 0 + 3, a @ a.mT):
        assert_sound(LINALG[name], matrix, rounds=1)


def spectrum(size, *shape):
    return span(-size, size, *shape, dtype="complex64")


def test_a_transform_grows_with_its_length():
    for normalization, size in enumerate([16, 4, 1]):
        _, result = call("_fft_r2c", (N, 9), span(0, 1, N, 16), [1], normalization, True, dtype="complex64")
        assert bounds(result) == (-size, size)
    assert bounds(call("_fft_r2c", (N, 9), filled(0, N, 16), [1], 0, True, dtype="complex64")[1]) == (0, 0)


def test_a_rotation_is_finite():
    _, turn = call("polar", (N,), filled(1, N), span(-1e6, 1e6, N), dtype="complex64", proving=True)
    assert bounds(turn) == (-1, 1)
    assert bounds(call("view_as_real", (N, 2), turn)[1]) == (-1, 1)
    op, turn = call("exp", (N,), spectrum(1000, N), dtype="complex64")
    assert (turn.is_finite, op.flags) == (True, [])


def test_complex_division_needs_a_divisor():
    op, result = call("div", (N,), spectrum(4, N), 2.0, dtype="complex64")
    assert (bounds(result), op.flags) == (pytest.approx((-math.sqrt(8), math.sqrt(8))), [])
    assert hazards(call("div", (N,), spectrum(4, N), filled(0, N), dtype="complex64")[0]) == {
        "ZERO_DIVISOR": True
    }


@pytest.mark.parametrize(
    ("name", "shape", "rest"),
    [
        ("sqrt", (N,), []),
        ("pow", (N,), [2]),
        ("mean", (), []),
        ("div", (N,), [3]),
        ("_fft_c2c", (N,), [[0], 0, True]),
    ],
)
def test_complex_ops_can_be_assumed_finite(name, shape, rest):
    op, result = call(
        name, shape, spectrum(3e38, N), *rest, dtype="complex64", proving=True, may_overflow=False
    )
    assert (result.is_finite, op.flags) == (True, [])


def test_singular_values_are_nonnegative_and_their_vectors_short():
    _, (u, s, _) = call("_linalg_svd", [(4, 4), (4,), (4, 4)], span(-2, 2, 4, 4), proving=True)
    assert (s.min, bounds(s)[1]) == (0, pytest.approx(8, rel=1e-3))
    assert bounds(u) == pytest.approx((-1, 1), rel=1e-3)


def test_an_inverse_is_ordinarily_finite_but_never_proven_so():
    def inverse(a, **options):
        op, (result, _) = call("linalg_inv_ex", [(4, 4), ()], a, dtype=["float32", "int32"], **options)
        return result.is_finite, hazards(op)

    assert inverse(span(-2, 2, 4, 4)) == (True, {})
    assert inverse(span(-2, 2, 4, 4), proving=True) == (False, {"ZERO_DIVISOR": False})
    assert inverse(filled(0, 4, 4))[1] == {"ZERO_DIVISOR": True}


def test_an_ordinary_determinant_does_not_overflow():
    op, (result, *_) = call("_linalg_det", [(64, 64), (64, 64), None], span(-1000, 1000, 64, 64))
    assert (result.is_finite, op.flags) == (True, [])
