"""The source of the test for one witness."""

from __future__ import annotations

import keyword
import re
import textwrap
from collections.abc import Iterator
from enum import IntEnum
from types import MethodType
from typing import Any

import torch

from fxlint.capture.core.program import Construction
from fxlint.config import Options
from fxlint.witness.replay.assertions import assertions_for
from fxlint.witness.replay.values import UNPACK, Values
from fxlint.witness.result import Witness
from fxlint.witness.suspects import Sign
from fxlint.witness.trial import dense, with_inputs

_RESERVED = {"code", "model", "weights", "leaves", "outputs", "output", "torch", "name", "leaf", "roots"}
_IMPORTS = {
    "base64.": "import base64",
    "contextlib.": "import contextlib",
    "copy.deepcopy": "import copy",
    "dataclasses.": "import dataclasses",
    "io.BytesIO": "import io",
    "zlib.": "import zlib",
    "TorchDispatchMode": "from torch.utils._python_dispatch import TorchDispatchMode",
    "tree_map_only": "from torch.utils._pytree import tree_map_only",
}
_REJECTING = """\
try:
{}
except AssertionError:
    return  # To reject this input is a repair too."""
_STALE = '''\
@contextlib.contextmanager
def stale_memory():
    """Fresh memory holds NaN, as it may on any day."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
'''


class Detail(IntEnum):
    """How much of the failing run the test spells out. The least that still fails is taken."""

    LIKE_THE_EXAMPLE = 0
    INPUTS = 1
    INPUTS_AND_WEIGHTS = 2


