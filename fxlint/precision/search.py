"""Finds the fewest modules to keep in float32, by running the narrow model and seeing what it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from fxlint.capture.eager.peaks import OpWatcher, size_of
from fxlint.config import HEADROOM
from fxlint.errors import TargetError
from fxlint.precision.measuring import Measurement, call, floats_in, sample_of
from fxlint.precision.plan import Casts, cast
from fxlint.precision.shell import Shell
from fxlint.source.sites import Spot, raised_at
from fxlint.targets.signatures import Call
from fxlint.torch_compat.dispatch import Op, describe, is_plain_op, tensors_among

_MOST_TRIALS = 24
_SLOW_ON_A_CPU = ("mm", "convolution", "attention")
"""The ends of the names of the products, which a GPU also adds up in float32."""


class Search:
    def __init__(
        self, model: nn.Module, batches: Sequence[Call], dtype: torch.dtype, measured: Measurement
    ) -> None:
        self._model, self._batches, self._dtype, self._measured = model, batches, dtype, measured
        self._modules = dict(model.named_modules())
        self._roof = torch.finfo(dtype).max / HEADROOM
        self._owners: dict[int, set[str]] = defaultdict(set)
        for path, module in self._modules.items():
            for each in nn.Module.parameters(module, recurse=False):
                self._owners[id(each)].add(path)
        self.keep: set[str] = set()
        self._narrowed_inputs: set[str] = set()
        self.spots = {spot for spot, peak in measured.peaks.items() if peak.op == "embedding"}
        """Those that the dtype reaches. The others are in float32 because the model's own code says so."""
        self.saturating: set[str] = set()
        """The activations whose result an overflow inside leaves as it is, as that of GELU's cube does."""
        self.results: list[dict[str, torch.Tensor]] = []

    def run(self, on_batch: Callable[[], None]) -> Casts:
        if Casts(self._dtype).is_for_storage:
            return self._for_storage(on_batch)
        self._keep(path for path, each in self._modules.items() if self._has_large_weights(each))
        for _ in range(_MOST_TRIALS):
            before = len(self.keep)
            self._trial(on_batch)
            if len(self.keep) == before and len(self.results) == len(self._batches):
                return self._casts()
        raise TargetError(f"no plan was found in {_MOST_TRIALS} trials: each needed more modules in float32")

    def _for_storage(self, on_batch: Callable[[], None]) -> Casts:
        measured, peaks = self._measured, self._measured.peaks
        layers = {
            spot[0]
            for spot, peak in peaks.items()
            if peak.op.endswith(_SLOW_ON_A_CPU[:2]) and self._is_plain_layer(spot[0])
        }
        self.spots = {spot for spot in peaks if spot[0] in layers}
        hot = {spot[0] for spot in self.spots if max(peaks[spot].size, measured.inputs[spot[0]]) > self._roof}
        self.keep = hot | {path for path in layers if self._has_large_weights(self._modules[path])}
        narrow = frozenset(layers - self.keep)
        shell = Shell(
            self._model, casts := Casts(self._dtype, narrow, dict.fromkeys(sorted(narrow), self._dtype))
        )
        for batch in self._batches:
            with shell.running():
                self.results.append(sample_of(call(shell.model, batch)))
            on_batch()
        return casts

    def _is_plain_layer(self, path: str) -> bool:
        weight = getattr(self._modules[path], "weight", None)
        return isinstance(weight, nn.Parameter) and weight.dim() > 1 and self._owners[id(weight)] == {path}

    def _has_large_weights(self, module: nn.Module) -> bool:
        return any(
            size_of(each) > self._roof * HEADROOM
            for each in nn.Module.parameters(module, recurse=False)
            if each.is_floating_point()
        )

    def _trial(self, on_batch: Callable[[], None]) -> None:
        """Run until a batch shows that more must be kept."""
        self._narrowed_inputs = set()  # What an earlier trial needed may come narrow now.
        shell, self.results = Shell(self._model, self._casts()), []
        for path in self._measured.callers.keys() - self.keep:
            if self._with_own_weights(path):
                shell.modules[path].register_forward_pre_hook(
                    partial(self._before, shell, path), with_kwargs=True
                )
        given: dict[str, Any] = {}
        for path in {spot[0] for spot in self._measured.peaks if self._peak(spot) > self._roof}:
            if not (list(shell.modules[path].children()) or self._with_own_weights(path)):
                shell.modules[path].register_forward_pre_hook(
                    lambda _, args, at=path: given.update({at: args})
                )
        for batch, wanted in zip(self._batches, self._measured.results, strict=True):
            before, watcher = len(self.keep), _Trial(shell)
            try:
                with watcher, shell.running():
                    result = sample_of(call(shell.model, batch))
            except RuntimeError as error:  # Most likely the dtypes of two operands differ.
                self.spots |= watcher.narrow
                return self._keep_for(watcher.running, f"it raises {error}", error)
            self.spots |= watcher.narrow
            hot = [path for path, frames in watcher.narrow if self._peak((path, frames)) > self._roof]
            self.saturating |= {
                path for path in {*hot} - self.saturating if _saturates(shell, path, given.get(path))
            }
            hot = [path for path in hot if path not in self.saturating]
            # A layer that is kept hands on a wide result, which may be all that the ops after it need.
            layers = [path for path in hot if self._with_own_weights(path) and path not in self.keep]
            self._keep(layers or (hot if len(self.keep) == before else ()))
            if len(self.keep) > before:
                return None
            if any((~each.isfinite() & wanted[name].isfinite()).any() for name, each in result.items()):
                with (watcher := _Trial(shell, finds_origin=True)), shell.running():
                    call(shell.model, batch)
                return self._keep_for(watcher.origin, "its results are not finite")
            self.results.append(result)
            on_batch()
        return None

    def _peak(self, spot: Spot) -> float:
        return self._measured.peaks[spot].size if spot in self._measured.peaks else 0

    def _before(self, shell: Shell, path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """A narrow layer that is given a wide input either narrows it, or is kept as well."""
        if path not in self.keep and all(each.dtype is self._dtype for each in floats_in([args, kwargs])):
            return None
        if self._measured.inputs[path] <= self._roof and path not in self.keep:
            self._narrowed_inputs.add(path)
            return cast((args, kwargs), self._dtype)
        for each in self._keep([path]):
            shell.widen(each, self._modules[each])
        return cast((args, kwargs), torch.float32)

    def _keep_for(self, path: str | None, problem: str, error: Exception | None = None) -> None:
        while path in self.keep and path:
            path = min(self._measured.callers[path], default="")
        if path is None or path in self.keep:
            location = raised_at(error.__traceback__) if error else None
            raise TargetError(f"no plan was found: with all that is in doubt in float32, {problem}", location)
        self._keep([path])

    def _keep(self, paths: Iterable[str]) -> set[str]:
        """With the modules that share their weights, and those whose weights they use without a call."""
        added, waiting = set(), list(paths)
        while waiting:
            if (path := waiting.pop()) not in self.keep:
                self.keep.add(path)
                added.add(path)
                for each in self._with_own_weights(path):
                    waiting += (
                        owner
                        for one in nn.Module.parameters(self._modules[each], recurse=False)
                        for owner in self._owners[id(one)]
                    )
        return added

    def _with_own_weights(self, path: str) -> list[str]:
        module = self._modules[path]
        uncalled = (
            full
            for name, _ in module.named_children()
            if (full := f"{path}.{name}".lstrip(".")) in self._modules and full not in self._measured.callers
        )
        own = [path] * any(each.is_floating_point() for each in nn.Module.parameters(module, recurse=False))
        return [*own, *(each for child in uncalled for each in self._with_own_weights(child))]

    def _casts(self) -> Casts:
        measured, wide = self._measured, torch.float32
        called = [path for path in self._modules if path in measured.callers]
        inputs = {path: self._dtype for path in called if path in self._narrowed_inputs}
        inputs |= {"": self._dtype} if 0 < measured.inputs[""] <= self._roof else {}
        inputs |= {path: wide for path in called if path in self.keep}
        outputs = {
            path: self._dtype
            for path in called
            if path in self.keep and path and measured.outputs[path] <= self._roof
        }
        outputs |= {path: wide for path in called if measured.callers[path] & self.keep}
        return Casts(self._dtype, frozenset(self._modules.keys() - self.keep), inputs, outputs)


def _saturates(shell: Shell, path: str, args: Any) -> bool:
    """Whether a function of one tensor gives its float32 results, even with the margin used up."""
    if args is None or len(args) != 1 or len(floats_in(args)) != 1:
        return False
    forward, larger = shell.modules[path].forward, floats_in(args)[0] * HEADROOM
    with torch.no_grad():
        results = [floats_in(forward(each)) for each in (larger.clone(), larger.float())]
    if not all(results):
        return False
    narrow, wide = (each[0].float() for each in results)
    return size_of(narrow - wide) <= 8 * torch.finfo(larger.dtype).eps * size_of(wide) and bool(
        narrow.isfinite().all()
    )


class _Trial(OpWatcher):
    def __init__(self, shell: Shell, *, finds_origin: bool = False) -> None:
        super().__init__(shell.modules)
        self._dtype, self._finds_origin = shell.casts.dtype, finds_origin
        self.narrow: set[Spot] = set()
        self.running: str | None = None
        """The module whose op raised."""
        self.origin: str | None = None
        """The first module to give NaN or +inf. A mask gives neither."""

    def run(self, func: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        floats = [each for each in tensors_among(*args) if each.is_floating_point()]
        is_slow = is_plain_op(func) and describe(func).name.removesuffix("_for_cpu").endswith(_SLOW_ON_A_CPU)
        try:
            if (
                is_slow
                and not describe(func).writes
                and all(each.is_cpu and each.dtype is self._dtype for each in floats)
            ):
                args, kwargs = cast((args, kwargs), torch.float32)
                result = func(*args, **kwargs)
                return (
                    result.to(self._dtype)
                    if torch.is_tensor(result)
                    else (result[0].to(self._dtype), *result[1:])
                )
            return func(*args, **kwargs)
        except RuntimeError:
            self.running = self.sites.here().module or ""
            self.narrow.add(self.sites.here().spot)
            raise

    def on_op(self, func: Op, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> None:
        if result.dtype is self._dtype and describe(func).name != "_to_copy":
            self.narrow.add(self.sites.here().spot)
        if self._finds_origin and self.origin is None and (result.isnan() | result.isposinf()).any():
            self.origin = self.sites.here().module or ""
