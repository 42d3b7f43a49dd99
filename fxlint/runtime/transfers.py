"""`fxlint.verify_transfers`: comparing each copy between devices with its source."""

from __future__ import annotations

import numbers
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.dynamo.sites import as_written
from fxlint.errors import NumericalError, UsageError
from fxlint.finding import Finding, Phase
from fxlint.report.text import format_finding
from fxlint.runtime.ranks import is_distributed, own_rank
from fxlint.source.sites import Site
from fxlint.spelling import counted
from fxlint.torch_compat.dynamo import PassiveDynamoMode, is_tracing
from fxlint.torch_compat.training import backward_pass_id, has_values, mesh_of

_aten = torch.ops.aten
_MAX_IN_FLIGHT = 8
_MAX_ELEMENTS_SHOWN = 4


@contextmanager
def verify_transfers(sample: float = 1.0) -> Iterator[None]:
    """Compare each copy between devices with its source, to tell failing hardware from a faulty model.

    A `non_blocking` copy to a device is not waited for, but compared at a later copy or as the block ends.

    Args:
        sample: The share of the copies to compare, chosen at random.

    Raises:
        NumericalError: If a copy differs from its source.
    """
    if isinstance(sample, bool) or not isinstance(sample, numbers.Real) or not 0 < float(sample) <= 1:
        raise UsageError(f"`sample` must be a share above 0 and up to 1, not {sample!r}")
    verifier = _Verifier(float(sample))
    try:
        with verifier:
            yield
    except Exception:
        verifier.settle(0)  # A bad copy may be what made the block raise.
        raise
    verifier.settle(0)


@dataclass
class _Transfer:
    source: torch.Tensor
    copy: torch.Tensor
    site: Site
    phase: Phase
    stream: Any = None
    """The queue of work on the device that has the copy in it."""
    is_non_blocking: bool = False


class _Verifier(PassiveDynamoMode):
    def __init__(self, sample: float) -> None:
        super().__init__()
        self._sample = sample
        self._random = random.Random()  # The program's own generators must not move.
        self._sites = SiteFinder({}, None)
        self._in_flight: deque[_Transfer] = deque()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "overloadpacket", None) is _aten.to:
            with self:  # Under `inference_mode` these arrive whole.
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if func is _aten._to_copy.default:
            # `x.to(x.device, copy=True)` is a transfer too, where a cast is not.
            is_transfer = args[0].device != result.device or (
                "device" in kwargs and args[0].dtype == result.dtype
            )
            if is_transfer:
                self._note(args[0], result, kwargs.get("non_blocking", False))
        elif func is _aten.copy_.default and getattr(args[1], "device", args[0].device) != args[0].device:
            self._note(args[1], args[0], args[2] if len(args) > 2 else kwargs.get("non_blocking", False))
        return result

    def _note(self, source: torch.Tensor, copy: torch.Tensor, is_non_blocking: bool) -> None:
        is_comparable = all(has_values(each) and mesh_of(each) is None for each in (source, copy))
        if not is_comparable or is_tracing() or self._random.random() >= self._sample:
            return
        phase: Phase = "forward" if backward_pass_id() is None else "backward"
        transfer = _Transfer(source.detach(), copy.detach(), self._sites.here(), phase, None, is_non_blocking)
        if is_non_blocking and source.device.type == "cpu":
            # Both may be written to before they are compared. The device makes its clone after the copy.
            transfer.source, transfer.copy = transfer.source.clone(), transfer.copy.clone()
            transfer.stream = _stream_of(copy.device)
            self.settle(_MAX_IN_FLIGHT - 1)
            self._in_flight.append(transfer)
            return
        if is_non_blocking and (stream := _stream_of(source.device)) is not None:
            stream.synchronize()
        self.settle(_MAX_IN_FLIGHT)
        _compare(transfer)

    def settle(self, left_in_flight: int) -> None:
        """Compare the copies that have arrived, and wait for all but this many of the others."""
        while self._in_flight:
            stream = self._in_flight[0].stream
            if stream is not None and not stream.query():
                if len(self._in_flight) <= left_in_flight:
                    return
                stream.synchronize()
            _compare(self._in_flight.popleft())


def _stream_of(device: torch.device) -> Any:
    accelerator = torch.accelerator.current_accelerator()
    is_queued = accelerator is not None and accelerator.type == device.type
    return torch.accelerator.current_stream(device) if is_queued else None


def _compare(transfer: _Transfer) -> None:
    """Bring the copy back to the source. A fault on the way back is the same link's."""
    source = transfer.source
    arrived = transfer.copy if transfer.copy.device == source.device else transfer.copy.to(source.device)
    is_wrong = _differences(source, arrived)
    if is_wrong.any():
        raise _error(transfer, source.expand_as(arrived).cpu(), arrived.cpu(), is_wrong.cpu())


def _differences(source: torch.Tensor, arrived: torch.Tensor) -> torch.Tensor:
    if source.is_floating_point() and source.dtype.itemsize == 1:  # Float8 has few ops of its own.
        source = source.float()
    expected = source.to(arrived.dtype)
    if arrived.is_floating_point() and arrived.dtype.itemsize == 1:
        expected, arrived = expected.float(), arrived.float()
    is_wrong = (expected != arrived) & ~(expected.isnan() & arrived.isnan())
    if source.is_floating_point() and not (arrived.is_floating_point() or arrived.is_complex()):
        # Devices differ in what they make of a float that the integer dtype cannot hold.
        is_wrong &= expected.to(source.dtype) == source.trunc()
    return is_wrong


def _error(
    transfer: _Transfer, source: torch.Tensor, arrived: torch.Tensor, is_wrong: torch.Tensor
) -> NumericalError:
    positions = is_wrong.nonzero()
    notes = [
        f"{list(index)} is {source[index].item()!r} in the source, and {arrived[index].item()!r} in the copy"
        for index in map(tuple, positions[:_MAX_ELEMENTS_SHOWN].tolist())
    ]
    if len(positions) > _MAX_ELEMENTS_SHOWN:
        notes.append(f"the last that differs is {positions[-1].tolist()}")
    if transfer.is_non_blocking:
        notes.append(
            "a `non_blocking` copy also goes wrong if its source is written to before it has finished"
        )
    site, route = as_written(transfer.site), f"from {transfer.source.device} to {transfer.copy.device}"
    share = f"{len(positions):,} of {counted(arrived.numel(), 'element')}"
    finding = Finding(
        "corrupt-transfer",
        "error",
        f"this copy {route} differs from its source in {share}",
        "test the device, its link and the host's memory, or move the job to another machine",
        site.location,
        transfer.phase,
        site.stack[1:],
        notes=tuple(notes),
        dtype=str(arrived.dtype).removeprefix("torch."),
        confirmed=True,
    )
    rank = own_rank()
    headline = f"{f'rank {rank}: ' * is_distributed()}the copy {route} is at fault, not the model or the data"
    return NumericalError(f"{headline}\n\n{format_finding(finding)}", finding, rank=rank)
