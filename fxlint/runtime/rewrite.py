"""Inserting checks into one of dynamo's graphs.

The forward flags leave the graph as one more result. The backward flags leave the backward graph as
the gradient of one more argument, the probe. Nothing is written in place and nothing waits for the host.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxlint.capture.dynamo.graphs import CHECKPOINT, Origin, name_of, note_of
from fxlint.domain.hazards import Hazard
from fxlint.runtime import calls, check_flags
from fxlint.runtime.calls import example
from fxlint.runtime.plan import Kind, Place, Watch, declared_in_code
from fxlint.torch_compat import dynamo
from fxlint.torch_compat.dispatch import leaves_with_paths, storage_id, version_of


@dataclass(frozen=True)
class Check:
    origin: Origin
    kind: Kind
    watch: Watch

    @property
    def place(self) -> Place:
        return self.origin, self.kind

    @property
    def is_always_a_fault(self) -> bool:
        """Unchecked, the call would raise, or else a promise is broken."""
        return self.kind in (Kind.INDEX, Kind.DIVISOR, Kind.RANGE)


class Rewrite:
    """The graphs of a module and of its checkpointed regions, with checks. The module is left as it was."""

    def __init__(
        self, module: fx.GraphModule, noted: fx.Graph, watches: Mapping[Place, Watch], leaves: Sequence[int]
    ) -> None:
        """`noted` is the copy of the graph that was analysed. `leaves` are the arguments to tap."""
        self._watches = watches
        self._graphs: dict[fx.GraphModule, fx.Graph] = {}
        self.forward: list[Check] = []
        """In the order of their flags."""
        self.losses: list[int] = []
        """The positions of the results that are one float32 number. Each has a flag, after those."""
        self.backward: list[Check] = []
        """Each has two slots in the probe: for the gradient that arrives, and for the one that leaves."""
        self.tapped: list[int] = []
        """The positions of the arguments whose gradients are checked. Each has one slot, after those."""
        tensors = [each for node in module.graph.nodes for each in _tensors(node)]
        self.device = next(
            (each.device for each in tensors if each.device.type != "cpu"), torch.device("cpu")
        )
        self._is_differentiable = any(each.requires_grad for each in tensors)
        graph = self._rewrite(module, noted, is_outermost=True)
        arguments = graph.graph.find_nodes(op="placeholder")
        tappable = _tappable(graph.graph, [arguments[position] for position in leaves])
        for position in leaves:
            if (before := tappable.get(arguments[position])) is not None:
                _tap_argument(graph, arguments[position], before, self.probe_size)
                self.tapped.append(position)
                self._graphs[module] = graph.graph

    @property
    def probe_size(self) -> int:
        return 2 * len(self.backward) + len(self.tapped)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the modules their new graphs, and take them back if compiling those fails."""
        originals = {module: module.graph for module in self._graphs}
        try:
            for module, graph in self._graphs.items():
                module.graph = graph
            yield
        except BaseException:
            for module, graph in originals.items():
                module.graph = graph
            raise

    def _rewrite(self, module: fx.GraphModule, noted: fx.Graph, *, is_outermost: bool = False) -> _Graph:
        graph = _Graph(dynamo.copied_graph(module.graph))
        for node, twin in zip(list(graph.graph.nodes), noted.nodes, strict=True):
            site = note_of(twin).site
            if name_of(node) == CHECKPOINT:
                body: Any = twin.args[0]
                self._enter(graph, node, getattr(module, body.target), note_of(body).attribute)
            elif isinstance(site.origin, Origin) and all(map(dynamo.is_plain_example, _tensors_around(node))):
                self._check(graph, node, site.origin)
        output = graph.graph.output_node()
        results: Any = output.args[0]
        if graph.flags and is_outermost:  # So that a loss and the flags can be read as one vector.
            self.losses = [position for position, each in enumerate(results) if _is_loss(example(each))]
            graph.flags += [graph.before(output, check_flags.unless_finite, results[i]) for i in self.losses]
        if graph.flags:
            output.args = ((*results, graph.before(output, check_flags.gathered, graph.flags, self.device)),)
        if graph.flags or graph.probe:
            self._graphs[module] = graph.graph
        return graph

    def _enter(self, graph: _Graph, call: fx.Node, body: fx.GraphModule, noted: fx.Graph) -> None:
        position = len(body.graph.output_node().args[0])  # type: ignore[arg-type]
        inner = self._rewrite(body, noted)
        if inner.probe:
            call.args = (*call.args, graph.the_probe())
        if inner.flags:
            graph.flags.append(graph.after(call, operator.getitem, call, position))

    def _check(self, graph: _Graph, node: fx.Node, origin: Origin) -> None:
        watches = {kind: watch for kind in Kind if (watch := self._watches.get((origin, kind)))}
        if node.target is torch.ops.fxlint.assume:
            low, high = (None if isinstance(end, fx.Node) else end for end in node.args[1:])
            watches[Kind.RANGE] = declared_in_code(low, high, origin.site)
        # Those that mend an argument come first, and so do their flags.
        for kind in sorted(watches, key=lambda each: each is Kind.NON_FINITE):
            check = Check(origin, kind, watches[kind])
            for flag in _FORWARD[kind](graph, node, check.watch):
                graph.flags.append(flag)
                self.forward.append(check)
            wants_taps = kind is Kind.NON_FINITE and check.watch.in_backward and self._is_differentiable
            if wants_taps and _tap(graph, node, 2 * len(self.backward)):
                self.backward.append(check)


