"""CPU tensors follow CUDA's autocast. The reference is torch's own AutocastCUDA, on fake CUDA tensors."""

import contextlib
import itertools
import re
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fxlint
from fxlint.sandbox.environment import environment
from fxlint.sandbox.gpu.stand_in import cpu_as_gpu
from fxlint.torch_compat.autocast import cuda_autocast_on_cpu
from fxlint.torch_compat.dispatch import DispatchMode, describe
from fxlint.torch_compat.half_kernels import half_spectra
from fxlint.torch_compat.kernels import op_named, registered_for
from tests.checking import line_of, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

HALVES = (torch.float16, torch.bfloat16)
# No CPU tensor reaches `_cudnn_rnn`, and fake tensors have no named axes.
AUTOCAST_OPS = sorted(
    name
    for name in registered_for("AutocastCPU") | registered_for("AutocastCUDA")
    if name != "_cudnn_rnn" and not re.search("dimname|names", name, re.IGNORECASE)
)
PLACEHOLDERS = {"int": 1, "float": 1.0, "number": 1, "bool": False, "str": "fro", "List[int]": [1]}


@contextlib.contextmanager
def on_fake_cuda(dtype):
    """`torch.autocast` would turn itself off, for want of a GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        with FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


def runs_on_fake_cuda(loss):
    """Whether torch's own CUDA autocast accepts a function of two tensors."""
    with FakeTensorMode():
        args = torch.empty(2, 4, device="cuda").unbind()
        with mock.patch("torch.cuda.is_available", return_value=True):
            try:
                loss(*args)
            except RuntimeError as error:
                if "unsafe to autocast" not in str(error):
                    raise
                return False
    return True


class Reached(Exception):
    pass


