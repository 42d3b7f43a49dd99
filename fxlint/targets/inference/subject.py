"""The model whose inputs are being inferred, and the first guess at them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fxlint.config import FLOAT_DTYPES
from fxlint.sandbox.structure import modules_of, tensors_in
from fxlint.targets.example_values import device_of, example_value
from fxlint.targets.inference import conventions, type_hints
from fxlint.targets.inference.guess import FEATURES, B, D, E, Guess, N, S, T
from fxlint.targets.inference.roles import Role, forms_of, is_graph, role_of, word_of
from fxlint.targets.inference.usage import read_usage
from fxlint.targets.paths import Accessor, root_of
from fxlint.targets.signatures import Call, Parameters
from fxlint.targets.specs import Spec, TensorSpec, ValueSpec, sizes_in

_SEQUENCE_LAYERS = (nn.MultiheadAttention, nn.RNNBase)
_OFTEN_OPTIONAL = (Role.MASK, Role.LABELS, Role.TARGET, Role.LENGTHS, Role.POSITIVE, Role.EDGE_WEIGHTS)
_SIZES_BY_INITIAL = {"b": B, "s": T, "t": T, "l": T, "p": T, "n": N, "h": S, "w": S}


class Subject:
    def __init__(self, function: Callable[..., Any], known: Call, partial: Collection[str]) -> None:
        """`known` has the arguments that were given."""
        self.function, self.known, self.partial = function, known, set(partial)
        self.parameters = Parameters(function)
        self.given = self.parameters.by_name(known)
        self.given_tensors = [tensor for _, tensor in tensors_in([known.args, known.kwargs])]
        self._model = getattr(function, "__self__", function)
        self._modules = list(modules_of(function).values())
        self._usage = read_usage(function)
        self.float_dtype = self._float_dtype()
        self._words = {
            f"{name}{step}": word_of(f"x.{word}")
            for name, parts in self._usage.parts.items()
            for step, word in parts.items()
            if name in self.parameters.named and word.strip("_")
        }
        self._in_graph = is_graph([*map(word_of, self.parameters.required), *self._words.values()])

        self._takes_sequences = not self._in_graph and (
            any(isinstance(module, _SEQUENCE_LAYERS) for module in self._modules)
            or any(role_of(word_of(name)) in (Role.MASK, Role.LENGTHS) for name in self.parameters.required)
        )

    def word(self, name: str) -> str:
        return self._words.get(name) or word_of(name)

    def name_items(self, name: str, words: Sequence[str]) -> list[str]:
        """Learn the word for each item of a sequence, and return the items' names."""
        named = {f"{name}[{position}]": word_of(word) for position, word in enumerate(words)}
        self._words |= named
        return list(named)

    def made_up(self, spec: Spec) -> Any:
        return example_value(spec, {}, device=device_of(self.function))

    def forms(self, name: str) -> list[Spec]:
        """What an input may be, the likeliest first. Empty if it is nothing that can be made up."""
        return self._forms(name, self.parameters.alternatives(name))

    def first_specs(self, name: str) -> list[Spec]:
        """The likeliest form of a parameter, or of each of its parts."""
        if name in self._usage.objects:
            return []
        hints = self.parameters.alternatives(name)
        is_tensor = any(hint is torch.Tensor or hasattr(hint, "dim_str") for hint in hints)
        parts: dict[Accessor, tuple[Any, ...]] = {}
        if not is_tensor:
            parts = dict.fromkeys(self._usage.parts.get(name, ()), ())
            if hints and (items := type_hints.items_of(hints[0])):
                steps = parts or map(Accessor, range(len(items)))
                parts = {step: (item,) for step, item in zip(steps, itertools.cycle(items), strict=False)}
        if not parts:
            return self.forms(name)[:1]
        return [spec for step, hint in parts.items() for spec in self._forms(f"{name}{step}", hint)[:1]]

    def unfilled(self, guess: Guess) -> list[str]:
        """The parameters that neither the user nor the guess fills."""
        filled = {*self.given, *map(root_of, guess.specs)}
        return [name for name in self.parameters.named if name not in filled]

    def first_guess(self) -> Guess:
        parameters = self.parameters
        guess = conventions.with_stated_sizes(Guess(), self._model)
        declared = conventions.declared_inputs(self.function, parameters, self.float_dtype)
        guess = guess.with_specs(*(spec for spec in declared if root_of(spec.name) not in self.given))
        shapes = [(tuple(tensor.shape), tensor.is_floating_point()) for tensor in self.given_tensors]
        shapes += [(guess.shape_of(spec), "float" in spec.dtype) for spec in guess.tensors()]
        if first := next((each for each in shapes if each[0] and all(each[0])), None):
            guess = self._with_sizes_of(guess, *first)
        wanted = list(parameters.required)
        if not (wanted or self.given or self.known.args or guess.specs):
            main = conventions.main_input(self._model, parameters) or f"{parameters.rest}[0]"
            wanted = [main] if parameters.positional or parameters.rest else []
        for name in wanted:
            if name not in parameters.named or name in self.unfilled(guess):
                guess = self.with_parameter(guess, name)
        return guess

    def with_parameter(self, guess: Guess, name: str) -> Guess:
        specs = self.first_specs(name)
        guess = guess.with_specs(*specs)
        if any(hasattr(hint, "dim_str") for hint in self.parameters.alternatives(name)):
            guess = replace(guess, annotated=guess.annotated | {name})
        for size in (size for spec in specs for size in sizes_in(spec) if size not in guess.sizes):
            guess = replace(guess, sizes={**guess.sizes, size: self._first_length(size, guess)})
        return guess

    def _forms(self, name: str, hints: Collection[Any]) -> list[Spec]:
        forms = forms_of(name, self.word(name), self.float_dtype, in_graph=self._in_graph)
        for hint in hints:
            if spec := type_hints.shaped(name, hint, self.float_dtype):
                # The name still says what the values are.
                like = next((f for f in forms if isinstance(f, TensorSpec) and f.dtype == spec.dtype), spec)
                is_numeric = not sizes_in(replace(like, shape=()))
                return [replace(like, shape=spec.shape) if is_numeric else spec]
        if torch.Tensor in hints and float in hints and name not in self.parameters.positional[:1]:
            # A setting such as `eps: float | Tensor` is a number as a rule, and as a tensor could be 0.
            forms = [ValueSpec(name, 1e-5 if role_of(self.word(name)) is Role.EPSILON else 0.5), *forms]
        elif torch.Tensor in hints:
            tensors: list[Spec] = [form for form in forms if isinstance(form, TensorSpec)]
            forms = tensors or forms_of(name, "x", self.float_dtype, in_graph=self._in_graph)
        else:
            for hint in hints:
                if (values := type_hints.plain_values(name, hint)) is not None:
                    return [*(form for form in forms[:1] if _is_a(form, hint)), *values]
        return [*self._evident(name, forms[0]), *forms]

    def _evident(self, name: str, usual: Spec) -> Iterator[Spec]:
        if name in self._usage.shapes:
            like = usual if isinstance(usual, TensorSpec) else TensorSpec(name, self.float_dtype, ())
            shape = self._usage.shapes[name]
            yield replace(like, shape=(B, T) if shape == (B, D) and "float" not in like.dtype else shape)
        elif self._takes_sequences and role_of(self.word(name)) is Role.OTHER:
            yield TensorSpec(name, self.float_dtype, (B, T, D))

    def _with_sizes_of(self, guess: Guess, shape: tuple[int, ...], is_float: bool) -> Guess:
        """Let the other inputs agree with one that is known."""
        if self._in_graph:
            lengths = {N: shape[0]} if is_float else {E: max(shape)}
        elif len(shape) >= 4:
            lengths = {B: shape[0], S: shape[-1]}
        else:
            lengths = dict(zip(FEATURES[len(shape)] if is_float else (B, T), shape, strict=False))
        for symbol, length in lengths.items():
            guess = guess.resized(symbol, length, settle=True)
        return guess

    def _first_length(self, size: str, guess: Guess) -> int:
        """A length for an axis that an annotation names."""
        holders = [self._model, *(getattr(self._model, name, None) for name in ("config", "cfg"))]
        if length := conventions.stated_size(holders, (size,)):
            return length
        is_count = size.lower().startswith(("n_", "num", "head", "hid"))
        return guess.length(D if is_count else _SIZES_BY_INITIAL.get(size[0].lower(), D))

    def _float_dtype(self) -> str:
        weights = (
            weight for module in self._modules for weight in torch.nn.Module.parameters(module, recurse=False)
        )
        dtypes = (str(each.dtype).removeprefix("torch.") for each in (*weights, *self.given_tensors))
        return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), "float32")


def _is_a(form: Spec, hint: Any) -> bool:
    if isinstance(form, ValueSpec):
        return type(form.value) is hint
    return hint is int and not isinstance(form, TensorSpec)


def optional_tensors(parameters: Parameters, given: Collection[str]) -> list[tuple[str, ...]]:
    """The sets of optional arguments, such as `mask` and `targets`, that are worth a second check."""
    unset = [name for name, each in parameters.named.items() if each.default is None and name not in given]
    annotated = [name for name in unset if torch.Tensor in parameters.alternatives(name)]
    usual = [
        name
        for name in unset
        if role_of(word_of(name)) in _OFTEN_OPTIONAL
        and (name in annotated or not parameters.alternatives(name))
    ]
    sets = [[name for name in unset if name in (*usual, *annotated)], usual, *([name] for name in usual[:3])]
    return list(dict.fromkeys(map(tuple, filter(None, sets))))
