"""Brings an epoch's smaller last batch forward, so that a run need not go on until it comes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import wraps

from torch.utils.data import BatchSampler

from fxlint.finding import Unchecked
from fxlint.torch_compat.patches import replaced

_MOST_PREFETCHED = 64


@dataclass
class _Epoch:
    rows: int
    """Those of its last batch."""
    passes_before: int
    is_over: bool = False


class LastBatches:
    def __init__(self, passes: Callable[[], int]) -> None:
        self._passes = passes
        self._epochs: dict[tuple[int, int], _Epoch] = {}
        """The latest, for each length and batch size."""
        self._handed_out: set[tuple[int, int]] = set()
        self.expected: int | None = None
        """The rows of a batch that is on its way to the program."""
        self._tries = 0
        self._is_ours = False

    def brought_forward(self) -> AbstractContextManager[None]:
        iterate = BatchSampler.__iter__

        @wraps(iterate)
        def batches(sampler: BatchSampler) -> Iterator[list[int]]:
            has_length = hasattr(sampler.sampler, "__len__") and not sampler.drop_last
            length = len(sampler.sampler) if has_length else 0  # type: ignore[arg-type]
            has_remainder = length > sampler.batch_size and length % sampler.batch_size
            return (
                self._epoch(iterate(sampler), length, sampler.batch_size)
                if has_remainder
                else iterate(sampler)
            )

        return replaced((BatchSampler, "__iter__", batches))

    def wants_recording(self) -> bool:
        """Loaders and trainers fetch ahead, so iterations are recorded until the batch shows."""
        self._tries -= 1
        return self.expected is not None and self._tries >= 0

    def gaps(self) -> Iterator[Unchecked]:
        missed = [self.expected] if self.expected and self._is_ours else []
        for key, epoch in self._epochs.items():
            if key not in self._handed_out and not epoch.is_over and epoch.passes_before < self._passes():
                missed.append(epoch.rows)
        for rows in missed:
            yield Unchecked("branch", f"the last batch of an epoch, of {rows}, which the run did not get to")

    def _epoch(self, batches: Iterator[list[int]], length: int, size: int) -> Iterator[list[int]]:
        epoch = self._epochs[length, size] = _Epoch(length % size, self._passes())
        for batch in batches:
            # A loader that no backward pass has come between may be for validation, which counts its rows.
            is_training = epoch.passes_before < self._passes()
            if (length, size) not in self._handed_out and (is_training or len(batch) < size):
                self._handed_out.update([(length, size)] * is_training)
                if is_training or not self._is_ours or self.expected is None:
                    self.expected, self._tries, self._is_ours = epoch.rows, _MOST_PREFETCHED, is_training
                batch = batch[: epoch.rows]
            yield batch
        epoch.is_over = True
