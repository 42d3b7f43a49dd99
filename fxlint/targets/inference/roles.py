"""What an input's name says about it."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from enum import Enum

from fxlint.targets.inference.guess import B, C, D, E, N, S, Shape, T, V, W
from fxlint.targets.specs import SizeSpec, Spec, TensorSpec, ValueSpec


class Role(Enum):
    """Each value is a pattern for the name in snake case. The first that matches decides."""

    OPTION = (
        r"training|train|causal|verbose|normali[sz]e|(use|return|output|need|do|with)_.*|is_(train.*|causal)"
    )
    COUNT = r"n|k|(num|n)_.*|.*_(size|count)|size|(max_)?seq_?len|dim|height|width|epoch|(batch|layer)_idx"
    EPSILON = r"eps(ilon)?"
    FACTOR = r"temp(erature)?|tau|margin|thresh(old)?|lam(bda|b)?_?|lr"
    EDGES = r".*edge_?(index|indices|idx|list)|edges"
    EDGE_FEATURES = r"edge_?(attrs?|feat(ure)?s?)"
    EDGE_WEIGHTS = r"edge_?weights?"
    EDGE_TYPES = r"edge_?types?"
    ENDPOINTS = r"rows?|cols?|senders|receivers"
    ADJACENCY = r"adj(acency)?(_.*)?"
    MASK = r"(.*_)?(masks?|valid|visible|excluded|keep|dones?|padding)(_.*)?|(is|has)_.*"
    LENGTHS = r"(.*_)?(len|lens|lengths?|seqlens)"
    TOKENS = r"(.*_)?(ids|tokens?)|idx|text|words|sentences?|captions?"
    INDEX = r"(.*_)?(id|idx|index|indices|indexes|inds?)|users?|items?|slots?"
    LABELS = r"(.*_)?(labels?|class(es)?|tags?)|labels?_(?!smooth|weight).*"
    TARGET = r"(.*_)?(targets?|truth|gt)|y|y_true|actions?"
    TIME = r"t|ts|times?|(time_?)?steps?"
    PROBABILITY = r"(?!(.*_)?log)(.*_)?(probs?|probas?|probabilit(y|ies)|conf(idence)?|progress)"
    POSITIVE = r"(?!(.*_)?log)(.*_)?(sigmas?|stds?|var|variance|scales?|weights?|counts|rates?|depths?)"
    BOXES = r"(.*_)?b?box(es)?\d?"
    POINTS = r"(.*_)?(points|pts|xyz|coords|pos)"
    IMAGE = r"(.*_)?(images?|imgs?|photos?|pixel_values|fmap|feature_maps?)(_?\w)?"
    VOLUME = r"(.*_)?(videos?|volumes?|voxels)"
    SOUND = r"(.*_)?(audio|wavs?|waveforms?)|input_values"
    OTHER = r".*"


MAY_BE_FLOAT = (Role.LABELS, Role.TARGET, Role.TIME)
"""These are integers only if the model treats them so."""

_SHAPES: tuple[Shape, ...] = (
    (B, D), (B, T, D), (B, C, S, S), (B,), (B, C, T), (B, T), (B, C, V, V, V), (B, T, T), (T, B, D), (),
)  # fmt: skip
_INDEX_SHAPES: tuple[Shape, ...] = ((B,), (B, T), (B, S, S), (B, 1), (2, B), ())
_MASK_SHAPES: tuple[Shape, ...] = (
    (B, T), (T, T), (B, T, T), (B, 1, T, T), (B,), (B, 1, S, S), (B, S, S), (B, D), (B, T, 1),
)  # fmt: skip


def word_of(name: str) -> str:
    """The last word in an input's name, in snake case: `edge_index` for `graph['edgeIndex'][0]`."""
    word = re.findall(r"[^\W\d]\w*", name)[-1]
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", word).lower().strip("_")


def role_of(word: str) -> Role:
    return next(role for role in Role if re.fullmatch(role.value, word))


def is_graph(words: Collection[str]) -> bool:
    return any(role_of(word) in (Role.EDGES, Role.ADJACENCY) for word in words)


