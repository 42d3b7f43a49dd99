"""Dynamo and Inductor: what a backend needs beyond the graph that it is handed."""

from __future__ import annotations

import functools
import inspect
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import fx
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import convert_frame, eval_frame, external_utils, pgo
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode

from fxlint.source.frames import outwards, within_torch
from fxlint.torch_compat.recompiles import isolated_compile

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)

RESUME_PREFIX = "torch_dynamo_resume_in_"
_INLINE_WRAPPER = external_utils.wrap_inline(print).__code__
_SOURCE = "_dynamo_source"


def wrap_compiled_functions(
    backend: Function, wrapper_for: Callable[[Function, Function, Mapping[str, Any]], Function]
) -> None:
    """Have `torch.compile` return `wrapper_for(compiled, original, keywords)` when given this backend.

    Torch tells a backend neither when a compiled function starts nor when it returns. Functions
    compiled with any other backend pass through untouched.
    """
    decorate = eval_frame.OptimizeContext.__call__

    @functools.wraps(decorate)
    def decorate_and_wrap(context: Any, original: Any) -> Any:
        compiled = decorate(context, original)
        chosen = eval_frame.innermost_backend(context.callback)
        # A module or a class comes back here with the method that is to be compiled.
        if getattr(chosen, "compiler_fn", chosen) is not backend or isinstance(
            compiled, torch.nn.Module | type
        ):
            return compiled
        wrapper: Any = wrapper_for(compiled, _as_given(original), getattr(chosen, "kwargs", {}))
        functools.update_wrapper(wrapper, compiled)
        wrapper._torchdynamo_wrapper_id = id(wrapper)
        return wrapper

    eval_frame.OptimizeContext.__call__ = decorate_and_wrap  # type: ignore[method-assign,assignment,unused-ignore]


def _as_given(function: Any) -> Any:
    """The module for one of the functions through which torch calls it."""
    if getattr(function, "__code__", None) is _INLINE_WRAPPER:
        function = inspect.getclosurevars(function).nonlocals["fn"]
    owner = getattr(function, "__self__", None)
    is_call = getattr(function, "__name__", "") in ("__call__", "_wrapped_call_impl", "_call_impl")
    return owner if is_call and isinstance(owner, torch.nn.Module) else function


def kept_apart(compiled: Function) -> Any:
    """A compiled function that an outer `torch.compile` calls, and does not trace with its own backend."""

    @functools.wraps(compiled, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    return untraced(call)


def untraced(function: _F) -> _F:
    """Keep dynamo out of a function, and of all that it calls."""
    hidden: _F = torch.compiler.disable(function)
    return hidden


def passed_over(function: _F) -> _F:
    """Keep dynamo out of a function, but not out of what it calls."""
    eval_frame.skip_code(function.__code__)
    return function


def is_tracing() -> bool:
    """Whether the running code is the compiler's, and not the program's."""
    return CompileContext.try_get() is not None


def compilation_id() -> object:
    """The same for all graphs of one attempt to compile one frame."""
    return CompileContext.current_trace_id()


def inductor(mode: str | None, options: Mapping[str, Any]) -> Function:
    """The backend that `torch.compile` would use by default."""
    is_dynamic = not torch._dynamo.config.assume_static_by_default
    compiler: Function = torch._TorchCompileInductorWrapper(mode, dict(options), is_dynamic or None)
    return compiler


def options_of_mode(mode: str, dynamic: bool | None) -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options(mode, dynamic))


def uncompiled() -> Function:
    """A backend that makes the forward and the backward graph as Inductor does, and runs them op by op."""
    backend: Function = torch._dynamo.lookup_backend("aot_eager")
    return backend


def is_control_flow(error: Exception) -> bool:
    """Whether a compiler has raised this to tell dynamo something, such as to trace the frame again."""
    return isinstance(error, RestartAnalysis | SkipFrame)


def copied_graph(graph: fx.Graph) -> fx.Graph:
    """A copy that AOTAutograd takes for one of dynamo's."""
    copy = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        copies[node] = copy.node_copy(node, copies.__getitem__)
        if hasattr(node, _SOURCE):
            setattr(copies[node], _SOURCE, getattr(node, _SOURCE))
    return copy


def add_input(graph: fx.Graph, name: str) -> fx.Node:
    """A last argument, which comes from no variable of the program's."""
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_after(placeholders[-1]) if placeholders else graph.inserting_before():
        node = graph.placeholder(name)
    setattr(node, _SOURCE, None)
    return node


