"""Float32 products whose factors a GPU rounds to TF32."""

import pytest
import torch
import torch.nn.functional as F

import fxlint
from fxlint.capture.core.precision import matmul_precision
from fxlint.domain.dtypes import FLOAT32
from fxlint.ops.call import Call, Result
from fxlint.ops.evaluation import evaluate
from fxlint.ops.table import find_model
from fxlint.ops.tensors import range_of
from tests.checking import proven, warnings_in
from tests.ops.harness import escapes

backends = torch.backends


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    # Torch's own test helpers, which other files import, freeze these settings.
    monkeypatch.setitem(backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True)
    yield
    torch.set_float32_matmul_precision("highest")
    for each in (backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul):
        each.fp32_precision = "none"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([], "ieee"),
        (["high"], "tf32"),
        (["medium"], "bf16"),
        (["high", "highest"], "ieee"),
        ([(backends.cuda.matmul, "allow_tf32", True)], "tf32"),
        ([(backends.cuda.matmul, "fp32_precision", "tf32")], "tf32"),
        ([(backends, "fp32_precision", "tf32")], "tf32"),
        ([(backends.cudnn, "fp32_precision", "tf32")], "tf32"),
        (
            [(backends.cudnn, "fp32_precision", "tf32"), (backends.cuda.matmul, "fp32_precision", "ieee")],
            "ieee",
        ),
        (
            [(backends.cuda.matmul, "allow_tf32", True), (backends.cuda.matmul, "fp32_precision", "ieee")],
            "ieee",
        ),
        (["highest", (backends.cuda.matmul, "fp32_precision", "tf32")], "tf32"),
    ],
)
def test_every_way_to_set_it_is_read(steps, expected):
    for step in steps:
        torch.set_float32_matmul_precision(step) if isinstance(step, str) else setattr(*step)
    assert matmul_precision() == expected


def test_the_environment_variable_is_read(monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    assert matmul_precision() == "tf32"


def test_recurrent_layers_follow_the_switch_of_cudnn():
    layer = torch.nn.RNN(1, 1, nonlinearity="relu", bias=False).requires_grad_(False)
    layer.weight_ih_l0.fill_(1), layer.weight_hh_l0.zero_()

    def largest():
        return proven(lambda x: layer(x.clamp(0, 4095))[0], torch.rand(1, 1, 1)).max

    assert largest() >= 4096
    backends.cudnn.rnn.fp32_precision = "ieee"
    try:
        assert largest() < 4096
    finally:
        backends.cudnn.rnn.fp32_precision = "tf32"


COPIES = {
    "mm": lambda x: x @ torch.eye(2),
    "linear": lambda x: F.linear(x, torch.eye(2), torch.zeros(2)),
    "bmm": lambda x: torch.einsum("bij,bjk->bik", x[None], torch.eye(2)[None]),
    "baddbmm": lambda x: torch.baddbmm(torch.zeros(2), x[None], torch.eye(2)[None]),
    "addbmm": lambda x: torch.addbmm(torch.zeros(1), x[None, :, :1], torch.ones(1, 1, 1)),
    "attention": lambda x: F.scaled_dot_product_attention(x[None] * 0, x[None] * 0, x[None]),
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("is_constant", [False, True])
def test_4095_can_become_4096(name, is_constant):
    def lookup(position, table):
        position = torch.full((5, 2), 4095.0) if is_constant else position.clamp(0, 4095)
        return table[COPIES[name](position).long()]

    inputs = torch.rand(5, 2) * 4000, torch.randn(4096)
    assert not fxlint.check(lookup, inputs).findings
    torch.set_float32_matmul_precision("high")
    assert "index-out-of-bounds" in [each.rule for each in fxlint.check(lookup, inputs).findings]


def test_numbers_that_tf32_can_hold_stay_exact():
    def lookup(position, table):
        return table[(position.clamp(0, 2047).floor() @ torch.eye(2)).long()]

    torch.set_float32_matmul_precision("high")
    assert not fxlint.check(lookup, (torch.rand(5, 2), torch.randn(2048))).findings
    constant = proven(lambda x: torch.full((2, 2), 0.375) @ torch.eye(2), torch.ones(1))
    assert (constant.min, constant.max) == (0.375, 0.375)
    torch.set_float32_matmul_precision("medium")
    assert fxlint.check(lookup, (torch.rand(5, 2), torch.randn(2048))).findings


def test_a_setting_made_inside_the_program_counts_from_there_on():
    def model(x):
        exact = x.clamp(0, 4095) @ torch.eye(2)
        backends.cuda.matmul.allow_tf32 = True
        rounded = x.clamp(1, 4095) @ torch.eye(2)
        backends.cuda.matmul.allow_tf32 = False
        return exact, rounded

    exact, rounded = fxlint.check(model, (torch.rand(2, 2),)).outputs
    assert exact.max < 4096 <= rounded.max


def test_a_convolution_of_constants_is_not_taken_from_the_cpu():
    bounds = proven(lambda x: F.conv1d(torch.full((1, 1, 2), 4095.0), torch.ones(1, 1, 1)), torch.ones(1))
    assert bounds.min <= 4094 and bounds.max >= 4096  # noqa: PT018


def test_a_distance_by_matrix_product_has_the_error_of_its_squares():
    def distances(x):
        rows = x.clamp(1000, 1001)
        return torch.cdist(rows, rows + 0, compute_mode="use_mm_for_euclid_dist")

    assert proven(distances, torch.rand(3, 2)).max < 10
    torch.set_float32_matmul_precision("high")
    assert proven(distances, torch.rand(3, 2)).max > 45


def test_an_ordinary_model_draws_no_warning():
    torch.set_float32_matmul_precision("medium")
    assert not warnings_in(torch.nn.TransformerEncoderLayer(8, 2, 16), torch.randn(3, 2, 8))


def cut(x, bits, carry):
    """Float32 without its last bits: truncated, or rounded with ties away from 0."""
    return ((x.view(torch.int32) + carry * (1 << bits - 1)) & -(1 << bits)).view(torch.float32)


@pytest.mark.parametrize(("precision", "bits"), [("tf32", 13), ("bf16", 16)])
@pytest.mark.parametrize("carry", [0, 1])
@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_bounds_hold_for_rounded_factors(precision, bits, carry, by_position):
    generator = torch.Generator().manual_seed(0)
    for scale in (1.0, 5000.0, 1e-39, 1e19, torch.finfo().max):
        x, y = (torch.rand(3, 3, generator=generator) * 2 - 1 for _ in range(2))
        for a, b in ((x * scale, y), ((x * scale).round(), y.round()), (x.sign() * scale, y)):
            call = Call("mm", [Result(FLOAT32, (3, 3))], None, proving=True, matmul_precision=precision)
            ranges = [range_of(each, by_position=by_position) for each in (a, b)]
            (claim,) = evaluate(find_model("mm"), call, ranges, {})
            assert escapes(cut(a, bits, carry) @ cut(b, bits, carry), claim) is None
