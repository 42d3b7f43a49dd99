"""Code that was written for a GPU runs, and is checked, on a machine that has none."""

import builtins
import importlib.util

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxlint
from fxlint.sandbox.environment import environment
from fxlint.sandbox.gpu.stand_in import cpu_as_gpu
from tests.checking import warnings_in

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or any(map(importlib.util.find_spec, ("flash_attn", "xformers"))),
    reason="nothing needs a stand-in here",
)


def in_default_device(x):
    with torch.device("cuda"):
        return x + torch.zeros(3)


def with_streams_and_events(x):
    start, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    torch.cuda.set_device(0)
    with torch.cuda.device(0), torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.nvtx.range_push(torch.cuda.get_device_properties(0).name)
    return x.to(torch.cuda.current_device())


def demanding_a_gpu(x):
    assert torch.cuda.is_available()
    if not x.is_cuda:
        raise ValueError
    assert x.device.type == "cuda"
    if x.device.type != "cuda":
        raise ValueError
    return x.to(x.device)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.cuda(),
        lambda x: x.pin_memory().cuda(0, non_blocking=True),
        lambda x: x.to("cuda:1", torch.float32),
        lambda x: x.to(device=torch.device("cuda")),
        lambda x: x.to(torch.device(0)),
        lambda x: x + torch.zeros(3, device=0),
        lambda x: x + torch.tensor([0.0], device="cuda") + x.new_zeros(3, device="cuda"),
        lambda x: x + 0 * torch.randn(3, device="cuda", generator=torch.Generator(device="cuda")),
        lambda x: x.type(torch.cuda.FloatTensor).type("torch.cuda.FloatTensor"),
        lambda x: x + torch.cuda.FloatTensor(3).fill_(0),
        lambda x: nn.PReLU(init=1.0, device="cuda").cuda().to("cuda").to(0)(x),
        in_default_device,
        with_streams_and_events,
        demanding_a_gpu,
    ],
)
def test_tensors_stay_on_the_cpu(move):
    x = torch.tensor([-1.0, 0.5, 2.0])
    with cpu_as_gpu():
        assert torch.equal(move(x), x)
    report = fxlint.check(lambda x: move(x).exp(), (x,))
    assert "exp-overflow" in [each.rule for each in report.shown]
    assert "the CPU in place of CUDA" in report.assumptions


def test_code_with_a_fallback_takes_it_and_assumes_nothing():
    def model(x):
        return x.exp() if x.is_cuda or torch.cuda.is_available() else x

    report = fxlint.check(model, (torch.randn(3),))
    assert not report.findings
    assert not [each for each in report.assumptions if "CUDA" in each]


def test_a_table_that_a_library_fills_meanwhile_still_knows_the_originals():
    with cpu_as_gpu():
        table = {torch.cuda.is_available, torch.cuda.synchronize, torch.Generator}
    assert table == {torch.cuda.is_available, torch.cuda.synchronize, torch.Generator}


def test_everything_is_undone():
    def state():
        patched = (builtins.__import__, torch.save, torch.load, torch.autocast.__init__, torch.Generator)
        return [*map(id, (*patched, *vars(torch.cuda).values())), torch.is_autocast_enabled("cuda")]

    before = state()
    with environment(), torch.autocast("cuda"):
        import flash_attn
    assert state() == before
    with pytest.raises((AssertionError, RuntimeError)):
        torch.zeros(1).cuda()
    with pytest.raises(ModuleNotFoundError):
        import flash_attn  # noqa: F401
    with torch.autocast("cpu"):
        assert torch.ones(2, dtype=torch.bfloat16).exp().dtype is torch.bfloat16


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("block", "dtype"),
    [
        (lambda: torch.autocast("cuda"), torch.float16),
        (lambda: torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        (lambda: torch.cuda.amp.autocast(), torch.float16),
    ],
)
def test_autocast_follows_the_policy_of_cuda(block, dtype):
    def dtypes(x):
        product = x @ x
        with torch.autocast("cuda", enabled=False):
            exact = x @ x
        return product.dtype, product.softmax(-1).dtype, exact.dtype, torch.is_autocast_enabled()

    with cpu_as_gpu():
        assert block()(dtypes)(torch.ones(2, 2)) == (dtype, torch.float32, torch.float32, True)
        assert dtypes(torch.ones(2, 2)) == (torch.float32, torch.float32, torch.float32, False)


def test_a_fault_inside_the_programs_own_autocast_is_found_through_checkpointing():
    layer = nn.Linear(4, 4)

    def model(x):
        with torch.autocast("cuda"):
            scores = checkpoint(lambda x: layer(layer(x).softmax(-1)), x, use_reentrant=False)
            return scores * scores

    report = fxlint.check(model, (torch.randn(2, 4),))
    assert (report.status, [each.rule for each in report.shown]) == ("complete", ["half-overflow"])
    assert "CUDA's autocast policy on the CPU" in report.assumptions


def test_a_custom_function_gets_its_inputs_cast():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with cpu_as_gpu(), torch.autocast("cuda"):
        assert Square.apply(torch.ones(2, 2).half()).dtype is torch.float32


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_a_decorator_that_torch_turned_off_before_the_check_means_what_it_says():
    @torch.autocast("cuda")
    def on(x):
        return x @ x

    @torch.autocast("cuda", enabled=False)
    def off(x):
        return x @ x

    x = torch.tensor([[-1.0, 2.0], [3.0, 0.5]])
    assert warnings_in(on, x) == ["half-overflow"]
    assert warnings_in(off, x) == warnings_in(off, x, autocast="float16") == []
    unreadable = torch.autocast("cuda")(torch.matmul)
    assert "before the check is off" in fxlint.check(unreadable, (x, x)).assumptions[-1]