def as_example_input(tensor: torch.Tensor) -> torch.Tensor:
    """A stand-in of fixed size, so that compiling adds no guard on a tensor that dynamo does not know."""
    mode = TracingContext.get().fake_mode
    assert mode is not None
    fake: torch.Tensor = mode.from_tensor(tensor, static_shapes=True)
    return fake


def graph_before_splitting() -> tuple[fx.GraphModule, Sequence[Any]] | None:
    """Under DDP, a backend gets a graph in pieces, with fake inputs. This is the whole, with real ones."""
    for frame in outwards(sys._getframe()):
        if frame.f_code is DDPOptimizer.compile_fn.__code__:
            is_split = "split_gm" in frame.f_locals
            return (frame.f_locals["gm"], frame.f_locals["example_inputs"]) if is_split else None
    return None


def inductor_option_names() -> list[str]:
    from torch._inductor import config

    return list(config.get_config_copy())  # type: ignore[attr-defined,unused-ignore]


@contextmanager
def compiling_apart(backend: Function) -> Iterator[Callable[[Function], Function]]:
    """A `torch.compile` that leaves no trace in what the process compiles before or after."""
    known = set(convert_frame.input_codes.seen_ids)
    sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # Dynamo gives advice on each graph break.
    try:
        with torch.compiler.set_stance("default"), isolated_compile(backend) as compile_:
            yield functools.partial(compile_, dynamic=False)
    finally:
        logging.disable(silenced)
        pgo._CODE_STATE = sizes_seen
        tracker = convert_frame.input_codes
        for reference in list(tracker.seen):
            if (code := reference()) is not None and id(code) not in known:
                reset_code(code)
                tracker.seen.remove(reference)
                tracker.seen_ids.discard(id(code))


def source_name(placeholder: fx.Node) -> str:
    """How the frame reaches an argument of its graph, such as `L['self']._buffers['mean']`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return placeholder.name if source is None else str(source.name)


def is_wrapped_number(placeholder: fx.Node) -> bool:
    """Whether an argument is a Python float, which dynamo passes as a tensor once it has seen it change."""
    is_wrapped = getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return bool(is_wrapped) and all(user.target == "item" for user in placeholder.users)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def share_example(node: fx.Node, other: fx.Node) -> None:
    """`other` gives a tensor like that of `node`."""
    other.meta["example_value"] = example_of(node)


def is_plain_example(tensor: torch.Tensor) -> bool:
    """Whether one of dynamo's examples stands for a dense tensor, and not a subclass such as `DTensor`."""
    return isinstance(tensor, FakeTensor) and tensor.layout is torch.strided and not tensor.is_nested


def example_size(size: Any) -> Any:
    """A symbolic number's value in the example, or 1 if it depends on data. This adds no guard."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    if size.node.is_nested_int():  # The ragged size of a jagged tensor.
        return 1
    return size.node.pytype(1) if size.node.hint is None else size.node.hint


def has_elements(size: Any) -> bool:
    """Whether a size is at least 1 in every call of a graph. This adds no guard."""
    return bool(statically_known_true(size >= 1))


def break_reason(module: fx.GraphModule) -> str:
    return str(getattr(getattr(module, "compile_subgraph_reason", None), "reason", ""))


def ends_at_a_break(module: fx.GraphModule) -> bool:
    return bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True))


def ends_by_reading_a_number(module: fx.GraphModule) -> bool:
    return any(name in break_reason(module) for name in ("item()", "tolist()", "_local_scalar_dense"))


def final_test(module: fx.GraphModule) -> tuple[fx.Node, str, int] | None:
    """If the graph being compiled ends at an `if` on a tensor: the condition, its file and its line."""
    if not break_reason(module).startswith("generic_jump"):
        return None
    frame = InstructionTranslator.current_tx().output.current_tx
    condition: Any = frame.stack[-1]
    if not condition.is_tensor():
        return None
    return condition.as_proxy().node, frame.f_code.co_filename, frame.lineno


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def has_plain_values(tensor: torch.Tensor) -> bool:
    """False where reading it would fail or talk to other ranks, as for a sharded or a freed parameter."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (
            tensor.is_meta or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        )
        and (
            tensor.layout is not torch.strided
            or not tensor.numel()
            or (torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() > 0)
        )
    )


def is_seeding_backward(frame: FrameType | None) -> bool:
    """Whether `backward` or `autograd.grad` is making the gradient that it starts from."""
    return any(each.f_code.co_name == "_make_grads" for each in within_torch(frame))


class PassiveDynamoMode(TorchDispatchMode):
    """A passive mode under which dynamo compiles exactly as it does without one."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True
