"""The guard on CUDA, with Inductor."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxlint
from tests.runtime.guarding import BAD, DIVISION, GOOD, Pooled, error_of, rows, step, told

pytestmark = pytest.mark.filterwarnings("ignore::fxlint.HazardWarning")
MODES = pytest.mark.parametrize("mode", [None, "reduce-overhead"])


def batch(slot):
    return rows().cuda(), slot.cuda()


def train(model, *args):
    model.zero_grad()
    step(model, *args)


def blocking_reads(function):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(each.message) for each in caught)


@MODES
def test_a_fault_is_named_and_training_goes_on(mode):
    model = Pooled().cuda()
    checked = fxlint.guard(model, mode=mode)
    for _ in range(4):
        train(checked, *batch(GOOD))
    model.zero_grad()
    assert told(error_of(checked, *batch(BAD))) == DIVISION
    train(checked, *batch(GOOD))
    gradient = model.encoder.weight.grad.clone()
    train(model, *batch(GOOD))
    torch.testing.assert_close(gradient, model.encoder.weight.grad)


@MODES
def test_a_singular_gradient_is_named(mode):
    checked = fxlint.guard(lambda x: x.square().sum(-1).sqrt(), mode=mode)
    for _ in range(4):
        step(checked, rows().cuda().requires_grad_())
    error = error_of(checked, torch.zeros(8, 3, device="cuda", requires_grad=True))
    assert (error.finding.rule, error.finding.phase) == ("singular-gradient", "backward")


@MODES
def test_a_later_read_names_the_step(mode):
    checked = fxlint.guard(Pooled().cuda(), mode=mode, every=4)
    for slot in (*[GOOD] * 5, BAD, GOOD):
        train(checked, *batch(slot))
    checked.zero_grad()
    error = error_of(checked, *batch(GOOD))
    assert (told(error), error.step) == (DIVISION, 6)


@MODES
@pytest.mark.parametrize(("every", "reads"), [(1, 6), (3, 2)])
def test_the_host_waits_once_for_each_step_that_is_read(mode, every, reads):
    checked, good = fxlint.guard(Pooled().cuda(), mode=mode, every=every), batch(GOOD)
    for _ in range(6):
        train(checked, *good)
    assert blocking_reads(lambda: [train(checked, *good) for _ in range(6)]) == reads


def test_under_ddp_the_host_waits_once(tmp_path):
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        checked, good = DistributedDataParallel(fxlint.guard(Pooled().cuda())), batch(GOOD)
        for _ in range(4):
            train(checked, *good)
        assert blocking_reads(lambda: train(checked, *good)) == 1
        assert told(error_of(checked, *batch(BAD))) == DIVISION
    finally:
        dist.destroy_process_group()


def test_a_bad_index_trips_no_device_side_assert():
    table = torch.randn(10, 4, device="cuda")
    checked = fxlint.guard(lambda x: table[(x.sigmoid() * 10).long()])
    checked(torch.zeros(3, device="cuda"))
    assert error_of(checked, torch.full((3,), 50.0, device="cuda")).finding.rule == "index-out-of-bounds"
    assert table.sum().isfinite()


def test_an_overflow_under_a_scaler_is_the_scalers():
    model = nn.Linear(3, 3).cuda()
    checked, scaler = fxlint.guard(model), torch.amp.GradScaler(init_scale=2.0**20)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = checked(rows().cuda()).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**16


def test_a_saved_batch_fails_again(tmp_path):
    saved = torch.load(error_of(fxlint.guard(Pooled().cuda(), save_to=tmp_path), *batch(BAD)).saved)
    model = Pooled().cuda()
    model.load_state_dict(saved["state_dict"])
    torch.cuda.set_rng_state(saved["cuda_rng_state"])
    assert model(*saved["args"]).isnan().any()


def test_the_backend_warns():
    with pytest.warns(fxlint.HazardWarning, match="div-by-zero"):
        step(torch.compile(lambda x, mask: x.sum() / mask.sum(), backend="fxlint"), *batch(GOOD > 0))


@pytest.mark.parametrize("non_blocking", [False, True])
def test_sound_copies_pass(non_blocking):
    x = torch.randn(1000, 1000).pin_memory()
    with fxlint.verify_transfers():
        there = [x.to("cuda", dtype, non_blocking=non_blocking) for dtype in (torch.half, torch.float) * 10]
        back = there[-1].to("cpu", non_blocking=non_blocking)
    assert torch.equal(back, x)


def test_a_source_that_is_written_to_before_its_copy_has_run_is_caught():
    x, busy = torch.ones(1000).pin_memory(), torch.randn(8192, 8192, device="cuda")

    def load():
        for _ in range(20):
            busy @ busy
        x.to("cuda", non_blocking=True)
        x.zero_()

    with pytest.raises(fxlint.NumericalError, match="corrupt-transfer"), fxlint.verify_transfers():
        load()