def forms_of(name: str, word: str, dtype: str, *, in_graph: bool) -> list[Spec]:
    """What an input may be, the likeliest first. `dtype` is the model's float dtype."""

    def floats(*shapes: Shape, low: float | None = None, high: float | None = None) -> list[Spec]:
        return [TensorSpec(name, dtype, _per_node(shape, in_graph), low, high) for shape in shapes]

    def integers(*shapes: Shape) -> list[Spec]:
        # With no range, the analysis takes it from the table that the input indexes.
        return [TensorSpec(name, "int64", _per_node(shape, in_graph)) for shape in shapes]

    anything = [*floats(*_SHAPES), *integers((B, T), (B,))]
    if in_graph and word == "batch":
        return integers((N,))
    match role_of(word):
        case Role.OPTION:
            return [ValueSpec(name, word.startswith("train"))]
        case Role.COUNT:
            return [SizeSpec(name, _counted(word, in_graph)), ValueSpec(name, 1), *anything]
        case Role.EPSILON:
            return [ValueSpec(name, 1e-5), *anything]
        case Role.FACTOR:
            return [ValueSpec(name, 0.5), *anything]
        case Role.EDGES:
            return [*(TensorSpec(name, "int64", shape, 0, N - 1) for shape in ((2, E), (E, 2))), *anything]
        case Role.EDGE_FEATURES:
            return [*floats((E, D)), *floats((E,), low=0, high=1), *anything]
        case Role.EDGE_WEIGHTS:
            return floats((E,), (E, 1), low=0, high=1)
        case Role.EDGE_TYPES:
            return integers((E,))
        case Role.ENDPOINTS:
            return [*integers((E,), (B,)), *anything]
        case Role.ADJACENCY:
            return floats((B, B), (B, T, T), (T, T), low=0, high=1)
        case Role.MASK:
            return [TensorSpec(name, "bool", _per_node(shape, in_graph)) for shape in _MASK_SHAPES]
        case Role.LENGTHS:
            return [TensorSpec(name, "int64", (B,), 1, T), SizeSpec(name, T)]
        case Role.TOKENS:
            return [*integers((B, T), (B,), (T, B)), *anything]
        case Role.INDEX | Role.LABELS | Role.TARGET:
            return [*integers(*_INDEX_SHAPES), *anything]
        case Role.TIME:
            return [*integers((B,)), *floats((B,), (B, 1), (), low=0, high=1), ValueSpec(name, 1), *anything]
        case Role.PROBABILITY:
            return floats(*_SHAPES, low=0, high=1)
        case Role.POSITIVE:
            return floats(*_SHAPES, low=0.001, high=1)
        case Role.BOXES:
            return floats((B, 4), (B, T, 4), (B, 5), *_SHAPES, low=0, high=1)
        case Role.POINTS:
            return [*floats((B, C), (B, T, C)), *anything]
        case Role.IMAGE:
            return [*floats((B, C, S, S)), *anything]
        case Role.SOUND:
            return [*floats((B, W), (B, 1, W)), *anything]
        case Role.VOLUME:
            return [*floats((B, C, V, V, V), (B, T, C, S, S)), *anything]
    return [*anything, SizeSpec(name, T)]


def as_float(spec: TensorSpec, word: str, dtype: str) -> TensorSpec:
    """The same input in a float dtype. Masks, labels and times then lie in [0, 1]."""
    if role_of(word) in (Role.MASK, Role.LABELS, Role.TARGET, Role.TIME) or spec.dtype == "bool":
        return replace(spec, dtype=dtype, low=0, high=1)
    return replace(spec, dtype=dtype, low=None, high=None)


def as_integer(spec: TensorSpec, word: str) -> TensorSpec:
    if role_of(word) is Role.MASK or spec.dtype == "bool":
        return replace(spec, dtype="int64", low=0, high=1, grad=False)
    return replace(spec, dtype="int64", low=None, high=None, grad=False)


def as_bool(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(spec.name, "bool", spec.shape)


def _per_node(shape: Shape, in_graph: bool) -> Shape:
    return tuple(N if in_graph and axis == B else axis for axis in shape)


def _counted(word: str, in_graph: bool) -> int:
    if word.endswith("_idx") or word == "epoch":
        return 0
    sizes = {"batch": B, "graphs": B, "edges": E, "nodes": N, "height": S, "width": S, "dim": 1, "k": 2}
    count: int = next((sizes[part] for part in word.split("_") if part in sizes), N if in_graph else T)
    return count