class _Graph:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.flags: list[fx.Node] = []
        self.probe: fx.Node | None = None
        self._slots: fx.Node | None = None

    def before(self, node: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
        with self.graph.inserting_before(node):
            return self._call(function, args, node)

    def after(self, node: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
        with self.graph.inserting_after(node):
            return self._call(function, args, node)

    def the_probe(self) -> fx.Node:
        self.probe = self.probe or dynamo.add_input(self.graph, "fxlint_probe")
        return self.probe

    def slot(self, node: fx.Node, position: int) -> fx.Node:
        if self._slots is None:
            self._slots = self.after(self.the_probe(), torch.unbind, self.the_probe())
        return self.before(node, operator.getitem, self._slots, position)

    def _call(self, function: Callable[..., Any], args: Sequence[Any], near: fx.Node) -> fx.Node:
        node = self.graph.call_function(function, tuple(args))
        node.meta["stack_trace"] = near.meta.get("stack_trace") or ""
        return node


def _tensors(argument: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves_with_paths(example(argument)) if isinstance(leaf, torch.Tensor)]


def _tensors_around(node: fx.Node) -> list[torch.Tensor]:
    return _tensors([node, *node.all_input_nodes])


def _is_loss(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and dynamo.is_plain_example(value)
    return is_plain and value.dtype is torch.float32 and not value.dim()


def _result(node: fx.Node) -> fx.Node:
    return node if _tensors(node) else calls.destination(node) or node


def _non_finite(graph: _Graph, node: fx.Node, watch: Watch) -> Iterator[fx.Node]:
    result = _result(node)
    if not any(map(check_flags.is_float, _tensors(result))):
        return
    # These two look at far fewer elements than the result has.
    if watch.hazard is Hazard.ZERO_DIVISOR and _is_broadcast(divisor := calls.divisor(node), result):
        yield graph.before(node, check_flags.zero_in, divisor)
        return
    if (softmax := calls.softmax_arguments(node)) is not None:
        yield graph.before(node, check_flags.made_by_softmax, *softmax)
        return
    operands = [each for each in calls.operands(node) if any(map(check_flags.is_float, _tensors(each)))]
    numbers = [arg for arg in (*node.args, *node.kwargs.values()) if type(arg) is float and arg - arg != 0]
    if (
        watch.is_pointwise
        and operands
        and not numbers
        and all(_broadcasts(each, result) for each in operands)
    ):
        yield graph.after(
            node, check_flags.made_by_element, result, graph.before(node, check_flags.classes_of, operands)
        )
    else:
        yield graph.after(
            node, check_flags.made, result, graph.before(node, check_flags.worst_of, [*operands, *numbers])
        )


def _is_broadcast(operand: Any, result: fx.Node) -> bool:
    small, large = example(operand), example(result)
    is_tensor = check_flags.is_float(small) or check_flags.is_integer(small)
    return is_tensor and isinstance(large, torch.Tensor) and str(small.numel()) != str(large.numel())


def _broadcasts(operand: fx.Node, result: fx.Node) -> bool:
    small, large = example(operand), example(result)
    if not (isinstance(small, torch.Tensor) and isinstance(large, torch.Tensor)) or small.dim() > large.dim():
        return False
    # Comparing symbolic sizes would add guards.
    sizes = zip(reversed(small.shape), reversed(large.shape), strict=False)
    return all(str(size) in ("1", str(other)) for size, other in sizes)


def _cast(graph: _Graph, node: fx.Node, watch: Watch) -> Iterator[fx.Node]:
    operand, result = calls.cast_operand(node), example(_result(node))
    if isinstance(example(operand), torch.Tensor) and check_flags.is_integer(result):
        yield graph.before(node, check_flags.uncastable, operand, result.dtype)


def _wrap(graph: _Graph, node: fx.Node, watch: Watch) -> Iterator[fx.Node]:
    if (arithmetic := calls.arithmetic(node)) is None:
        yield from _cast(graph, node, watch) if watch.is_cast else ()
    elif check_flags.is_integer(example(node)):
        unwrapped = graph.before(node, calls.in_float64, *arithmetic, node.args, node.kwargs)
        yield graph.after(node, check_flags.wrapped, node, unwrapped)


def _mended(graph: _Graph, node: fx.Node, argument: fx.Node, mend: Callable[..., Any], *args: Any) -> fx.Node:
    """Give a call an argument on which it cannot fail, and return the flag."""
    pair = graph.before(node, mend, argument, *args)
    mended = graph.before(node, operator.getitem, pair, 0)
    dynamo.share_example(argument, mended)
    calls.replace_last(node, argument, mended)
    return graph.before(node, operator.getitem, pair, 1)


def _divisor(graph: _Graph, node: fx.Node, watch: Watch) -> Iterator[fx.Node]:
    if check_flags.is_integer(example(divisor := calls.divisor(node))) and check_flags.is_integer(
        example(node)
    ):
        yield _mended(graph, node, divisor, check_flags.without_zeros)


def _index(graph: _Graph, node: fx.Node, watch: Watch) -> Iterator[fx.Node]:
    for each in reversed(calls.indices(node)):
        length = graph.before(node, calls.length_of, each.table, each.axis)
        yield _mended(graph, node, each.index, check_flags.within, length, each.from_end, each.ignored)


def _range(graph: _Graph, node: fx.Node, watch: Watch) -> Iterator[fx.Node]:
    yield graph.before(node, check_flags.outside, *node.args)


_FORWARD: dict[Kind, Callable[[_Graph, fx.Node, Watch], Iterator[fx.Node]]] = {
    Kind.NON_FINITE: _non_finite,
    Kind.WRAP: _wrap,
    Kind.CAST: _cast,
    Kind.DIVISOR: _divisor,
    Kind.INDEX: _index,
    Kind.RANGE: _range,
}


def _tappable(graph: fx.Graph, arguments: Sequence[fx.Node]) -> dict[fx.Node, fx.Node]:
    """The arguments that a view can stand for, each with the node before which to take it.

    That is its first use, so that its gradient is checked while it is in the cache.
    """
    results = {storage_id(each) for each in _tensors(graph.output_node().args)}
    # A call without a result may turn gradients off, or start a transform such as `vmap`.
    last = next(
        node
        for node in graph.nodes
        if node.op == "output" or (node.op.startswith("call") and _switches_modes(node))
    )
    found = {}
    for node in arguments:
        value = example(node)
        if not (node.users and check_flags.is_float(value) and dynamo.is_plain_example(value)):
            continue
        is_written = version_of(value) or any(calls.destination(user) is node for user in node.users)
        if not (
            is_written or storage_id(value) in results or any(map(calls.has_sparse_gradient, node.users))
        ):
            found[node] = min(last, *node.users)
    return found


def _switches_modes(node: fx.Node) -> bool:
    is_torchs = str(getattr(node.target, "__module__", "")).startswith("torch.")
    return is_torchs and dynamo.example_of(node) is None


def _tap_argument(graph: _Graph, argument: fx.Node, before: fx.Node, slot: int) -> None:
    users = list(argument.users)
    tapped = graph.before(before, check_flags.tapped_argument, argument, graph.slot(before, slot))
    dynamo.share_example(argument, tapped)
    for user in users:
        user.replace_input_with(argument, tapped)


def _tap(graph: _Graph, node: fx.Node, slot: int) -> bool:
    """Watch the gradient on both sides of a call, if it has one."""

    def carries(each: fx.Node) -> bool:
        return any(check_flags.is_float(tensor) and tensor.requires_grad for tensor in _tensors(each))

    operands, written = list(filter(carries, calls.operands(node))), calls.destination(node)
    if not (operands and carries(node)) or (written is not None and written is not node.args[0]):
        return False
    arriving, leaving = graph.slot(node, slot), graph.slot(node, slot + 1)
    for operand in operands:
        tapped = graph.before(node, check_flags.tapped, operand, leaving)
        dynamo.share_example(operand, tapped)
        node.replace_input_with(operand, tapped)
    # The forward checks keep the untapped result. They may already stand between it and its users.
    users = [
        user for user in node.users if user.target not in (check_flags.made, check_flags.made_by_element)
    ]
    result = graph.after(node, check_flags.tapped, node, arriving)
    if written in operands:  # The call has written to the tapped copy.
        result = graph.after(result, calls.write_back, written, result)
    dynamo.share_example(node, result)
    for user in users:
        user.replace_input_with(node, result)
    return True
