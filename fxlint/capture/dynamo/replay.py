"""Running one of dynamo's graphs, or one op from between them, on stand-ins under the recorder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.conditions import Conditions
from fxlint.capture.core.graph import info_of
from fxlint.capture.core.recorder import Recorder
from fxlint.capture.core.sites import SiteFinder
from fxlint.capture.dynamo.graphs import CHECKPOINT, Blank, note_of
from fxlint.capture.dynamo.journal import Seen
from fxlint.capture.dynamo.stand_ins import StandIns
from fxlint.finding import Unchecked
from fxlint.sandbox.structure import tensors_in
from fxlint.source.sites import Site
from fxlint.torch_compat.dispatch import leaves_with_paths, map_leaves
from fxlint.torch_compat.dynamo import is_higher_order
from fxlint.torch_compat.patches import replaced

_ASSERTIONS = {"_assert_async", "_assert_scalar", "_assert", "_check"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "floordiv", "floor_divide", "mod", "remainder"}
_FIRST_OPERAND = {CHECKPOINT: 1, "wrap": 1, "invoke_subgraph": 2}
"""The higher-order ops that only call their first argument, and where the arguments for it start."""


class _Unfollowed(Exception):
    """A step whose inside the recorder cannot see."""


class ReplayedSites(SiteFinder):
    """The lines are those of the step that is replayed. Only the stack shows a custom function around it."""

    def __init__(self) -> None:
        super().__init__({}, None)
        self.fixed = Site()
        self._stack = SiteFinder({}, None)

    def here(self) -> Site:
        site = super().here()
        return replace(site, in_custom_function=True) if self._stack.here().in_custom_function else site


class Number:
    """A Python float that dynamo passes in a tensor."""

    def __init__(self, value: float) -> None:
        self._value = value

    def item(self) -> float:
        return self._value


class Replay:
    def __init__(self, recorder: Recorder, stand_ins: StandIns, conditions: Conditions) -> None:
        self._recorder, self._stand_ins, self._conditions = recorder, stand_ins, conditions

    def graph(self, graph: fx.Graph, args: Sequence[Any], caller: Site) -> Any:
        """`caller` has the frames and the module around the function that the graph is a part of."""
        values: dict[fx.Node, Any] = {}
        remaining = iter(args)
        for node in graph.nodes:
            note = note_of(node)
            node_args, node_kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return node_args[0]
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = self._attribute(note.attribute, str(node.target), caller)
            else:
                function = note.attribute if node.op == "call_module" else node.target
                site = _within(note.site, caller)
                values[node] = self.call(function, node_args, node_kwargs, site, note.result)
        raise ValueError("the graph has no output")

    def call(self, function: Any, args: Any, kwargs: Mapping[str, Any], site: Site, like: Any) -> Any:
        """Record one call. If that fails, it is listed as unchecked, with unknown results shaped `like`."""
        name = function if isinstance(function, str) else getattr(function, "__name__", str(function))
        with self._at(site):
            if any(self._stand_ins.is_nested(each) for _, each in leaves_with_paths([args, kwargs, like])):
                self.unchecked("operations on a nested tensor", site)
                return map_leaves(self._unknown, like)
            try:
                return self._called(function, name.partition(".")[0], args, kwargs, site)
            except _Unfollowed:
                self.unchecked(f"the higher-order op {name}", site)
            except Exception as error:
                reason = str(error).partition("\n")[0]
                self.unchecked(f"{name}, which raised {type(error).__name__} when replayed: {reason}", site)
            for _, tensor in tensors_in([args, kwargs]):
                self._may_have_been_filled(tensor)
            return map_leaves(self._unknown, like)

    def unchecked(self, detail: str, site: Site) -> None:
        location = site.location
        gap = Unchecked.at(location, "op", detail)
        self._recorder.recording.unchecked.append(gap)

    def _called(self, function: Any, name: str, args: Any, kwargs: Mapping[str, Any], site: Site) -> Any:
        recorder, conditions = self._recorder, self._conditions
        if name in _ASSERTIONS:
            # The numbers here are made up, so they need not pass.
            is_tensor = isinstance(args[0], torch.Tensor)
            recorder.enter_op()
            condition = recorder.node_of(args[0]) if is_tensor else recorder.symbols.argument(args[0])
            if isinstance(condition, fx.Node):
                conditions.branch(condition, True, site, is_check=True)
            return None
        if is_higher_order(function):
            if name in _FIRST_OPERAND:
                return args[0](*args[_FIRST_OPERAND[name] :])
            if name != "autograd_function_apply":
                raise _Unfollowed
        if name == "item" and isinstance(args[0], torch.Tensor) and args[0].dtype is not torch.bool:
            recorder.enter_op()
            return recorder.symbols.item(recorder.node_of(args[0]), 1.0 if args[0].is_floating_point() else 1)
        is_arithmetic = not _ARITHMETIC.isdisjoint((name.rstrip("_"), name.removeprefix("i")))
        if is_arithmetic and any(isinstance(arg, torch.Tensor) for arg in args):
            args = [conditions.operand(arg, site) for arg in args]
        if isinstance(function, str):
            return getattr(args[0], function)(*args[1:], **kwargs)
        return function(*args, **kwargs)

    def _attribute(self, value: Any, name: str, caller: Site) -> Any:
        if isinstance(value, torch.Tensor):
            return self._stand_ins.of(Seen(value), name, is_state=True)
        if isinstance(value, fx.Graph):
            arity = len(value.find_nodes(op="placeholder"))
            return _as_module(lambda *args: self.graph(value, args, caller), arity)
        return value

    def _unknown(self, like: Any) -> Any:
        if isinstance(like, Seen | Blank):
            return self._stand_ins.unknown(like)
        return self._conditions.unknown_number(like) if type(like) in (int, float) else like

    def _may_have_been_filled(self, tensor: torch.Tensor) -> None:
        """A kernel that is given fresh memory, as a Triton kernel is, writes its results there."""
        recorder = self._recorder
        if "empty" in info_of(recorder.node_of(tensor)).name:
            recorder.memory.write(tensor, recorder.node_of(self._stand_ins.unknown(Seen(tensor))))

    def _at(self, site: Site) -> AbstractContextManager[None]:
        sites = self._recorder.sites
        outer = sites.fixed
        if not site.frames and outer is not None:
            site = replace(outer, module=site.module or outer.module, origin=site.origin)
        return replaced((sites, "fixed", site))


def _within(site: Site, caller: Site) -> Site:
    module = ".".join(filter(None, (caller.module, site.module))) or None
    return Site((*site.frames, *caller.frames), module, caller.in_custom_function, site.origin)


def _as_module(function: Callable[..., Any], arity: int) -> fx.GraphModule:
    """Higher-order ops take their bodies as graph modules only."""

    def body(*args: Any) -> Any:
        return function(*args)

    graph = fx.Graph()
    graph.output(graph.call_function(body, tuple(graph.placeholder(f"arg{i}") for i in range(arity))))
    return fx.GraphModule({}, graph)
