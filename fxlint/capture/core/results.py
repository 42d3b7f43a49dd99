"""The nodes for what an op returned or wrote, including ops that no model describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from fxlint.capture.core.graph import GraphBuilder, info_of, type_of
from fxlint.capture.core.memory import Memory
from fxlint.capture.core.symbols import Symbols
from fxlint.domain.dtypes import dtype_named
from fxlint.finding import Unchecked
from fxlint.sandbox.structure import owned_tensors, tensors_in
from fxlint.sandbox.weightless.calls import operands_of
from fxlint.torch_compat.dispatch import OpInfo, is_plain_op
from fxlint.torch_compat.wrappers import is_opaque


class Results:
    """Makes the nodes for an op's results, and binds the tensors to them in `Memory`."""

    def __init__(
        self,
        builder: GraphBuilder,
        memory: Memory,
        symbols: Symbols,
        node_of: Callable[[torch.Tensor], fx.Node],
        unchecked: list[Unchecked],
    ) -> None:
        self._unchecked = unchecked
        self._builder, self._memory, self._symbols, self._node_of = builder, memory, symbols, node_of

    def types(self, result: Any) -> Any:
        if isinstance(result, torch.Tensor):
            return self._symbols.type_of(result)
        return [
            self._symbols.type_of(each) if isinstance(each, torch.Tensor) else None for each in listed(result)
        ]

    def call(
        self, info: OpInfo, args: Any, nodes: Any, kwargs: Any, outcome: Any, more: dict[str, Any]
    ) -> fx.Node:
        types = self.types(outcome)
        if info.name == "as_strided" and not info.in_place and _lies_within(outcome, args[0]):
            return self._builder.call(
                "fxlint::part_of", nodes[:1], types, gradient_inputs=more["gradient_inputs"]
            )
        if info.is_pointwise and (info.in_place or info.out_names) and isinstance(types, tuple):
            # `half.add_(single)` computes in the wider dtype, and then rounds.
            tensors = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.dim()]
            widest = tensors[0].dtype if tensors else outcome.dtype
            for tensor in tensors[1:]:
                widest = torch.promote_types(widest, tensor.dtype)
            if widest != outcome.dtype and dtype_named(widest).kind == types[0].kind:
                node = self._builder.call(info.name, nodes, (dtype_named(widest), types[1]), kwargs, **more)
                return self._builder.call("fxlint::cast", (node,), types, gradient_inputs=(node,))
        return self._builder.call(info.name, nodes, types, kwargs, **more)

    def copied(self, source: Any, destination: torch.Tensor, with_gradient: Sequence[fx.Node]) -> fx.Node:
        dtype, shape = self._symbols.type_of(destination)
        if not isinstance(source, fx.Node):
            return self._builder.call("full", (list(shape), source), (dtype, shape))
        flowing = (source,) if source in with_gradient else ()
        node = self._builder.call(
            "fxlint::cast", (source,), (dtype, type_of(source)[1]), gradient_inputs=flowing
        )
        if type_of(node)[1] == shape:
            return node
        name = "expand" if len(type_of(node)[1]) <= len(shape) else "fxlint::part_of"
        return self._builder.call(name, (node, list(shape)), (dtype, shape), gradient_inputs=(node,))

    def store(
        self,
        info: OpInfo,
        args: Any,
        outcome: Any,
        written: list[torch.Tensor],
        node: fx.Node,
        has_model: bool,
    ) -> None:
        """Point the results of an op, and all that it wrote to, at their new nodes."""
        results = listed(outcome)
        many = info_of(node).has_many_results
        if info.changes_metadata:
            self._memory.bind_view(args[0], args[0], node)
        # The conjugate of a Python number counts as a view too.
        elif (
            info.is_view
            and torch.is_tensor(args[0])
            and not any(self._symbols.is_copy(each, args[0]) for each in results[:1])
        ):
            for position, tensor in enumerate(results):
                self._memory.bind_view(tensor, args[0], node, position if many else None)
        else:
            for position, tensor in enumerate(results):
                if isinstance(tensor, torch.Tensor):
                    self._assign(tensor, self._builder.result(node, position) if many else node, written)
        for tensor in written:
            if any(tensor is result for result in results):
                continue
            if "batch_norm" in info.name:
                name, inputs = "fxlint::running_statistic", [self._node_of(tensor), self._node_of(args[0])]
            else:  # What is written may be all that a custom op does, so this node must list it too.
                name, inputs = ("fxlint::unknown", []) if has_model else (info.name, node.all_input_nodes)
            self._memory.write(tensor, self._builder.call(name, inputs, self.types(tensor), varies=True))

    def bind(self, result: Any, node: fx.Node) -> None:
        for position, tensor in enumerate(listed(result)):
            if tensor is not None:
                self._memory.bind(
                    tensor, self._builder.result(node, position) if isinstance(result, list) else node
                )

    def unknown(
        self,
        name: str,
        operands: list[fx.Node],
        with_gradient: tuple[fx.Node, ...],
        outcome: Any,
        written: list[torch.Tensor],
    ) -> fx.Node:
        """A node for each tensor that an op without a model returned or wrote, or one for none."""
        returned = [each for _, tensor in tensors_in(outcome) for each in (tensor, *parts_of(tensor))]
        node = None
        for tensor in (*written, *returned):
            if not any(tensor is each for each in written) and self._memory.read(tensor) is not None:
                continue  # It is a view of known memory, as the values of a jagged tensor can be.
            node = self._builder.call(
                name, operands, self.types(tensor), gradient_inputs=with_gradient, varies=True
            )
            self._assign(tensor, node, written)
        return node or self._builder.call(name, operands, [], varies=True)

    def bind_pieces(
        self, info: OpInfo, outcome: Any, pieces: list[fx.Node | None], written: list[torch.Tensor]
    ) -> fx.Node | None:
        node = None
        for tensor, piece in zip(listed(outcome), pieces, strict=True):
            if isinstance(tensor, torch.Tensor):
                type_ = self._symbols.type_of(tensor)
                if piece is None or type_of(piece)[1] != type_[1]:
                    node = self._builder.call("fxlint::unknown", (), type_, varies=True)
                else:
                    if type_of(piece)[0] is not type_[0]:
                        piece = self._builder.call("fxlint::cast", (piece,), type_, gradient_inputs=(piece,))
                    node = self._builder.call(
                        "fxlint::approximately",
                        (piece,),
                        type_,
                        gradient_inputs=(piece,),
                        decomposed_from=info.name,
                    )
                self._assign(tensor, node, written)
        return node

    def _assign(self, tensor: torch.Tensor, node: fx.Node, written: list[torch.Tensor]) -> None:
        old = self._memory.read(tensor) if any(tensor is each for each in written) else None
        if old is None:
            self._memory.bind(tensor, node)
        elif type_of(old) == type_of(node):
            self._memory.write(tensor, node)
        elif self._memory.resize(tensor, node):
            self._lose_aliases("a resized `out` tensor")

    def moved(self, name: str, tensor: torch.Tensor, before: fx.Node) -> None:
        """After `resize_` or `set_`, a tensor covers other memory."""
        node = self._builder.call("fxlint::unknown", (), self.types(tensor), varies=True)
        if name == "set" or 0 not in type_of(before)[1]:
            self._memory.bind(tensor, node)
            self._lose_aliases(f"{name}_")
        else:
            self._memory.resize(tensor, node)

    def _lose_aliases(self, cause: str) -> None:
        detail = f"later writes to the memory that {cause} shares"
        self._unchecked.append(Unchecked.at(self._builder.context["site"].location, "scalar", detail))


