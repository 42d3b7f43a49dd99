"""A cache of keys and values, as flash attention reads and writes it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxlint.sandbox.gpu.attention import Kernel, numbers_in, on_example


@dataclass(frozen=True)
class Cache:
    """Each tensor is [rows, length, heads, channels]. A length is one number, or one for each sequence."""

    keys: Tensor
    values: Tensor
    rows: Tensor | None = None
    """The row of each sequence, if not its own."""
    pages: Tensor | None = None
    """The rows that make up each sequence, if it has several."""

    def append(self, k: Tensor, v: Tensor, lengths: Any) -> Any:
        """Write after what each sequence holds, and return the new lengths."""
        batch, added = k.shape[:2]
        if self._is_sliced(lengths):
            place: tuple[Any, Any] = slice(batch), slice(lengths, lengths + added)
        else:
            starts = torch.as_tensor(lengths, device=k.device).long().expand(batch)
            # Room for the new keys is the caller's to ensure, and the kernel does not raise without it.
            last = self.keys.shape[1] * (1 if self.pages is None else self.pages.shape[1]) - 1
            columns = (starts[:, None].clamp(0, last) + torch.arange(added, device=k.device)).clamp(max=last)
            if self.pages is None:
                rows = torch.arange(batch, device=k.device) if self.rows is None else self.rows
                place = rows[:, None], columns
            else:
                size = self.keys.shape[1]
                place = self.pages.gather(1, columns // size), columns % size
        self.keys[place], self.values[place] = k, v
        return lengths + added if self._is_sliced(lengths) else starts + added

    def attend(
        self, kernel: Kernel, q: Tensor, lengths: Any, skipped: Tensor | None, has_new: bool, wants_sums: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Attention to the keys from `skipped` up to `lengths`, and perhaps its log sums."""
        batch, count = q.shape[:2]
        if skipped is None and self._is_sliced(lengths):
            k, v = self.keys[:batch, :lengths], self.values[:batch, :lengths]
            return kernel.attend(q, k, v), kernel.log_sums(q, k) if wants_sums else None
        if not isinstance(lengths, Tensor):
            capacity = self.keys.shape[1] * (1 if self.pages is None else self.pages.shape[1])
            lengths = torch.full((batch,), capacity if lengths is None else lengths, device=q.device)
        k, v, keys = self.read(lengths, skipped)
        step = on_example(count)
        spans = [(slice(row * step, (row + 1) * step), each) for row, each in enumerate(keys)]
        kernel = replace(kernel, spans=spans, has_own_key=has_new and (step == 1 or not kernel.hides_keys))
        q = q.flatten(0, 1)
        sums = kernel.log_sums(q, k).unflatten(1, (batch, count)).transpose(0, 1) if wants_sums else None
        return kernel.attend(q, k, v).unflatten(0, (batch, count)), sums

    def read(self, lengths: Tensor, skipped: Tensor | None = None) -> tuple[Tensor, Tensor, list[slice]]:
        """Packed keys and values, with 0 where the kernel does not read, and each sequence's span."""
        k, v = (self._by_sequence(each, lengths.shape[0]) for each in (self.keys, self.values))
        columns = torch.arange(k.shape[1], device=k.device)
        is_read = columns < lengths[:, None]
        if skipped is not None:
            is_read = is_read & (columns >= skipped[:, None])
        ends, size = numbers_in(lengths), on_example(k.shape[1])
        starts = [0] * len(ends) if skipped is None else numbers_in(skipped)
        spans = [
            slice(row * size + start, row * size + min(max(end, 0), size))
            for row, (start, end) in enumerate(zip(starts, ends, strict=False))
        ]
        k, v = (each.where(is_read[..., None, None], 0).flatten(0, 1) for each in (k, v))
        return k, v, spans

    def _is_sliced(self, lengths: Any) -> bool:
        return self.rows is None and self.pages is None and not isinstance(lengths, Tensor)

    def _by_sequence(self, x: Tensor, batch: int) -> Tensor:
        if self.pages is not None:
            # Entries past a sequence's end are never read, and can hold anything.
            return x[self.pages.clamp(0, x.shape[0] - 1)].flatten(1, 2)
        return x[:batch] if self.rows is None else x[self.rows]
