"""When the host reads the flags, with the CPU taken for a device that it must wait for."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import fxlint
from fxlint.runtime import backlog
from tests.files import ROOT
from tests.runtime.guarding import BAD, DIVISION, GOOD, Pooled, error_of, guarded, rows, step, told

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore::fxlint.HazardWarning")]


@pytest.fixture(autouse=True)
def _queued(monkeypatch):
    monkeypatch.setattr(backlog, "is_queued", lambda tensor: True)
    yield
    for each in backlog._waiting.besides([]):  # Or a later test's optimizer would read it.
        backlog._waiting.discard(each)


class NoScalars(TorchDispatchMode):
    ignore_compile_internals = classmethod(lambda cls: True)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


def reads_in(train, monkeypatch):
    count, tolist = [], torch.Tensor.tolist
    for _ in range(3):
        train()
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: count.append(1) or tolist(self))
    with NoScalars():
        for _ in range(6):
            train()
    return len(count)


@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize(("every", "reads"), [(1, 6), (3, 2)])
def test_the_host_reads_once_a_step_or_every_few_steps(monkeypatch, every, reads, calls):
    model = guarded(Pooled(), checks="unproven", every=every)

    def train():
        sum(model(rows(), GOOD).sum() for _ in range(calls)).backward()

    assert reads_in(train, monkeypatch) == reads


def test_under_ddp_the_ranks_vote_in_the_same_read(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = DistributedDataParallel(guarded(Pooled()))

        def train(x=None):
            with model.no_sync():
                step(model, rows() if x is None else x, GOOD)
            step(model, rows(), GOOD)

        assert reads_in(train, monkeypatch) == 6
        with pytest.raises(fxlint.NumericalError, match="the input `x` already held NaN"):
            train(rows() * torch.nan)
    finally:
        dist.destroy_process_group()


def test_a_forward_fault_waits_for_the_backward_pass_once_one_is_expected():
    model = guarded(Pooled())
    with pytest.raises(fxlint.NumericalError):
        model(rows(), BAD)
    step(model, rows(), GOOD)
    loss = model(rows(), BAD).sum()
    with pytest.raises(fxlint.NumericalError) as caught:
        loss.backward()
    assert (told(caught.value), caught.value.step) == (DIVISION, 3)
    with pytest.raises(fxlint.NumericalError):
        model.eval()(rows(), BAD)


def test_a_backward_pass_that_never_comes_is_given_up_on():
    model = guarded(Pooled())
    step(model, rows(), GOOD)
    model(rows(), BAD)
    with pytest.raises(fxlint.NumericalError, match="step 2, "):
        [model(rows(), GOOD) for _ in range(20)]


@pytest.mark.parametrize("wrap", [guarded, lambda critic: critic], ids=["guarded", "plain"])
def test_no_optimizer_steps_on_an_output_that_is_unread(wrap):
    generator, critic = guarded(Pooled()), wrap(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(critic.parameters(), 0.1)

    def train(slot):
        fake = generator(rows(), slot)
        step(critic, fake.detach())
        optimizer.step()
        step(critic, fake)

    train(GOOD)
    train(GOOD)
    with pytest.raises(fxlint.NumericalError) as caught:
        train(BAD)
    assert (told(caught.value), critic.weight.isfinite().all()) == (DIVISION, True)


def test_a_call_that_no_backward_pass_came_for_is_not_undone():
    model = guarded(torch.nn.BatchNorm1d(3))
    step(model, rows())
    model(rows())
    model.running_mean.fill_(7)
    error_of(model, rows() * torch.nan)
    assert model.running_mean.tolist() == [7] * 3


def test_flags_that_the_next_run_overwrites_are_kept(backend, monkeypatch):
    def replaying(module, inputs):
        memory = []

        def run(*args):
            *results, flags = module.forward(*args)
            memory[:] = memory or [torch.empty_like(flags)]
            return (*results, memory[0].copy_(flags))

        return run

    monkeypatch.setattr(backend.dynamo, "uncompiled", lambda: replaying)
    model = guarded(Pooled(), every=3)
    with torch.no_grad():
        model(rows(), BAD).zero_()
        model(rows(), GOOD)
        error = error_of(model, rows(), GOOD)
    assert (told(error), error.step) == (DIVISION, 1)


SCRIPT = """
from fxlint.runtime import backlog
from tests.runtime.guarding import *

backlog.is_queued = lambda tensor: True
model = guarded(Pooled())
step(model, rows(), GOOD)
assert model(rows(), BAD).isfinite().all()
"""


def test_a_program_that_stops_at_its_loss_is_told_why():
    run = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert "ended before fxlint could raise this: step 2, forward pass" in run.stderr
