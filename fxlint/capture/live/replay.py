"""A recorded step's forward pass as a module that can be called again, on other inputs.

Each op is called from code that claims the file and the position of the original, so what is found in the
replay points at the user's lines.
"""

from __future__ import annotations

import ast
import linecache
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import fx, nn

from fxlint.capture.core.graph import Recording, info_of, type_of
from fxlint.capture.core.program import Program
from fxlint.capture.live.timeline import needed_by
from fxlint.finding import Location


class CannotReplay(Exception):
    """Says what is in the way."""


def replay_of(recording: Recording, weights: dict[fx.Node, torch.Tensor]) -> Program:
    """`weights` has the tensors whose examples hold only their least and greatest value."""
    needed = needed_by(recording.graph, recording.outputs)
    nodes = [node for node in recording.graph.nodes if node in needed]
    module, inputs = _Replay(nodes, recording.outputs), {}
    for node in nodes:
        info, source = info_of(node), info_of(node).source
        if info.phase != "forward" or (source is None and "::" in info.name and info.name not in _OWN_OPS):
            raise CannotReplay(f"the step holds {'a gradient' if info.phase != 'forward' else info.name}")
        if source is None:
            continue
        tensor = weights.get(node, source.example)
        if tensor is None or tuple(tensor.shape) != type_of(node)[1]:
            raise CannotReplay(f"the values of {source.name} were not kept")
        name = module.names[node] = _free_name(source.name, module.names)
        if source.kind == "input":
            inputs[name] = tensor.detach().clone()
        elif source.kind == "parameter":
            module.register_parameter(name, nn.Parameter(tensor.detach().clone()))
        else:
            module.register_buffer(name, tensor.detach().clone())
    return Program(module, kwargs=inputs)


class _Replay(nn.Module):
    def __init__(self, nodes: list[fx.Node], outputs: list[fx.Node]) -> None:
        super().__init__()
        self.names: dict[fx.Node, str] = {}
        self.run = partial(_run, nodes, outputs)

    def forward(self, **inputs: torch.Tensor) -> Any:
        return self.run(partial(self._source, inputs=inputs))

    def _source(self, node: fx.Node, inputs: dict[str, torch.Tensor]) -> Any:
        name = self.names[node]
        return inputs[name] if name in inputs else getattr(self, name)


def _run(nodes: list[fx.Node], outputs: list[fx.Node], source: Callable[[fx.Node], Any]) -> list[Any]:
    values: dict[fx.Node, Any] = {}
    for node in nodes:
        info = info_of(node)
        if info.source is not None:
            values[node] = source(node)
            continue

        def value_of(argument: fx.Node, carrying: Any = info.gradient_inputs) -> Any:
            is_cut = (
                isinstance(value := values[argument], torch.Tensor)
                and value.requires_grad
                and argument not in carrying
            )
            return value.detach() if is_cut else value

        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        function: Any = _OWN_OPS[info.name](node) if info.name in _OWN_OPS else node.target
        location = info.site.location
        is_placed = location is not None and function is not operator.getitem
        values[node] = (
            _caller_at(location)(function, args, kwargs) if is_placed else function(*args, **kwargs)
        )
    return [values[node] for node in outputs]


def _attention(
    query: Any, key: Any, value: Any, mask: Any, dropout: float, causal: bool, *more: Any, **_: Any
) -> Any:
    options = dict(zip(("scale", "enable_gqa"), more, strict=False))
    return nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout, causal, **options)


_OWN_OPS: dict[str, Callable[[fx.Node], Callable[..., Any]]] = {
    "fxlint::cast": lambda node: (
        lambda x: x.to(getattr(torch, type_of(node)[0].name)).expand(type_of(node)[1])
    ),
    "fxlint::one_hot": lambda _: nn.functional.one_hot,
    "fxlint::attention": lambda _: _attention,
}


@cache
def _caller_at(location: Location) -> Callable[..., Any]:
    tree = ast.parse("lambda function, args, kwargs: function(*args, **kwargs)", mode="eval")
    line, end_line = location.line, location.end_line or location.line
    start, end = (
        _offset(location.file, line, location.column),
        _offset(location.file, end_line, location.end_column),
    )
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=end_line, col_offset=start, end_col_offset=end)
    caller: Callable[..., Any] = eval(compile(tree, location.file, "eval"), {})
    return caller


def _offset(file: str, line: int, column: int | None) -> int:
    return len(linecache.getline(file, line)[: (column or 1) - 1].encode())


def _free_name(name: str, taken: dict[fx.Node, str]) -> str:
    name = "".join(each if each.isalnum() else "_" for each in name).strip("_") or "tensor"
    while name in taken.values() or name in ("run", "names", "self") or hasattr(nn.Module, name):
        name += "_"
    return name