def _lies_within(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether a strided view, such as the frames of `stft`, reads only elements of its base."""
    if type(view) is not torch.Tensor or type(base) not in (torch.Tensor, torch.nn.Parameter):
        return False
    first = int(view.storage_offset() - base.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return base.is_contiguous() and 0 <= first <= last < base.numel()


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def is_opaque_call(info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return info.name.startswith(("_nested", "to_mkldnn")) or any(map(is_opaque, operands_of(args, kwargs)))


def description_of(op: Any, operands: list[torch.Tensor], outcome: Any) -> str:
    """What to list as unchecked. All the ops on one kind of tensor make one entry for each line."""
    name = op.__name__.partition(".")[0]
    if not is_plain_op(op):
        return f"the higher-order op {name}"
    tensor = next(filter(is_opaque, (*operands, *(each for _, each in tensors_in(outcome)))), None)
    if tensor is None:
        return str(op).rpartition(".")[0]
    kind = "nested tensor" if tensor.is_nested else "oneDNN tensor" if tensor.is_mkldnn else None
    return f"operations on a {kind or type(tensor).__name__}"


def tensors_used_by(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors among an op's arguments, and those that a function among them holds."""
    held: list[Any] = [args, kwargs]
    for function in filter(callable, (*args, *kwargs.values())):
        held.append(owned_tensors(function))
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                held.append(cell.cell_contents)
    return [each for _, tensor in tensors_in(held) for each in (tensor, *parts_of(tensor))]


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors in which a subclass keeps its values."""
    held = vars(tensor).values() if is_opaque(tensor) else ()
    return [each for part in held if isinstance(part, torch.Tensor) for each in (part, *parts_of(part))]
