"""Following values through calls that never reach the dispatcher, such as `tolist` and `int`."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from fxlint.capture.core.graph import info_of
from fxlint.capture.core.recorder import Recorder
from fxlint.capture.core.symbols import SYMBOLIC_NUMBERS
from fxlint.finding import Unchecked
from fxlint.sandbox.weightless.tensors import with_values
from fxlint.torch_compat.dispatch import are_modes_bypassed, leaves_with_paths, without_modes

EXPORTS = {"tolist": ".tolist()", "numpy": ".numpy()", "__array__": "numpy", "__dlpack__": "DLPack"}
PRINTING = {"__repr__", "__format__"}
_CONVERSIONS = {"__float__", "__int__", "__index__", "__bool__", "item"}
_READ_UNSEEN = {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}
"""These read the memory of their second argument without calling any op."""
_BUILDERS = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1, "new": 1}
"""These copy Python data, from the argument at this position, into a new tensor."""
SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class PythonCalls(TorchFunctionMode):
    """Tells the recorder which torch function is running, and handles those that bypass it."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._shared: list[tuple[torch.Tensor, torch.Tensor, fx.Node]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.handle_call(func, args, kwargs or {})

    def handle_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, decisions = self._recorder, self._recorder.decisions
        name = getattr(func, "__name__", "")
        if name in PRINTING or name in EXPORTS:
            if name in EXPORTS and info_of(node := recorder.node_of(args[0])).varies:
                decisions.escape(node, f"the tensor passed to {EXPORTS[name]}")
                decisions.has_exported = True
            elif name in EXPORTS:
                self._watch(args[0], node)
            with without_modes():
                shown = recorder.symbols.plain(args[0]).detach()
                return func(with_values(shown) if name in EXPORTS else shown, *args[1:], **kwargs)
        if name == "contiguous" and recorder.symbols.is_symbolic(args[0]) and len(args) + len(kwargs) == 1:
            # A carrier claims to be contiguous, so torch would never make the copy.
            is_contiguous = recorder.symbols.plain(args[0]).is_contiguous()
            return args[0] if is_contiguous else args[0].clone(memory_format=torch.contiguous_format)
        return self._follow(func, name, args, kwargs)

    def _follow(self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, decisions = self._recorder, self._recorder.decisions
        if name in _READ_UNSEEN and len(args) > 1 and isinstance(args[1], torch.Tensor):
            decisions.escape(recorder.node_of(args[1]), f"the tensor of sizes passed to {name.strip('_')}")
        if name in _CONVERSIONS and are_modes_bypassed():
            decisions.escape(recorder.node_of(args[0]), "the value copied into a new tensor")
        if name == "__set__" and func == SET_DATA:
            return self._set_data(*args)
        if copy := _copy_of_traced_values(func, args, kwargs):
            return self._built_from_ops(copy.func, *copy.args, **copy.keywords)
        if name in ("__getitem__", "__setitem__") and not recorder.is_live:
            index = tuple(map(self._as_index, args[1])) if type(args[1]) is tuple else args[1]
            args = (*_selected(args[0], _with_numbers_for_scalars(index)), *args[2:])
        outer, decisions.torch_call = decisions.torch_call, name
        try:
            return func(*args, **kwargs)
        finally:
            decisions.torch_call = outer

    def _as_index(self, part: Any) -> Any:
        return (
            self._built_from_ops(torch.tensor, part)
            if type(part) is list and _holds_traced_values(part)
            else part
        )

    def _watch(self, tensor: torch.Tensor, node: fx.Node) -> None:
        """A constant may be read through NumPy freely, but a write to it shows in no op."""
        with without_modes():
            self._shared.append((tensor, tensor.nan_to_num(), node))

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call,unused-ignore]
        with without_modes():
            changed = [
                node for now, before, node in self._shared if not torch.equal(now.nan_to_num(), before)
            ]
        for node in changed:
            detail = "a tensor that may have been written through NumPy"
            self._recorder.recording.unchecked.append(
                Unchecked.at(info_of(node).site.location, "scalar", detail)
            )

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        recorder = self._recorder
        recorder.node_of(tensor)
        node = recorder.node_of(data)
        with without_modes():
            if recorder.memory.outside_owner(tensor) is not None:
                recorder.undo.before_rebinding(tensor)
            same_type = (tensor.dtype, tensor.shape) == (data.dtype, data.shape)
            tensor.data = recorder.symbols.plain(data)
        (recorder.memory.write if same_type else recorder.memory.bind)(tensor, node)

    def _built_from_ops(self, func: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`torch.tensor([a, b])` copies values where no op shows it, so build the same tensor from ops."""
        with without_modes():
            wanted: torch.Tensor = func(self._recorder.symbols.plain(data), *args, **kwargs)

        def build(part: Any) -> torch.Tensor:
            if isinstance(part, list | tuple):
                return torch.stack([build(item) for item in part])
            if isinstance(part, torch.Tensor):
                recorder, copy = self._recorder, part.detach()
                if part.requires_grad and torch.is_grad_enabled():
                    recorder.memory.bind(copy, recorder.decisions.copied_out(recorder.node_of(part)))
                return copy.reshape(()).to(wanted)
            return torch.scalar_tensor(part, dtype=wanted.dtype, device=wanted.device)

        return build(data).requires_grad_() if wanted.requires_grad else build(data)


def _with_numbers_for_scalars(index: Any) -> Any:
    """Torch reads a 0-d index as a plain int, where `.item()` keeps it symbolic."""
    if type(index) is tuple:
        return tuple(map(_with_numbers_for_scalars, index))
    if isinstance(index, slice):
        return slice(*map(_with_numbers_for_scalars, (index.start, index.stop, index.step)))
    is_position = (
        isinstance(index, torch.Tensor) and not index.dim() and index.dtype in (torch.int32, torch.int64)
    )
    return index.item() if is_position else index


def _selected(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Indexing fixes a symbolic position to the example's, where `select` keeps it."""
    parts = index if type(index) is tuple else (index,)
    if not any(isinstance(part, torch.SymInt) for part in parts):
        return tensor, index
    rest: list[Any] = []
    for position, part in enumerate(parts):
        if isinstance(part, torch.SymInt):
            tensor = tensor.select(len(rest), part)
        elif isinstance(part, slice) or type(part) is int:
            rest.append(part)
        else:
            return tensor, (*rest, *parts[position:])
    return tensor, tuple(rest)


def _copy_of_traced_values(
    func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> partial[Any] | None:
    """A call such as `x.new_tensor([a, b])`, as a function whose first argument is the data."""
    name = getattr(func, "__name__", "")
    if (position := _BUILDERS.get(name)) is None:
        return None
    if "data" in kwargs:
        args, kwargs = (*args, kwargs["data"]), {key: kwargs[key] for key in kwargs if key != "data"}
    data = args[position] if position < len(args) else None
    if not _holds_traced_values(data) or (name == "new" and type(data) is not list):  # Those are sizes.
        return None
    return partial(lambda *rest, **more: func(*args[:position], *rest, **more), *args[position:], **kwargs)


def _holds_traced_values(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return isinstance(data, SYMBOLIC_NUMBERS)
    return any(isinstance(leaf, (torch.Tensor, *SYMBOLIC_NUMBERS)) for _, leaf in leaves_with_paths(data))


class _NumberType(type):
    """Stands in for `int` or `float`, which would turn a symbolic number into the example's value."""

    real_type: type
    symbolic_type: type
    convert: Callable[[Any], Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        value = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(value, torch.Tensor):
            value = value.item()
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return value if isinstance(value, cls.symbolic_type) else cls.convert(value)
        return cls.real_type(*args, **kwargs) if value is None else cls.real_type(value)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, (cls.real_type, cls.symbolic_type))

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real_type

    def __hash__(cls) -> int:
        return hash(cls.real_type)


def _number_type(real_type: type, symbolic_type: type, convert: Callable[[Any], Any]) -> type:
    fields = {"real_type": real_type, "symbolic_type": symbolic_type, "convert": staticmethod(convert)}
    return _NumberType(real_type.__name__, (real_type,), fields)


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else builtins.len(value)


class _Math:
    """Stands in for the `math` module."""

    def __getattr__(self, name: str) -> Any:
        return getattr(math, name)

    @staticmethod
    def sqrt(value: Any) -> Any:
        return torch.sym_sqrt(value) if isinstance(value, SYMBOLIC_NUMBERS) else math.sqrt(value)  # type: ignore[attr-defined,unused-ignore]


_STAND_INS = {
    "int": _number_type(int, torch.SymInt, torch.sym_int),
    "float": _number_type(float, torch.SymFloat, torch.sym_float),
    "len": _len,
}


@contextmanager
def symbolic_builtins(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Shadow `int`, `float`, `len` and `math` in some modules, so that they keep numbers symbolic."""
    namespaces = list(namespaces)
    added = [(namespace, name) for namespace in namespaces for name in _STAND_INS if name not in namespace]
    with_math = [namespace for namespace in namespaces if namespace.get("math") is math]
    for namespace, name in added:
        namespace[name] = _STAND_INS[name]
    for namespace in with_math:
        namespace["math"] = _Math()
    try:
        yield
    finally:
        for namespace, name in added:
            namespace.pop(name, None)
        for namespace in with_math:
            namespace["math"] = math
