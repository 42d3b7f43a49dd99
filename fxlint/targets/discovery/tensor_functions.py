"""Whether a function takes tensors, told from its annotations and from what it does with its arguments."""

from __future__ import annotations

import ast
import re

from fxlint.targets.discovery.names import Imports, dotted, expansions

_ONLY_TORCH = re.compile(
    r"(unsqueeze|clamp(_min|_max)?|permute|masked_fill|contiguous|softmax|log_softmax|logsumexp|sigmoid|relu"
    r"|scatter(_add|_reduce)?|index_(add|select)|gather|rsqrt|type_as|expand_as|view_as|new_(zeros|ones|full)"
    r"|detach|numel|topk|bmm|pow|sqrt|exp|log|log1p|log2|log10|acos|tanh|reciprocal|norm|float|long|half)_?"
)
_ALSO_NUMPY = re.compile(
    r"(sum|mean|std|var|prod|cumsum|cumprod|max|min|amax|amin|argmax|abs|clip|square|reshape|view|flatten"
    r"|transpose|squeeze|expand|repeat|chunk|unbind|size|dim|mul|div|add|sub|matmul|mm|t|clone|sin|cos)_?"
)
_WITHOUT_TENSORS = re.compile(
    r"torch\.((cuda|distributed|utils|optim|backends|jit|onnx|hub|export|fx|amp|random|_\w+)\b.*"
    r"|nn\.([A-Z]|init|utils|parallel).*|[A-Z]\w*|(is|set|get|use)_\w+|load|save|compile|device|[fi]info"
    r"|manual_seed|from_numpy|(as_)?tensor|zeros|ones|empty|full|eye|arange|linspace|rand(n|int|perm)?"
    r"|\w+_window|no_grad|autocast)"
)
_PLAIN_TYPES = re.compile(r"\b(int|float|str|bool|bytes|Path|ndarray|Module|Optimizer|DataLoader|Callable)\b")


def takes_tensors(function: ast.FunctionDef, imports: Imports) -> bool:
    if not _is_plain_function(function):
        return False
    if any(_is_annotated_tensor(each, imports) for each in _required(function)):
        return True
    has_torch = any(each.partition(".")[0] == "torch" for names in imports.values() for each in names)
    derived = _derived_from_arguments(function)
    return any(
        _works_on_tensors(node, derived, imports, has_torch)
        for node in ast.walk(function)
        if isinstance(node, ast.Call)
    )


def callees_given_arguments(function: ast.FunctionDef) -> tuple[str, ...]:
    derived = _derived_from_arguments(function) if _is_plain_function(function) else set()
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call) and node.args)
    names = (dotted(call.func) for call in calls if _is_derived(call.args[0], derived))
    return tuple(dict.fromkeys(filter(None, names)))


def _is_plain_function(function: ast.FunctionDef) -> bool:
    """Calling a generator computes nothing."""
    return not any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function))


def _required(function: ast.FunctionDef) -> list[ast.arg]:
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return [
        *positional[: len(positional) - len(arguments.defaults)],
        *(each for each, default in keywords if default is None),
        *filter(None, [arguments.vararg]),
    ]


def _is_annotated_tensor(argument: ast.arg, imports: Imports) -> bool:
    text = ast.unparse(argument.annotation) if argument.annotation else ""
    if re.search(r"\b(Callable|[Tt]ype)\[", text):
        return False
    names = re.findall(r"[\w.]*Tensor\b", text)
    return any(not each.startswith("tensorflow") for name in names for each in expansions(name, imports))


def _derived_from_arguments(function: ast.FunctionDef) -> set[str]:
    """The arguments that may be tensors, and the variables that are computed from them."""
    derived = {
        each.arg
        for each in _required(function)
        if not (each.annotation and _PLAIN_TYPES.search(ast.unparse(each.annotation)))
    }
    assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign)]
    for node in sorted(assignments, key=lambda node: node.lineno):
        if _is_derived(node.value, derived):
            targets = (each for target in node.targets for each in getattr(target, "elts", [target]))
            derived |= {each.id for each in targets if isinstance(each, ast.Name)}
    return derived


def _is_derived(node: ast.AST, derived: set[str]) -> bool:
    """Whether it is one of these, or arithmetic, indexing or a tensor method applied to one."""
    match node:
        case ast.Name(id=name):
            return name in derived
        case ast.Call(func=ast.Attribute(value=owner, attr=method)):
            is_tensor_method = _ONLY_TORCH.fullmatch(method) or _ALSO_NUMPY.fullmatch(method)
            return bool(is_tensor_method) and _is_derived(owner, derived)
        case ast.Subscript(value=owner) | ast.Starred(value=owner):
            return _is_derived(owner, derived)
        case ast.Attribute(value=owner, attr=attribute):
            return attribute in ("T", "mT", "real", "imag") and _is_derived(owner, derived)
        case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.List() | ast.Tuple():
            return any(_is_derived(each, derived) for each in ast.iter_child_nodes(node))
    return False


def _works_on_tensors(call: ast.Call, derived: set[str], imports: Imports, has_torch: bool) -> bool:
    for name in expansions(dotted(call.func) or "", imports):
        if name.startswith(("torch.", "einops.")) and not _WITHOUT_TENSORS.fullmatch(name):
            return any(_is_derived(each, derived) for each in call.args[:3])
    if not isinstance(call.func, ast.Attribute) or not _is_derived(call.func.value, derived):
        return False
    keywords = {each.arg for each in call.keywords}
    if _ALSO_NUMPY.fullmatch(call.func.attr) and not keywords & {"axis", "keepdims"}:
        return has_torch or bool(keywords & {"dim", "keepdim"})
    # A logger has `log` too, and takes a message.
    is_logging = call.func.attr == "log" and bool(call.args)
    return _ONLY_TORCH.fullmatch(call.func.attr) is not None and not is_logging
