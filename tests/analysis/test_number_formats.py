"""Float8, fake quantization, complex numbers, and the integer results that differ on CUDA."""

import pytest
import torch
from torch.ao import quantization

import fxlint
from tests.checking import is_silent, only_warning, proven, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WITHOUT_INF = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
FLOAT8 = [E4M3, E5M2, *WITHOUT_INF]


@pytest.fixture
def x():
    return torch.randn(16, 16, generator=torch.Generator().manual_seed(0))


def scaled_to(limit, dtype):
    return lambda x: (x * (limit / x.abs().amax().clamp(min=1e-6))).to(dtype).float()


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_each_float8_format_ends_as_torch_has_it(dtype, x):
    def cast(x):
        return (x * 100).to(dtype).float()

    past_the_end, end = cast(torch.tensor(1e4)), torch.finfo(dtype).max
    assert only_warning(cast, x).rule == "half-overflow"
    assert proven(cast, x) == fxlint.Bounds(-end, end, bool(past_the_end.isnan()), bool(past_the_end.isinf()))


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_a_value_that_is_scaled_or_clamped_to_fit_is_proven_finite(dtype, x):
    end = torch.finfo(dtype).max
    for function in (scaled_to(end, dtype), lambda x: x.clamp(-end, end).to(dtype).float()):
        assert warnings_in(function, x) == []
        assert proven(function, x) == fxlint.Bounds(-end, end)


def test_the_scale_of_one_format_overflows_another(x):
    function = scaled_to(448, torch.float8_e4m3fnuz)
    assert function(x).isnan().any()
    assert "ends at ±240; a larger value becomes NaN" in only_warning(function, x).message


@pytest.mark.parametrize("dtype", WITHOUT_INF, ids=str)
def test_a_mask_is_nan_in_a_format_without_inf(dtype, x):
    def masked(x):
        return x.tanh().masked_fill(x > 30, -torch.inf).to(dtype).float()

    assert masked(x + 40).isnan().all()
    assert "has no inf" in only_warning(masked, x).message


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_a_float8_input_has_the_range_of_its_format(dtype, x):
    end = torch.finfo(dtype).max
    assert proven(lambda x: x.float(), x.to(dtype)) == fxlint.Bounds(-end, end)
    name = str(dtype).removeprefix("torch.")
    assert proven(lambda x: x.float(), inputs=f"x={name}[4] in 1..2") == fxlint.Bounds(1, 2)


def test_a_cast_that_overflows_is_confirmed(x):
    assert only_warning(lambda x: (x * 100).to(E5M2).float(), x, confirm=True).confirmed


@pytest.mark.parametrize(("dtype", "rules"), [(torch.bfloat16, []), (torch.float16, ["half-overflow"])])
def test_a_scaled_product_must_fit_its_result(dtype, rules, x):
    def product(a, b):
        scale_a, scale_b = (each.abs().amax().clamp(min=1e-6) / 448 for each in (a, b))
        return torch._scaled_mm(
            (a / scale_a).to(E4M3), (b / scale_b).to(E4M3).t(), scale_a, scale_b, out_dtype=dtype
        )

    assert product(x * 300, x * 300).isinf().any() == bool(rules)
    report = fxlint.check(product, (x, x.clone()))
    assert (report.status, [each.rule for each in report.shown]) == ("complete", rules)


def test_fake_quantization_stays_on_its_grid_and_rounds_to_zero(x):
    def rounded(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127)

    bounds = proven(rounded, x)
    assert (bounds.min, bounds.max) == pytest.approx((-12.8, 12.7))
    assert warnings_in(lambda x: 1 / rounded(x.abs() + 0.01), x + 9) == ["div-by-zero"]


@pytest.mark.parametrize(
    "build",
    [
        quantization.FakeQuantize,
        quantization.FusedMovingAvgObsFakeQuantize,
        quantization.default_histogram_fake_quant,
        quantization.MinMaxObserver,
    ],
)
def test_an_observer_is_followed_and_put_back(build, x):
    module = build()
    before = {name: each.clone() for name, each in module.state_dict().items()}
    assert is_silent(fxlint.check(module, (x,)))
    torch.testing.assert_close(module.state_dict(), before)


@pytest.mark.parametrize("version", [0, 1])
def test_a_model_prepared_for_quantization_gets_a_report(version, x):
    model = torch.nn.Sequential(quantization.QuantStub(), torch.nn.Linear(16, 2), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version=version)
    report = fxlint.check(quantization.prepare_qat(model), (x,))
    assert (report.shown, [gap for gap in report.unchecked if gap.kind == "op"]) == ((), [])


@pytest.mark.parametrize(("name", "part"), [("exp", "real"), ("sin", "imaginary")])
def test_a_complex_function_grows_with_one_part(name, part, x):
    def function(x):
        return getattr(torch.complex(x, x), name)().real

    assert not function(torch.tensor(100.0)).isfinite()
    assert only_warning(function, x).message.startswith(f"the {part} part")


def test_a_rotation_is_proven_finite(x):
    assert is_silent(fxlint.check(lambda x: torch.exp(1j * x).real, (x,)))


def test_the_logarithm_of_a_blank_spectrum(x):
    assert warnings_in(lambda x: torch.fft.rfft(x).log().real, x) == ["domain"]


def test_the_sign_of_a_subnormal_number_is_not_proven_finite(x):
    def sign(x):
        return torch.view_as_real(torch.complex(x, -x).sgn())

    assert proven(sign, x).nan
    if torch.__version__ < (2, 14):  # Later releases may mend it.
        assert not sign(torch.full((4,), 1e-44)).isfinite().all()


def test_an_op_whose_model_is_for_real_numbers_is_listed(x):
    report = fxlint.check(lambda x: torch.complex(x, x).detach().logcumsumexp(0).real, (x,))
    assert [gap.detail for gap in report.unchecked] == ["aten.logcumsumexp on complex numbers"]


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder])
def test_an_integer_divisor_of_zero_proves_nothing_since_cuda_goes_on(divide):
    def function(a, b):
        return divide(a.clamp(0, 5), b.clamp(0, 3))

    numbers = torch.arange(1, 5), torch.arange(1, 5)
    assert "CUDA" in only_warning(function, *numbers).message
    assert proven(function, *numbers).max is None


def test_a_constant_nan_casts_to_what_either_device_gives():
    bounds = proven(lambda: torch.full((4,), torch.nan).int())
    assert bounds.min <= -(2**31)
    assert bounds.max >= 0
