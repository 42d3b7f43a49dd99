"""Dynamo and Inductor: what a backend needs beyond the graph that it is handed."""

from __future__ import annotations

import functools
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import fx
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)

RESUME_PREFIX = "torch_dynamo_resume_in_"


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
        wrapper: Any = wrapper_for(compiled, original, getattr(chosen, "kwargs", {}))
        eval_frame.skip_code(wrapper.__code__)
        functools.update_wrapper(wrapper, compiled)
        wrapper._torchdynamo_wrapper_id = id(wrapper)
        return wrapper

    eval_frame.OptimizeContext.__call__ = decorate_and_wrap  # type: ignore[method-assign,assignment,unused-ignore]


def untraced(function: _F) -> _F:
    """Keep dynamo out of a function, and of all that it calls."""
    hidden: _F = torch.compiler.disable(function)
    return hidden


def is_tracing() -> bool:
    """Whether the running code is the compiler's, and not the program's."""
    return CompileContext.try_get() is not None


def inductor(mode: str | None, options: Mapping[str, Any]) -> Function:
    """The backend that `torch.compile` would use by default."""
    is_dynamic = not torch._dynamo.config.assume_static_by_default
    compiler: Function = torch._TorchCompileInductorWrapper(mode, dict(options), is_dynamic or None)
    return compiler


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
        with warnings.catch_warnings(), torch.compiler.set_stance("default"):
            warnings.simplefilter("ignore")
            yield functools.partial(torch.compile, backend=backend, dynamic=False, isolate_recompiles=True)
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


def example_size(size: Any) -> Any:
    """A symbolic number's value in the example, or 1 if it depends on data. This adds no guard."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    return size.node.pytype(1) if size.node.hint is None else size.node.hint


def break_reason(module: fx.GraphModule) -> str:
    return str(getattr(getattr(module, "compile_subgraph_reason", None), "reason", ""))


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
            tensor.layout is not torch.strided or not tensor.numel() or tensor.untyped_storage().nbytes() > 0
        )
    )


def is_seeding_backward(frame: FrameType | None) -> bool:
    """Whether `backward` or `autograd.grad` is making the gradient that it starts from."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "fxlint.")):
        if frame.f_code.co_name == "_make_grads":
            return True
        frame = frame.f_back
    return False


class BystanderMode(TorchDispatchMode):
    """A dispatch mode under which dynamo compiles exactly as it does without one."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """Leave the stack of modes for a while, unless another mode has been put on top."""
        if _get_current_dispatch_mode() is not self:
            yield
            return
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call,unused-ignore]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call,unused-ignore]