class Script:
    """All of the file but its docstring and the lines that import the user's module as `code`."""

    def __init__(self, witness: Witness, made: Construction, options: Options, detail: Detail) -> None:
        self._witness, self._runner, self._made = witness, witness.runner, made
        self._options, self._detail, self._values = options, detail, Values(made.module)
        function = self._runner.program.function
        is_module = isinstance(getattr(function, "__self__", function), torch.nn.Module)
        self._is_owner = is_module and (made.args is not None or isinstance(made.found, torch.nn.Module))
        """Whether the test has a module of its own, and not a function that uses the file's."""
        self._variables: dict[str, str] = {}
        for name in self._runner.inputs:
            self._variables[name] = _identifier(name, {*_RESERVED, *self._variables.values()})
        self.name = f"test_{witness.finding.rule.replace('-', '_')}"
        self.body = self._body()
        needed = [line for word, line in _IMPORTS.items() if word in self.body.partition('= """\n')[0]]
        self.standard_imports = sorted(line for line in needed if "torch" not in line)
        self.torch_imports = ["import torch", *(line for line in needed if "torch" in line)]

    def _body(self) -> str:
        symptom, options = self._witness.symptom, self._options
        example = self._runner.run({}).outputs.values()
        has_mask = symptom.held != "-inf" and any(
            bool(dense(each).isneginf().any()) for each in example if each.is_floating_point()
        )
        tensors = (*self._runner.weights.values(), *self._runner.inputs.values())
        is_narrow = options.autocast == "float16" or any(each.dtype is torch.float16 for each in tensors)
        helpers, around, checks = assertions_for(symptom, has_mask, is_narrow)
        lines = [*self._model(), "", *self._inputs(), *self._changes(), ""]
        call = self._call(lines)
        contexts = [f'torch.autocast("cpu", torch.{options.autocast})'] * bool(options.autocast)
        contexts += filter(None, [around])
        running = f"outputs = tensors_in({call})"
        if contexts:
            running = f"with {', '.join(contexts)}:\n    {running}"
        if not isinstance(self._runner.run(self._witness.changed).error, AssertionError):
            running = _REJECTING.format(textwrap.indent(running, "    "))
        lines += [f"torch.manual_seed({self._witness.runner.seed})", running, checks.rstrip()]
        is_stale = symptom.sign is Sign.STALE_MEMORY
        test = (
            "@stale_memory()\n" * is_stale
            + f"def {self.name}():\n"
            + textwrap.indent("\n".join(lines), "    ")
            + "\n"
        )
        values = self._values
        unpack = [UNPACK.format(is_plain=values.is_plain)] * bool(values.constants)
        return "\n\n".join([*[_STALE] * is_stale, test, helpers, *unpack, *values.constants])

    def _model(self) -> Iterator[str]:
        made, function = self._made, self._runner.program.function
        source = f"code.{made.name}"
        if made.args is not None:
            source += f"({self._values.arguments(made.args, made.kwargs, {})}){'[0]' * made.returns_inputs}"
        elif isinstance(made.found, torch.nn.Module):
            source = f"copy.deepcopy({source})"
        yield "torch.manual_seed(0)"
        if self._is_owner:
            source += (
                f".to(torch.{self._options.dtype})" * bool(self._options.dtype)
                + ".eval()" * self._options.eval
            )
        yield f"model = {source}"
        if self._is_owner:
            if self._detail is Detail.INPUTS_AND_WEIGHTS:
                owner: Any = getattr(function, "__self__", function)
                yield f"model.load_state_dict({self._values.packed(dict(owner.state_dict()))}, strict=False)"
            yield "leaves = dict(model.named_parameters())"
        else:
            roots = dict.fromkeys(name.partition(".")[0] for name in self._runner.weights)
            parts = (f'**dict(code.{root}.named_parameters("{root}"))' for root in roots)
            yield f"leaves = {{{', '.join(parts)}}}"

    def _inputs(self) -> Iterator[str]:
        witness = self._witness
        for name, example in self._runner.inputs.items():
            if witness.edits is None and name in witness.changed:
                source = self._values.exactly(witness.changed[name])
            else:
                is_alike = self._detail is Detail.LIKE_THE_EXAMPLE
                source = (self._values.alike if is_alike else self._values.exactly)(example)
            yield f"{self._variables[name]} = {source}"

    def _changes(self) -> Iterator[str]:
        def written(name: str) -> str:
            return self._variables.get(name) or f"leaves[{name!r}].data"

        witness = self._witness
        for edit in witness.edits or ():
            yield edit.code.format(*map(written, edit.names))
        for name, tensor in witness.changed.items() if witness.edits is None else ():
            if name not in self._variables:
                yield f"{written(name)}.copy_({self._values.exactly(tensor)})"

    def _call(self, lines: list[str]) -> str:
        """The call of the model. What must come before it is added to `lines`."""
        program, values = self._runner.program, self._values
        variables = {}
        for name, tensor in self._runner.inputs.items():
            variables[id(tensor)] = variable = self._variables[name]
            if name in self._runner.differentiated:
                lines.append(f"leaves[{name!r}] = {variable}.requires_grad_()")
                variables[id(tensor)] = f"{variable}.clone()"  # The model may write to it.
        # An object without a spelling is packed whole, and so must hold the failing values already.
        changed = with_inputs(program, self._witness.changed)
        pairs = zip(
            [*program.args, *program.kwargs.values()], [*changed.args, *changed.kwargs.values()], strict=True
        )
        sources = [
            values.source(original if values.can_spell(original) else failing, variables)
            for original, failing in pairs
        ]
        names = [""] * len(program.args) + [f"{name}=" for name in program.kwargs]
        is_method = isinstance(program.function, MethodType) and self._is_owner
        method = f".{program.function.__name__}" if is_method else ""
        return (
            f"model{method}({', '.join(name + source for name, source in zip(names, sources, strict=True))})"
        )


def _identifier(path: str, taken: set[str]) -> str:
    name = re.sub(r"\W+", "_", path).strip("_") or "x"
    while name in taken or keyword.iskeyword(name) or not name.isidentifier():
        name = f"{name}_" if name.isidentifier() else f"x{name}"
    return name
