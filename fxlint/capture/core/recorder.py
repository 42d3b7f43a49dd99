"""The dispatch mode that writes each ATen op into an FX graph as the program runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, cast

import torch
from torch import fx

from fxlint.capture.core.budget import MAX_NODES, OutOfBudget
from fxlint.capture.core.decisions import Decisions
from fxlint.capture.core.graph import GraphBuilder, Recording, Source, info_of, type_of
from fxlint.capture.core.memory import Memory
from fxlint.capture.core.precision import matmul_precision
from fxlint.capture.core.reruns import WholeAttention
from fxlint.capture.core.results import (
    Results,
    description_of,
    is_opaque_call,
    listed,
    parts_of,
    tensors_used_by,
)
from fxlint.capture.core.sites import SiteFinder, is_called_back_by_autograd
from fxlint.capture.core.symbols import SYMBOLIC_NUMBERS, Symbols
from fxlint.finding import Unchecked
from fxlint.sandbox.listener import listener
from fxlint.sandbox.undo import Undo
from fxlint.sandbox.weightless.mode import still_sparing
from fxlint.sandbox.weightless.tensors import is_made_up
from fxlint.torch_compat.cast_policy import Refusal
from fxlint.torch_compat.dispatch import (
    DispatchMode,
    Op,
    OpInfo,
    decomposition_of,
    describe,
    is_plain_op,
    next_sequence_number,
    plain_torch,
    running_autograd_node,
    tensors_among,
    without_modes,
    written_by,
)
from fxlint.torch_compat.wrappers import is_opaque, unwrapped

HasModel = Callable[[str, str], bool]

_BOOKKEEPING = ("prim::", "profiler::", "sym_", "is_same_size", "is_pinned", "record_stream", "_has_")
_QUERIES = {
    "size", "stride", "dim", "numel", "is_contiguous", "storage_offset", "_assert_scalar",
    "_assert_tensor_metadata", "_linalg_check_errors", "_fused_sdp_choice", "_print", "is_coalesced",
}  # fmt: skip
_ALIASES = {"detach", "alias", "lift_fresh"}
_MOVES = {"resize", "resize_as", "set"}


class _NeedsValues(Exception):
    """A decomposition looked at a tensor's values, so its graph would hold for the example alone."""


def is_query(info: OpInfo) -> bool:
    """Whether an op makes and changes no values."""
    return info.name.startswith(_BOOKKEEPING) or info.name in _QUERIES


def active_recorder() -> Recorder | None:
    """The recorder that is taking down this thread's ops."""
    return cast("Recorder | None", listener.value)


