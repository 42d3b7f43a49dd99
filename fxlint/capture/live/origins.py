"""What each tensor from outside a step is, and what the program calls it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import nn

from fxlint.capture.core.graph import Source, SourceKind, state_kind
from fxlint.capture.live.memory import WeakTable
from fxlint.finding import Location
from fxlint.sandbox.structure import owned_tensors, positional_names, tensors_in
from fxlint.source.frames import module_of, outwards
from fxlint.source.sites import Site, is_internal
from fxlint.torch_compat.dispatch import plain_torch, running_autograd_node, storage_id
from fxlint.torch_compat.dynamo import has_plain_values

Unwritten = Callable[[nn.Module], Mapping[int, tuple[Location, ...]]]
"""Where each of a module's never-initialised tensors was allocated, by its `storage_id`."""

_LARGEST_COPY = 1 << 24
_LARGEST_COPY_OF_A_WEIGHT = 1 << 16
_LONGEST_SEARCHED = 64
_NO_NAMES = ("fxlint.", "torch._", "torch.utils", "torch.overrides")


class Origins:
    """Names and classifies the tensors that enter a live step: inputs, parameters and buffers."""

    def __init__(self, outermost: FrameType | None, unwritten: Unwritten | None) -> None:
        self.module_paths: dict[int, str] = {}
        self.is_in_module = False
        self.state_before: dict[str, torch.Tensor] = {}
        """The tensors that the modules had when they were first met, by path."""
        self._outermost, self._find_unwritten = outermost, unwritten
        self._roots: dict[str, nn.Module] = {}
        self._modules: list[nn.Module] = []
        """Held, so that no id is used twice."""
        self._owned: dict[int, tuple[str, torch.Tensor]] = {}
        self._by_storage: dict[int, tuple[str, torch.Tensor]] = {}
        self._unwritten: dict[int, tuple[Location, ...]] = {}
        self._arguments = WeakTable()

    def on_call(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        """An outermost module is about to run."""
        self._adopt_from_stack()
        self._adopt(module)
        # A variable says more than the `input` of torch's own layers.
        inner = dict(module.named_children()).get("_orig_mod", module)
        is_own = not type(inner).__module__.startswith("torch.")
        names = positional_names(inner, len(args))
        for name, value in (*zip(names, args, strict=True), *kwargs.items()):
            for path, tensor in tensors_in(value, name):
                is_telling = is_own and not name.startswith("args[")
                self._arguments.set(tensor, path if is_telling else self._variable(tensor) or path)

    def identify(self, tensor: torch.Tensor) -> Source:
        with plain_torch():
            if not has_plain_values(tensor):
                return Source("unknown", f"a {type(tensor).__name__}")
            name, owner = self._member(tensor) or (None, tensor)
            kind: SourceKind = "input"
            if name is not None or isinstance(tensor, nn.Parameter):
                kind = state_kind(owner)
            elif running_autograd_node() is not None:
                return Source("unknown", "a tensor saved outside the step")
            elif (name := self._arguments.get(tensor)) is None and (name := self._constant(tensor)):
                kind = "parameter" if tensor.requires_grad else "buffer"
            allocated_at = self._unwritten.get(storage_id(tensor))
            name = name or self._variable(tensor) or "a tensor"
            return Source(
                kind, name, example_of(tensor, kind), None, Site(allocated_at) if allocated_at else None
            )

    def state(self) -> dict[str, torch.Tensor]:
        """The tensors of the modules that have run, by path."""
        return {
            _joined(prefix, path): tensor
            for prefix, root in self._roots.items()
            for path, tensor in owned_tensors(root).items()
        }

    def is_model_code(self) -> bool:
        """Whether a module's method is running, or a function that the loop has handed what it computed."""
        frames = list(self._frames())
        return any(map(_module_in, frames)) or any(
            isinstance(value := frame.f_locals.get(name), torch.Tensor) and value.requires_grad
            for frame in frames
            for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]
        )

    def _member(self, tensor: torch.Tensor) -> tuple[str, torch.Tensor] | None:
        if id(tensor) not in self._owned and self._arguments.get(tensor) is None:
            self._adopt_from_stack()
            if (
                isinstance(tensor, nn.Parameter) and id(tensor) not in self._owned
            ):  # A lazy layer has made it.
                self._note_owned(self.state())
        if self._arguments.get(tensor) is not None:
            member = self._owned.get(id(tensor))
            return member if member and isinstance(tensor, nn.Parameter) else None
        # `weight.data` is a new tensor on the weight's memory.
        return self._owned.get(id(tensor)) or self._by_storage.get(storage_id(tensor))

    def _constant(self, tensor: torch.Tensor) -> str | None:
        """The name under which a running module has found a tensor that it was not given."""
        for frame in self._frames() if self.is_in_module else ():
            module = _module_in(frame)
            named = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
            if module is not None:
                named |= {name: getattr(type(module), name) for name in named if name in vars(type(module))}
                named |= vars(module)
            if name := _name_in(named, tensor):
                return name
            if frame.f_code.co_name == "forward":
                break
        return None

    def _variable(self, value: object) -> str | None:
        names = (_name_in(frame.f_locals, value) for frame in self._frames())
        return next(filter(None, names), None)

    def _frames(self) -> Iterator[FrameType]:
        for frame in outwards(sys._getframe(1), self._outermost):
            if not is_internal(frame.f_code.co_filename) or frame.f_code.co_name == "forward":
                yield frame

    def _adopt_from_stack(self) -> None:
        """A module whose method runs, such as `training_step`, owns its parts though nobody calls it."""
        for frame in reversed(list(self._frames())):
            if (module := _module_in(frame)) is not None and frame.f_code.co_name != "__init__":
                self._adopt(module)

    def _adopt(self, root: nn.Module) -> None:
        if id(root) in self.module_paths:
            return
        prefix = (self._variable(root) or type(root).__name__) if self._roots else ""
        while prefix in self._roots:
            prefix += "'"
        self._roots[prefix] = root
        for path, module in root.named_modules():
            self._modules.append(module)
            self.module_paths.setdefault(id(module), _joined(prefix, path))
        with plain_torch():
            self._note_owned({_joined(prefix, path): each for path, each in owned_tensors(root).items()})
            self._unwritten |= self._find_unwritten(root) if self._find_unwritten else {}

    def _note_owned(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for path, tensor in tensors.items():
            self.state_before.setdefault(path, tensor)
            # A module may keep last step's result, which is no constant.
            if tensor.grad_fn is None:
                self._owned.setdefault(id(tensor), (path, tensor))
                if has_plain_values(tensor):
                    self._by_storage.setdefault(storage_id(tensor), (path, tensor))


def name_in_frames(value: object, outermost: FrameType | None) -> str | None:
    """The variable that holds a value, in the program's code or in one of torch's optimizers."""
    frames = (
        each for each in outwards(sys._getframe(1), outermost) if not module_of(each).startswith(_NO_NAMES)
    )
    return next(filter(None, (_name_in(frame.f_locals, value) for frame in frames)), None)


def example_of(tensor: torch.Tensor, kind: SourceKind) -> torch.Tensor:
    """The values now, since training goes on before they are analysed."""
    tensor = tensor.detach()
    if tensor.numel() <= (_LARGEST_COPY if kind in ("input", "buffer") else _LARGEST_COPY_OF_A_WEIGHT):
        return tensor.clone()
    is_trained = kind == "parameter" and tensor.is_floating_point() and tensor.layout is torch.strided
    return torch.stack(torch.aminmax(tensor)) if is_trained else tensor


def _module_in(frame: FrameType) -> nn.Module | None:
    owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
    return owner if isinstance(owner, nn.Module) and "_modules" in vars(owner) else None


def _name_in(variables: Mapping[str, Any], wanted: object) -> str | None:
    named = [(name, value) for name, value in variables.items() if name.isidentifier() and name != "self"]
    for name, value in named:
        if value is wanted:
            return name
    for name, value in named:
        if type(value) in (dict, list, tuple) and len(value) <= _LONGEST_SEARCHED:
            for key, item in value.items() if type(value) is dict else enumerate(value):
                if item is wanted:
                    return f"{name}[{key!r}]"
    return None


def _joined(prefix: str, path: str) -> str:
    """Leaving out the wrapper that `torch.compile` adds."""
    return ".".join(part for part in (prefix, *path.split(".")) if part and part != "_orig_mod")