class BelowAutocast(DispatchMode):
    """Stops at the op, with the dtypes that it would compute in. Inference mode keeps a composite whole."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if describe(func).name in ("to", "_to_copy"):
            return torch.empty(
                args[0].shape, dtype=(kwargs or {}).get("dtype") or args[1], device=args[0].device
            )
        if func.namespace != "aten":
            return func(*args, **(kwargs or {}))
        leaves = torch.utils._pytree.tree_leaves([args, kwargs])
        told = [each for each in leaves if isinstance(each, torch.dtype)]
        raise Reached(told or [each.dtype for each in leaves if isinstance(each, torch.Tensor)])


def dtypes_below_autocast(op, device, dtypes, told):
    dtypes = itertools.cycle(dtypes)

    def made(argument):
        kind = str(argument.real_type).replace("SymInt", "int")
        if kind in ("Tensor", "Optional[Tensor]"):
            return torch.empty(2, 2, dtype=next(dtypes), device=device)
        if kind == "List[Tensor]":
            return [torch.empty(2, 2, dtype=next(dtypes), device=device) for _ in range(2)]
        if argument.name == "dtype":
            return told
        if argument.has_default_value():
            return argument.default_value
        return None if kind.startswith("Optional") else PLACEHOLDERS.get(kind, [])

    with torch.inference_mode():
        given = [(each, made(each)) for each in op._schema.arguments]
        try:
            with BelowAutocast():
                op(
                    *(v for a, v in given if not a.kwarg_only),
                    **{a.name: v for a, v in given if a.kwarg_only},
                )
        except Reached as reached:
            return reached.args[0]
    raise AssertionError(f"{op} was never reached")


@pytest.mark.parametrize("lower", HALVES)
def test_every_autocast_op_gets_the_dtypes_that_it_gets_on_cuda(lower):
    (other,) = set(HALVES) - {lower}
    single, double = torch.float32, torch.float64
    mixes = [[lower], [single], [double], [other], [lower, single], [single, other], [lower, lower, other]]
    cases = [
        (op, mix, told)
        for op in map(op_named, AUTOCAST_OPS)
        for mix in mixes
        for told in ([None, lower] if any(each.name == "dtype" for each in op._schema.arguments) else [None])
    ]
    expected = []
    with on_fake_cuda(lower):
        for op, mix, told in cases:
            try:
                expected.append(dtypes_below_autocast(op, "cuda", mix, told))
            except RuntimeError as error:
                if "unsafe to autocast" not in str(error) and "Unexpected floating" not in str(error):
                    raise
                expected.append("raises")
    differences, refusals = [], []
    with cuda_autocast_on_cpu(lambda _: None, refusals.append), torch.autocast("cuda", lower):
        for (op, mix, told), on_cuda in zip(cases, expected, strict=True):
            refusals.clear()
            on_cpu = dtypes_below_autocast(op, "cpu", mix, told)
            if refusals and refusals[0].reason in ("banned", "mixed"):
                on_cpu = "raises"
            elif refusals or describe(op).name.startswith(("fft_", "stft")):
                # The CPU has no 16-bit kernel to call. What comes out of an FFT is compared below.
                on_cuda = [single if each in HALVES else each for each in on_cuda]
                on_cpu = [single if each in HALVES else each for each in on_cpu]
            if on_cpu != on_cuda:
                differences.append((str(op), mix, told, on_cpu, on_cuda))
    assert len(AUTOCAST_OPS) > 190
    assert not differences


PROGRAMS = {
    "reflect": lambda x: F.pad(x.flatten(0, 1), (1, 1, 1, 1), "reflect"),
    "replicate": lambda x: F.pad(x, (1,) * 6, "replicate"),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 2),
    "max_pool3d": lambda x: F.max_pool3d(x, 2),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x, 2),
    "adaptive_max_pool3d": lambda x: F.adaptive_max_pool3d(x, 2),
    "cat": lambda x: torch.cat([x.bfloat16(), x.bfloat16()]),
    "stack": lambda x: torch.stack([x.half(), x.half()]),
    "same padding": lambda x: F.conv3d(x.float(), x.new_ones(1, 2, 3, 3, 3).float(), padding="same"),
    "cross_entropy": lambda x: F.cross_entropy(x.flatten(1), x.new_zeros(1, dtype=torch.long)),
    "soft cross_entropy": lambda x: F.cross_entropy(x, x),
    "told": lambda x: x.softmax(-1, x.dtype),
    "trace": lambda x: x.reshape(8, 16).trace(),
}
SPECTRA = {
    "rfft": torch.fft.rfft,
    "fftn": lambda x: torch.fft.fftn(x, s=(2, 8)),
    "round trip": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) / 2),
    "power": lambda x: torch.fft.fft(x).abs().square(),
    "phase": lambda x: (torch.fft.fft(x) * torch.fft.fft(x.amax(-2, keepdim=True))).angle(),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*itertools.product(PROGRAMS, HALVES), *((name, torch.float16) for name in SPECTRA)]
)
def test_results_have_the_dtype_that_they_have_on_cuda_and_both_passes_run(name, dtype):
    program = (PROGRAMS | SPECTRA)[name]
    with on_fake_cuda(dtype):
        expected = program(torch.empty(1, 2, 4, 4, 4, dtype=dtype, device="cuda")).dtype

    def model(x):
        result = program(x)
        assert result.dtype is expected
        return torch.view_as_real(result) if result.is_complex() else result

    x = torch.rand(1, 2, 4, 4, 4).to(dtype).requires_grad_()
    report = fxlint.check(model, (x,), autocast=dtype)
    assert report.status == "complete"
    assert "autocast-unsafe" not in [each.rule for each in report.findings]


def test_the_kernels_that_the_cpu_lacks_give_the_right_values():
    x = torch.rand(1, 2, 4, 4, 4).half()
    for program in (PROGRAMS["avg_pool3d"], SPECTRA["round trip"], SPECTRA["power"]):
        with cpu_as_gpu(), torch.autocast("cuda"):
            result = program(x)
        torch.testing.assert_close(result.float(), program(x.float()), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_padding_stays_in_float16(mode):
    conv = nn.Conv2d(1, 1, 1)

    def energy(x):
        padded = F.pad(conv(x), (1, 1, 1, 1), mode)
        return padded * padded

    assert "half-overflow" in warnings_in(energy, torch.randn(1, 1, 4, 4), autocast=torch.float16)


def test_another_thread_keeps_the_policy_of_the_cpu():
    def dtypes():
        with torch.autocast("cpu"):
            x = torch.ones(1, 1, 4, 4, dtype=torch.bfloat16)
            seen.append((x.exp().dtype, F.pad(x, (1, 1, 1, 1), "reflect").dtype))

    seen = []
    with cpu_as_gpu(), torch.autocast("cuda"):
        thread = threading.Thread(target=dtypes)
        thread.start()
        thread.join()
    assert seen == [(torch.bfloat16, torch.float32)]


class Attention(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.q, self.k, self.block = nn.Linear(64, 64), nn.Linear(64, 64), block

    def forward(self, x):
        with self.block(x):
            return (self.q(x) @ self.k(x).mT).softmax(-1)


@pytest.mark.parametrize("has_started", [False, True])
def test_a_visible_gpu_changes_no_finding(has_started):
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.is_initialized", return_value=has_started),
    ):
        made_earlier = torch.autocast("cuda", torch.float16)
        for block in (
            lambda x: torch.autocast("cuda", torch.float16),
            lambda x: torch.autocast("cuda", enabled=torch.cuda.is_available()),
            lambda x: made_earlier,
        ):
            assert warnings_in(Attention(block), torch.randn(2, 8, 64)) == ["fp16-attention"]


def test_a_block_for_the_device_of_a_tensor_is_one_for_cuda():
    model = Attention(lambda x: torch.autocast(x.device.type))
    assert warnings_in(model, torch.randn(2, 8, 64)) == ["fp16-attention"]


def test_a_model_on_the_cpu_stays_there_beside_a_gpu():
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.device_count", return_value=1),
        environment(weightless=False),
    ):
        with FakeTensorMode():
            assert torch.empty(1, device="cuda").is_cuda
        x = torch.tensor([-1.0, 0.5, 2.0])
        assert warnings_in(lambda x: (x + torch.ones(3).cuda()).exp(), x) == ["exp-overflow"]


def test_tensors_on_a_gpu_stay_there_and_get_its_own_autocast():
    with FakeTensorMode(), contextlib.ExitStack() as started:
        x = torch.empty(2, 2, device="cuda")
        started.enter_context(mock.patch("torch.cuda.is_initialized", return_value=True))
        with cpu_as_gpu(), torch.autocast("cuda"):
            assert torch.empty(2, device="cuda:0").is_cuda
            with torch.autocast("cpu", enabled=False):
                assert (x @ x).dtype is torch.float16
            with torch.autocast("cuda", enabled=False):
                assert (x @ x).dtype is torch.float32
            assert F.binary_cross_entropy(x @ x, x).dtype is torch.float32


def test_a_block_for_float32_upcasts_as_on_cuda():
    x = torch.ones(2, 2)
    with cpu_as_gpu(), torch.autocast("cuda", torch.float32):
        assert (x.half() @ x).dtype is torch.addcmul(*[x.half()] * 3).dtype is torch.float32


def test_a_block_that_outlives_the_check_is_still_one_for_cuda():
    with cpu_as_gpu():
        block = torch.autocast("cuda")
    with block:
        assert torch.is_autocast_enabled("cuda")
        assert not torch.is_autocast_enabled("cpu")


class Classifier(nn.Module):
    def __init__(self, block=contextlib.nullcontext):
        super().__init__()
        self.layer, self.criterion, self.block = nn.Linear(4, 1), nn.BCELoss(), block

    def forward(self, x, y):
        scores = self.layer(x).float()
        with self.block():
            loss = self.criterion(scores.sigmoid(), y)
        return loss, scores.exp()


BATCH = torch.randn(2, 4), torch.rand(2, 1)


@pytest.mark.parametrize(
    ("block", "autocast"),
    [
        (contextlib.nullcontext, "float16"),
        (contextlib.nullcontext, "bfloat16"),
        (lambda: torch.autocast("cuda"), None),
    ],
)
def test_binary_cross_entropy_under_autocast_is_an_error_and_the_rest_is_checked(block, autocast):
    report = fxlint.check(Classifier(block), BATCH, autocast=autocast)
    found = {each.rule: each for each in report.shown}
    assert (report.passed, report.status) == (False, "complete")
    assert "exp-overflow" in found
    refusal = found["autocast-unsafe"]
    assert (refusal.severity, refusal.line) == ("error", line_of(Classifier, "loss = "))


@pytest.mark.parametrize(
    ("block", "autocast"),
    [
        (contextlib.nullcontext, None),
        (lambda: torch.autocast("cuda", enabled=False), "float16"),
        (lambda: torch.autocast("cpu"), None),
    ],
)
def test_binary_cross_entropy_is_fine_where_cuda_autocast_is_off(block, autocast):
    assert "autocast-unsafe" not in warnings_in(Classifier(block), *BATCH, autocast=autocast)


def test_a_refusal_behind_a_branch_is_a_warning_and_one_in_a_checkpoint_is_reported_once():
    def branching(x, y):
        return F.binary_cross_entropy(x.sigmoid(), y) if x.sum() > 100 else x.sum()

    def checkpointed(x, y):
        return checkpoint(lambda x: F.binary_cross_entropy(x.sigmoid(), y), x, use_reentrant=False)

    for model, severity in ((branching, "warning"), (checkpointed, "error")):
        report = fxlint.check(model, (torch.randn(3), torch.rand(3)), autocast="bfloat16")
        assert [each.severity for each in report.findings if each.rule == "autocast-unsafe"] == [severity]


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (torch.linalg.inv, "no kernel"),
        (torch.linalg.svdvals, "no kernel"),
        (torch.det, "no kernel"),
        (lambda x: x.quantile(0.5), "no kernel"),
        (lambda x: torch.polar(x, x).real, "no kernel"),
        (lambda x: torch.fft.rfft(x, 6).real, "power of two"),
        (torch.fft.irfft, "power of two"),
        (lambda x: torch.addcmul(*[x.bfloat16()] * 3), "another dtype"),
    ],
)
def test_an_op_that_cuda_cannot_run_in_16_bits_is_an_error_until_it_is_upcast(program, words):
    layer, x = nn.Linear(4, 4), torch.randn(4, 4)
    report = fxlint.check(lambda x: program(layer(x)), (x,), autocast="float16")
    (message,) = [each.message for each in report.shown if each.rule == "autocast-unsafe"]
    assert words in message

    def repaired(x):
        hidden = layer(x)
        with torch.autocast("cuda", enabled=False):
            return program(hidden.float())

    assert "autocast-unsafe" not in [
        each.rule for each in fxlint.check(repaired, (x,), autocast="float16").shown
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int64])
def test_a_number_still_divides_while_half_spectra_are_supported(dtype):
    x = torch.arange(4).to(dtype)
    expected = x / 0.3
    with half_spectra():
        torch.testing.assert_close(x / 0.3, expected, rtol=0, atol=0)