class Recorder(DispatchMode):
    """Records the ops of one call of a program into a `Recording`, running each on the example's values."""

    is_live = False
    """Whether the program lives on, and so needs real gradients from what is recorded whole."""
    memory_type: type[Memory] = Memory
    symbols_type: type[Symbols] = Symbols

    def __init__(
        self,
        has_model: HasModel,
        sites: SiteFinder,
        identify: Callable[[torch.Tensor], Source],
        cleanup: ExitStack,
        *,
        forced: Sequence[bool] = (),
        symbolic: bool = True,
    ) -> None:
        """`identify` says what a tensor from outside is. `cleanup` gets what must be undone afterwards."""
        super().__init__()
        self.recording = Recording(forced=len(forced))
        self.sites = sites
        self.builder = GraphBuilder(self.recording.graph)
        self.symbols = self.symbols_type(self.builder, self._node_of_carrier, self._on_symbol, cleanup)
        self.decisions = Decisions(self.recording, self.builder, self.symbols, sites, forced, symbolic)
        self.memory = self.memory_type(self.builder, self.symbols.type_of)
        self.undo = Undo(cleanup)
        self._results = Results(
            self.builder, self.memory, self.symbols, self.node_of, self.recording.unchecked
        )
        self.call_handler: Callable[..., Any] | None = None
        """Takes a torch function, its args and its kwargs, in place of `PythonCalls`."""
        self._has_model, self._identify = has_model, identify
        self._decomposing: list[Op] = []
        self._forward_nodes: dict[int, fx.Node] = {}
        self._sequence_number = next_sequence_number()

    @contextmanager
    def running(self) -> Iterator[None]:
        with listener.set_to(self), self:
            yield

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        tensor = unwrapped(tensor)
        return self.memory.read(tensor) or self.add_source(tensor, self._identify(tensor))

    def _node_of_carrier(self, tensor: torch.Tensor) -> fx.Node:
        return self.node_of(tensor)

    def _on_symbol(self, expr: Any, example: Any) -> Any:
        return self.decisions.on_symbol(expr, example)

    def on_example(self, value: Any) -> Any:
        return self.symbols.plain(value)

    def add_source(self, tensor: torch.Tensor, source: Source) -> fx.Node:
        if (is_opaque(tensor) or tensor.is_meta) and source.example is not None:
            source = Source("unknown", source.name)
        node = self.builder.source(source, self.symbols.type_of(tensor))
        self.memory.bind(tensor, node)
        return node

    def add_seed(self, seed: torch.Tensor) -> torch.Tensor:
        """Make a tensor stand for any finite gradient that starts the backward pass."""
        self.add_source(seed, Source("seed", "the incoming gradient"))
        return seed

    def leave_unchecked(self, kind: Literal["op", "scalar"], detail: str) -> None:
        """List something at the running line."""
        self.recording.unchecked.append(Unchecked.at(self.sites.here().location, kind, detail))

    def note_second_derivative(self, what: str) -> None:
        """Call in the backward of a whole op, where autograd is on if a second derivative is wanted."""
        if torch.is_grad_enabled():
            self.leave_unchecked("op", f"the second derivative of {what}")

    def record_refusal(self, refusal: Refusal) -> None:
        self.enter_op()
        self.builder.call("fxlint::refused", (refusal.op, refusal.reason, refusal.dtype), [])

    def record_attention(
        self, compute: Callable[..., torch.Tensor], args: Sequence[Any], options: dict[str, Any] | None = None
    ) -> torch.Tensor:
        record: Callable[..., torch.Tensor] = WholeAttention.apply
        return record(*args, self, compute, options)

    def run_higher_order(self, op: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Run a higher-order op that cannot be inlined."""

        def unseen() -> Any:
            with without_modes():  # Their kernels refuse to run under any.
                return run()

        return self._unrecorded(op, args, kwargs, unseen)

    def record_whole(
        self,
        name: str,
        args: Sequence[Any],
        compute: Callable[..., Any],
        shapes: Sequence[Any] | None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        """Record a step as one node, whatever ops `compute` runs. `shapes` are its results', if symbolic."""
        self.enter_op()
        self.builder.context["is_derivative"] = name.endswith("_backward")
        with listener.set_to(None), plain_torch(), self.decisions.inside_torch():
            nodes = self._argument(args)
            with still_sparing():
                result = compute(*self.symbols.plain(args))
            results = result if isinstance(result, list) else [result]
            wrapped = [
                each if each is None or shape is None else self.symbols.wrap(each, shape)
                for each, shape in zip(results, shapes or [None] * len(results), strict=True)
            ]
            result = wrapped if isinstance(result, list) else wrapped[0]
            node = self.builder.call(
                name, nodes, self._results.types(result), options,
                gradient_inputs=self._with_gradient(args), is_made_up=self._is_made_up(result),
            )  # fmt: skip
            self._results.bind(result, node)
        self._claim_sequence_numbers(node)
        return result

    def enter_op(self, *, may_multiply: bool = True) -> None:
        """Note where the next nodes come from. Reading the settings for matrix products is slow."""
        if len(self.recording.graph.nodes) > MAX_NODES:
            raise OutOfBudget
        self.decisions.loops.on_op()
        if (running := running_autograd_node()) is None:
            called_as = self.decisions.torch_call
            context: dict[str, Any] = {"site": self.sites.here(), "called_as": called_as}
        else:
            context = self._in_backward(*running)
            called_as = context["forward"] and info_of(context["forward"]).called_as
        if may_multiply:
            context["matmul_precision"] = matmul_precision(called_as)
        self.builder.context = context

    def _in_backward(self, number: int, is_custom: bool) -> dict[str, Any]:
        is_custom = is_custom or is_called_back_by_autograd()
        forward = self.forward_node(number)
        site = self.sites.here() if is_custom or forward is None else None
        if forward is not None and not (site and site.frames):
            site = info_of(forward).site
        return {"site": site, "phase": "backward", "forward": forward, "is_derivative": not is_custom}

    def forward_node(self, sequence_number: int) -> fx.Node | None:
        """The op that made an autograd node."""
        return self._forward_nodes.get(sequence_number)

    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        info = describe(func)
        if is_query(info):
            return func(*args, **kwargs)
        if info.name not in _ALIASES and is_opaque_call(info, args, kwargs):
            return self._unrecorded(func, args, kwargs, lambda: func(*args, **kwargs))
        if info.is_composite and not self._has_model(info.name, info.overload):
            # Only seen where autograd is off, since autograd is what takes composite ops apart.
            with self:
                return func.decompose(*args, **kwargs)
        if info.name.startswith("_foreach_") and (
            each_op := getattr(torch.ops.aten, _element_op(info), None)
        ):
            with self:
                results = [each_op(*row, **kwargs) for row in _rows(args)]
            return None if info.in_place else results
        if not self._decomposing:
            self.enter_op(may_multiply=not (info.is_view or info.is_pointwise))
        if info.name == "_assert_async":
            self.decisions.on_assertion(self.node_of(args[0]))
            # On a forced side the example need not pass.
            return None if self.recording.forced else func(*self.symbols.plain(args), **kwargs)
        if info.name in ("_local_scalar_dense", "equal", "allclose"):
            return self._read_value(func, args, kwargs)
        with self.decisions.inside_torch():
            return self._record(func, info, args, kwargs)

    def _unrecorded(self, func: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Run an op that cannot be followed. Its nodes have no model, so it is listed as unchecked."""
        if self._decomposing:
            raise _NeedsValues
        if active_recorder() is not self:  # It is a part of another such op.
            return run()
        self.enter_op()
        operands = tensors_used_by(args, kwargs)
        nodes, carrying = self._argument(operands), self._with_gradient(operands)
        written = written_by(describe(func), args, kwargs) if is_plain_op(func) else []
        written += [part for each in written for part in parts_of(each) if part.is_floating_point()]
        self._before_writing(written)
        with listener.set_to(None), self.decisions.inside_torch():
            outcome = run()
        self.builder.context = self.builder.context | {"listed_as": description_of(func, operands, outcome)}
        name = f"unrecorded::{func.__name__.partition('.')[0]}"
        self._claim_sequence_numbers(self._results.unknown(name, nodes, carrying, outcome, written))
        return outcome

    def _before_writing(self, written: list[torch.Tensor]) -> None:
        for tensor in written:
            self.node_of(tensor)
            if (owner := self.memory.outside_owner(tensor)) is None:
                continue
            owner = self.symbols.plain(owner)
            self.undo.before_write(owner)
            if owner is tensor and not (is_opaque(owner) or owner.is_inference()):  # The op may resize it.
                with without_modes():
                    self.undo.before_rebinding(owner)

    def _read_value(self, func: Op, args: Any, kwargs: Any) -> Any:
        if self._decomposing:
            raise _NeedsValues
        nodes = [self.node_of(arg) for arg in args if isinstance(arg, torch.Tensor)]
        value = func(*self.symbols.plain(args), **kwargs)
        if isinstance(value, float) and self._with_gradient(args):
            nodes = [self.decisions.copied_out(nodes[0])]
        return self.decisions.on_value(nodes, value, is_exact=describe(func).name == "equal")

    def _record(self, func: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if info.name == "_to_copy" and not isinstance(args[0], torch.Tensor):  # As `vmap` casts a number.
            func, args = torch.ops.aten.scalar_tensor.default, args[:1]
            info, kwargs = describe(func), {"dtype": kwargs.get("dtype"), "device": kwargs.get("device")}
        if info.name == "lift_fresh" and self.memory.read(args[0]) is None:
            self.add_source(args[0], self.decisions.source_of_literal(args[0].clone()))
        operands = {key: value for key, value in kwargs.items() if key not in info.out_names}
        node_args = self._argument(args)
        node_kwargs = {key: self._argument(arg) for key, arg in operands.items()}
        written = written_by(info, args, kwargs)
        self._before_writing(args[:1] if info.changes_metadata else written)
        was_contiguous = info.name in _MOVES and not kwargs and args[0].is_contiguous()
        if info.name in _ALIASES:
            result = self._run(func, info, args, kwargs)
            self.memory.bind_view(result, args[0])
            return result

        more: dict[str, Any] = {
            "target": info.functional,
            "overload": info.overload,
            "gradient_inputs": self._with_gradient(args),
        }
        if info.is_random or info.name.startswith(("empty", "new_empty")):
            more["varies"] = True
        pieces = None if self._is_known(info) else self._decomposed(info, args, operands)
        try:
            result = self._run(func, info, args, kwargs)
        except Exception:
            # On a side that the example did not take, the op that raises may be the finding.
            if args and isinstance(args[0], torch.Tensor):
                self.builder.call(
                    info.name, node_args, type_of(node_args[0]), node_kwargs, raised=True, **more
                )
            raise
        outcome = args[0] if info.in_place else result
        if info.name == "_fused_moving_avg_obs_fq_helper":
            outcome = [*result, *written]  # Its model also says what it leaves in its buffers.
        if self._is_made_up(outcome):
            self.builder.context = self.builder.context | {"is_made_up": True}

        if info.name == "copy":
            node = self._results.copied(node_args[1], args[0], more["gradient_inputs"])
        elif info.name in _MOVES:
            if (
                info.name == "set"
                or not was_contiguous
                or type_of(node_args[0]) != self._results.types(args[0])
            ):
                self._results.moved(info.name, args[0], node_args[0])
            return result
        elif pieces is not None and len(pieces) == len(listed(outcome)):
            self._claim_sequence_numbers(self._results.bind_pieces(info, outcome, pieces, written))
            return result
        else:
            node = self._results.call(info, args, node_args, node_kwargs, outcome, more)
        self._results.store(info, args, outcome, written, node, self._is_known(info))
        self._claim_sequence_numbers(node)
        return result

    def _is_made_up(self, result: Any) -> bool:
        return any(map(is_made_up, self.symbols.plain(tensors_among(result))))

    def _is_known(self, info: OpInfo) -> bool:
        return (
            info.is_view
            or info.changes_metadata
            or info.name == "copy"
            or self._has_model(info.name, info.overload)
        )

    def _run(self, func: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        symbols = self.symbols
        is_dynamic = symbols.has_dynamic_shape(func, args, kwargs)
        if is_dynamic and not self.decisions.symbolic:
            self.decisions.escape(self.node_of(args[0]), f"the size of {info.name}'s result", always=True)
            is_dynamic = False
        with listener.set_to(None):
            if not (is_dynamic or symbols.is_symbolic(args) or symbols.is_symbolic(list(kwargs.values()))):
                return func(*args, **kwargs)
            if info.changes_metadata:
                raise NotImplementedError(f"{func} cannot change a symbolic shape")
            # A carrier claims to be contiguous, so torch may ask for a view that its tensor cannot give.
            real_op = (
                torch.reshape if info.name in ("view", "_unsafe_view") and info.overload != "dtype" else func
            )
            result = real_op(*symbols.plain(args), **symbols.plain(kwargs))
            if info.in_place or info.out_names:
                written = [args[0]] if info.in_place else [kwargs[name] for name in info.out_names]
                if any(symbols.plain(tuple(each.shape)) != symbols.plain(each).shape for each in written):
                    raise NotImplementedError(f"{func} cannot change a symbolic shape")
                return written[0] if len(written) == 1 else tuple(written)
            for size in _squeezed_sizes(*args) if info.name == "squeeze" else ():
                if isinstance(is_one := symbols.argument(size == 1), fx.Node):
                    self.decisions.escape(is_one, "whether squeeze drops this axis")
            try:
                wrapped = symbols.wrap_results(func, args, kwargs, listed(result))
            except Exception:  # Torch has no symbolic formula for this op's shapes.
                self.decisions.escape(
                    self.node_of(listed(args[0])[0]), f"the size of {info.name}'s result", always=True
                )
                return result
        return type(result)(wrapped) if isinstance(result, list | tuple) else wrapped[0]

    def _decomposed(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[fx.Node | None] | None:
        """Record torch's decomposition of an op without a model, and return the nodes of its results."""
        op = info.functional
        decomposition = decomposition_of(op)
        if decomposition is None or op in self._decomposing or describe(op).writes:
            return None
        last = next(iter(reversed(self.recording.graph.nodes)), None)
        context = self.builder.context
        self.builder.context = {"decomposed_from": info.name} | context
        self._decomposing.append(op)
        try:
            with self:
                result = decomposition(*args, **kwargs)
            if result is not NotImplemented:
                return [
                    self.node_of(each) if isinstance(each, torch.Tensor) else None for each in listed(result)
                ]
        except Exception:  # The op is recorded whole instead, and so gets listed as unchecked.
            for node in reversed(self.recording.graph.nodes):
                if node is last:
                    break
                info_of(node).abandoned = True
        finally:
            self._decomposing.pop()
            self.builder.context = context
        return None

    def _with_gradient(self, args: Sequence[Any]) -> tuple[fx.Node, ...]:
        tensors = tensors_among(*args)
        # Autograd does not see the steps inside a decomposition or a custom function.
        if self._decomposing or self.builder.context["site"].in_custom_function:
            return tuple(
                self.node_of(each) for each in tensors if each.is_floating_point() or each.is_complex()
            )
        return (
            tuple(self.node_of(each) for each in tensors if each.requires_grad)
            if torch.is_grad_enabled()
            else ()
        )

    def _claim_sequence_numbers(self, node: fx.Node | None) -> None:
        """An op gets every autograd node made since the op before it, which covers custom functions."""
        if node is not None and not self._decomposing:
            current = next_sequence_number()
            self._forward_nodes.update(dict.fromkeys(range(self._sequence_number, current), node))
            self._sequence_number = current

    def _argument(self, value: Any) -> Any:
        if type(value) is int:
            return value
        if isinstance(value, torch.Tensor):
            return self.node_of(value)
        if isinstance(value, (list, tuple)):
            return [self._argument(item) for item in value]
        return self.symbols.argument(value) if isinstance(value, SYMBOLIC_NUMBERS) else value


def _squeezed_sizes(tensor: torch.Tensor, axes: Any = None) -> list[Any]:
    return list(tensor.shape) if axes is None or not tensor.dim() else [tensor.shape[i] for i in listed(axes)]


def _element_op(info: OpInfo) -> str:
    return info.name.removeprefix("_foreach_") + "_" * info.in_place


def _rows(args: Sequence[Any]) -> list[list[Any]]:
    """The arguments of a foreach op, for each of its tensors."""
    return [
        [arg[row] if isinstance(arg, list | tuple) else arg for arg in args] for row in range(len(args[0]))
    ]
