"""`verify_transfers`, with a dispatch mode in the place of a device and of its faults."""

import linecache
import pickle
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fxlint

aten = torch.ops.aten
DEVICE = torch.device("lazy", 0)


class Remote(torch.Tensor):
    """A tensor on another device, whose memory is really `inner`."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=DEVICE)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError("only a Link can reach this device")


class Link(TorchDispatchMode):
    """Runs ops on `Remote` tensors, and lets `damage` write to the result of the copies numbered `faulty`."""

    def __init__(self, faulty=(), damage=lambda copy: copy.view(-1)[1].fill_(torch.nan)):
        super().__init__()
        self.faulty, self.damage, self.copies = faulty, damage, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func.overloadpacket is aten.to:
            with self:
                return func.decompose(*args, **kwargs)
        device = kwargs.pop("device", None)
        inner_args, inner_kwargs = tree_map_only(Remote, lambda each: each.inner, (args, kwargs))
        result = func(*inner_args, **inner_kwargs)
        if func is aten.copy_.default or (func is aten._to_copy.default and device is not None):
            self.copies += 1
            if self.copies in self.faulty:
                self.damage(result)
        if func is aten.copy_.default:
            return args[0]
        is_remote = device.type == DEVICE.type if device else any(isinstance(each, Remote) for each in args)
        return Remote(result) if is_remote and isinstance(result, torch.Tensor) else result


def line_of(error):
    return linecache.getline(error.finding.file, error.finding.line).strip()


def test_a_damaged_copy_is_blamed_with_its_line_and_elements():
    batch = torch.arange(6.0).view(2, 3)
    with pytest.raises(fxlint.NumericalError) as caught, Link({1}), fxlint.verify_transfers():
        batch.to(DEVICE)
    error = caught.value
    assert str(error).startswith("the copy from cpu to lazy:0 is at fault, not the model or the data")
    assert (error.finding.rule, line_of(error)) == ("corrupt-transfer", "batch.to(DEVICE)")
    assert "in 1 of 6 elements" in error.finding.message
    assert error.finding.notes == ("[0, 1] is 1.0 in the source, and nan in the copy",)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_real_copy_on_the_host_is_compared():
    with pytest.raises(fxlint.NumericalError), Link({1}), fxlint.verify_transfers():
        torch.ones(4).to("cpu", copy=True)


def test_one_flipped_bit_in_an_integer_is_found():
    flip = Link({1}, lambda copy: copy[2].bitwise_xor_(1))
    with (
        pytest.raises(fxlint.NumericalError, match=f"is {2**60} in the source"),
        flip,
        fxlint.verify_transfers(),
    ):
        torch.full((4,), 2**60).to(DEVICE)


@pytest.mark.parametrize(
    "transfer",
    [
        lambda host, remote: remote.cpu(),
        lambda host, remote: remote.copy_(host),
        lambda host, remote: remote.copy_(host[0]),
        lambda host, remote: host.copy_(remote),
        lambda host, remote: host.to(DEVICE, torch.float16),
        lambda host, remote: host.to(remote),
        lambda host, remote: torch.inference_mode()(lambda: host.to(DEVICE))(),
    ],
)
def test_each_kind_of_copy_is_compared(transfer):
    host, remote = torch.rand(2, 3), Remote(torch.rand(2, 3))
    with Link(), fxlint.verify_transfers():
        transfer(host, remote)
    with pytest.raises(fxlint.NumericalError), Link({1}), fxlint.verify_transfers():
        transfer(host, remote)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.int32, torch.bool, torch.float8_e5m2])
def test_what_the_source_already_held_is_no_fault_of_the_copy(dtype):
    source = torch.tensor([torch.nan, -torch.inf, 1e30, 0.1, -0.0])
    with Link() as link, fxlint.verify_transfers():
        source.to(DEVICE, dtype)
        source.to("meta")
    assert link.copies == 3


def test_a_non_blocking_copy_is_compared_later_with_the_values_that_it_had():
    def copy_and_reuse():
        source = torch.zeros(3)
        copy = source.to(DEVICE, non_blocking=True)
        source.add_(1)
        copy.add_(2)
        return True

    with Link(), fxlint.verify_transfers():
        copy_and_reuse()
    went_on = []
    with pytest.raises(fxlint.NumericalError) as caught, Link({1}), fxlint.verify_transfers():
        went_on.append(copy_and_reuse())
    assert went_on
    assert "non_blocking=True" in line_of(caught.value)


def test_a_bad_copy_in_flight_explains_what_the_block_raises():
    def train():
        torch.zeros(3).to(DEVICE, non_blocking=True)
        raise ValueError("the loss is NaN")

    with pytest.raises(fxlint.NumericalError) as caught, Link({1}), fxlint.verify_transfers():
        train()
    assert isinstance(caught.value.__context__, ValueError)


def test_sampling_compares_a_share_and_leaves_the_generators_alone():
    before = random.getstate()
    with Link() as link, fxlint.verify_transfers(sample=0.25):
        for _ in range(1000):
            torch.zeros(2).to(DEVICE)
    assert 120 < link.copies - 1000 < 380  # Nine standard deviations each way.
    assert random.getstate() == before


@pytest.mark.parametrize("sample", [0, 1.5, "all", True])
def test_a_bad_share_is_refused(sample):
    with pytest.raises(fxlint.FxlintError, match="`sample` must be"), fxlint.verify_transfers(sample):
        pass
