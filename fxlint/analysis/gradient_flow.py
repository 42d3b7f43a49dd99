"""Which parts of the forward pass carry gradient, and which the gradient of the outputs reaches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fxlint.analysis import match
from fxlint.analysis.index_maps import reduced_axes
from fxlint.analysis.ir import Value
from fxlint.ops.traits import Trait

if TYPE_CHECKING:
    from torch import fx

    from fxlint.capture.core.graph import NodeInfo, Recording


class GradientFlow:
    """The gradient's paths, by node: `x` and `x.detach()` are one value, but only one carries gradient."""

    def __init__(self, recording: Recording, values: Mapping[fx.Node, Value]) -> None:
        self._recording, self._values = recording, values
        self.data = _Edges()
        """An edge for each argument whose values an op reads."""
        self.slopes = _Edges()
        """The edges along which a gradient other than 0 can flow back."""
        self.flat: list[fx.Node] = []
        """The ops that autograd differentiates, but whose slope is 0 everywhere."""
        for node, value in values.items():
            info = self.info(node)
            if info.phase != "forward":
                continue
            self.slopes.add(node, ())
            is_shape_only = value.model and value.model.shape_only and info.name != "getitem"
            read = [
                each for each in node.all_input_nodes if not is_shape_only or values.get(each) in value.inputs
            ]
            self.data.add(node, read)
            flowing = [each for each in info.gradient_inputs if each in read]
            is_float = value.dtype.is_float
            if flowing and is_float and (self._is_flat(node, value) or self._cancels(node)):
                self.flat.append(node)
                # A layer norm over one element still has a slope for its bias.
                others = flowing[1:] if value.name == "native_layer_norm" else []
                self.slopes.add(node, others)
            elif is_float:
                self.slopes.add(node, flowing)

    @staticmethod
    def info(node: fx.Node) -> NodeInfo:
        info: NodeInfo = node.meta["fxlint"]
        return info

    def _is_flat(self, node: fx.Node, value: Value) -> bool:
        info = self.info(node)
        if info.name == "getitem" or info.site.in_custom_function or info.decomposed_from:
            return False
        if info.leaves_autograd or value.has(Trait.STEP) or value.kwargs.get("rounding_mode"):
            return True
        if value.has(Trait.CLAMP):
            return value.fact.is_constant and not value.inputs[0].fact.is_constant
        if value.name == "native_layer_norm":
            return list(value.args[1]) == [1]
        if _adds_up_all_shares(value):
            return True
        later = self._recording.next_step
        if later and later.differences != self._recording.step.differences:
            return False  # A size of 1 may grow with the state.
        scores, reduction = _normalized_by(value) or (None, None)
        if scores is None or reduction is None or not (axes := reduced_axes(reduction)):
            return False
        # Attention over one key is only as short as the example is.
        return all(reduction.args[0].shape[axis] == 1 for axis in axes) and not _are_scores(scores)

    def _cancels(self, node: fx.Node) -> bool:
        """Whether the slopes of a sum add up to 0, as in `x + (x.round() - x)` without its `detach`."""
        if self.info(node).name not in ("add", "sub") or len(self.info(node).gradient_inputs) != 2:
            return False
        weights: Counter[fx.Node] = Counter()
        pending: list[tuple[Any, int, int]] = [(node, 1, match.NEAR)]
        while pending:
            term, sign, depth = pending.pop()
            info = self.info(term)
            if (
                depth
                and info.name in ("add", "sub")
                and not term.kwargs
                and self._values[term].shape == self._values[node].shape
            ):
                signs = (sign, sign if info.name == "add" else -sign)
                pending += [
                    (arg, s, depth - 1)
                    for arg, s in zip(term.args, signs, strict=False)
                    if arg in info.gradient_inputs
                ]
            elif term not in self.flat:
                weights[term] += sign
        # `x - x.detach()` has the same node on both sides, though only one side carries gradient.
        return bool(weights) and not any(weights.values())

    @cached_property
    def trainable(self) -> set[fx.Node]:
        return set(self._recording.gradients)

    @cached_property
    def carrying(self) -> set[fx.Node]:
        """The nodes that have a slope with respect to something trainable."""
        return _reachable(self.slopes.successors, self.trainable)

    @cached_property
    def receiving(self) -> set[fx.Node]:
        """The nodes with respect to which some output has a slope."""
        return _reachable(self.slopes.predecessors, self._recording.differentiable_outputs)

    @cached_property
    def feeding_differentiable_output(self) -> set[fx.Node]:
        return _reachable(self.data.predecessors, self._recording.differentiable_outputs)

    def is_chosen_by_trainable(self, node: fx.Node, depth: int = match.DEPTH) -> bool:
        """Whether an op's argument carries gradient, or is a test on a value that does."""
        if any(each in self._learning for each in self.info(node).gradient_inputs):
            return True
        tests = (each for each in self.data.predecessors[node] if self._is_test(self._values[each]))
        return bool(depth) and any(self.is_chosen_by_trainable(each, depth - 1) for each in tests)

    @staticmethod
    def _is_test(value: Value) -> bool:
        return value.dtype.kind == "bool" or (
            value.fact.proven.whole and (value.is_cast or value.is_movement)
        )

    @property
    def is_assumed(self) -> bool:
        """Whether nothing is marked as trainable, so that every float input was taken to be."""
        return not self._declared

    @cached_property
    def _declared(self) -> list[fx.Node]:
        """What the program itself says is trainable."""
        sources = ((node, self.info(node).source) for node in self._recording.gradients)
        return [node for node, source in sources if source and not source.gradient_is_assumed]

    @cached_property
    def _learning(self) -> set[fx.Node]:
        """The nodes with a slope that matters. Of inputs only assumed to need one, the first counts."""
        return _reachable(self.slopes.successors, self._declared or list(self._recording.gradients)[:1])

    @cached_property
    def cuts(self) -> list[fx.Node]:
        """The ops whose argument carries gradient and whose result does not, on the way to a loss."""
        outputs = self._recording.differentiable_outputs or self._lone_loss()
        feeding = _reachable(self.data.predecessors, outputs)
        flat = set(self.flat)

        def is_cut(node: fx.Node) -> bool:
            info, value = self.info(node), self._values[node]
            if (
                (info.has_many_results and node not in flat)
                or info.site.in_custom_function
                or info.decomposed_from
                or value.name == "nonzero"
            ):
                return False
            return (node in flat or not value.dtype.is_float) and any(
                each in self._learning for each in self._operands(node)
            )

        # A step whose slope is 0 tells more than the index that was chosen beside it.
        return sorted(
            (node for node in self.data.successors if node in feeding and is_cut(node)),
            key=lambda node: node not in flat,
        )

    def detached_loss_term(self) -> fx.Node | None:
        """The addition of a term that is made from learned tensors, all of them without their gradient."""
        cuts = [
            node
            for node in (self.data.successors if self._declared else ())
            if node not in self.carrying
            and not (self.info(node).gradient_inputs or self.info(node).site.in_custom_function)
            and self._values[node].dtype.is_float
            and any(
                each in self._learning and not self._values[each].is_weight
                for each in self.data.predecessors[node]
            )
        ]
        term = self.loss_term_behind(*cuts)
        # What is taken off a loss, such as a teacher's entropy, only moves its zero.
        if term is None or self.info(term).name != "add":
            return None
        # A shift that is taken off inside the other term and added back here is meant to have no slope.
        fixed = (each for each in self.data.predecessors[term] if each not in self.carrying)
        readers = {user for each in fixed for user in self.data.successors[each]} - {term}
        return term if readers.isdisjoint(self.carrying) else None

    def draws_without_slope(self) -> Iterator[fx.Node]:
        """Each normal draw around a learned mean that a layer then takes, where no log-density scores it."""
        for node in self.data.successors if self._declared else ():
            draw = self._values[node]
            if (
                draw.name != "normal"
                or draw.first is None
                or draw.first not in draw.inputs  # `x.normal_()` reads only the shape.
                or match.unmoved(draw.first).node not in self._learning
            ):
                continue
            readers = match.consumers([draw], lambda each: each.is_copy or each.has(Trait.JOIN))
            is_scored = any(
                each.name == "sub" and each.inputs[-1].origins & draw.first.origins for each in readers
            )
            if not is_scored and any(
                _is_layer(each) and each.node in self.receiving and each.node in self.carrying
                for each in readers
            ):
                yield node

    def _lone_loss(self) -> list[fx.Node]:
        """The output of a trained model that returns one float without gradient, and so has lost it."""
        outputs = self._recording.outputs
        value = self._values[outputs[0]] if len(outputs) == 1 else None
        has_weights = any(self._values[node].is_weight for node in self._declared)
        return outputs if value and value.dtype.is_float and not value.shape and has_weights else []

    def _operands(self, node: fx.Node) -> tuple[fx.Node, ...]:
        info = self.info(node)
        return (
            self.info(info.gradient_inputs[0]).gradient_inputs
            if info.name == "getitem"
            else info.gradient_inputs
        )

    def starved_by(self, cut: fx.Node) -> list[str]:
        """The names of the parameters behind a cut that get no gradient by any other way."""
        starved = [node for node in self._declared if node not in self.receiving]
        behind = _reachable(self.slopes.predecessors, self._operands(cut)) if starved else set()
        return [source.name for node in starved if node in behind and (source := self.info(node).source)]

    def loss_term_behind(self, *cuts: fx.Node) -> fx.Node | None:
        """Where a reduced value from a cut, which has no slope, joins the loss or is returned as one."""
        if any(self._values[user].name == "nonzero" for cut in cuts for user in self.data.successors[cut]):
            return None  # That is a finding of its own.
        pending = [(cut, self.info(cut).leaves_autograd or _reduces(self._values[cut])) for cut in cuts]
        seen = set()
        while pending:
            node, is_reduced = pending.pop()
            if (
                is_reduced
                and cuts[0] in self.flat
                and node in self._recording.differentiable_outputs
                and not self._values[node].shape
            ):
                return node
            user: fx.Node
            for user in self.data.successors[node]:
                step = self._values[user]
                if user in self.carrying:
                    if is_reduced and step.has(Trait.ADDITION) and self._is_summed_into_loss(user):
                        return user
                elif step.name != "nonzero" and (state := (user, is_reduced or _reduces(step))) not in seen:
                    seen.add(state)
                    pending.append(state)
        return None

    def _is_summed_into_loss(self, node: fx.Node) -> bool:
        value = self._values[node]
        if node in self._recording.differentiable_outputs:
            return not value.shape
        users = ((user, self._values[user]) for user in self.slopes.successors[node])
        return any(
            self._is_summed_into_loss(user)
            for user, step in users
            if step.is_cast or _adds_up(step) or match.linear_step(step)
        )


class _Edges:
    """A directed graph. Importing networkx for it would take longer than a small check does."""

    def __init__(self) -> None:
        self.predecessors: dict[fx.Node, dict[fx.Node, None]] = {}
        self.successors: dict[fx.Node, dict[fx.Node, None]] = {}

    def add(self, node: fx.Node, operands: Sequence[fx.Node]) -> None:
        for each in (node, *operands):
            self.predecessors.setdefault(each, {})
            self.successors.setdefault(each, {})
        for each in operands:
            self.predecessors[node][each] = self.successors[each][node] = None


def _reachable(neighbours: Mapping[fx.Node, Iterable[fx.Node]], starts: Iterable[fx.Node]) -> set[fx.Node]:
    found, pending = set(), [each for each in starts if each in neighbours]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours[node]
    return found


def _normalized_by(value: Value) -> tuple[Value, Value] | None:
    """For a softmax or `x / x.sum(axes)`: the argument, and the op that knows the axes."""
    if value.has(Trait.SOFTMAX) or value.name == "_log_softmax":
        return value.args[0], value
    total = match.divisor_of(value) if value.name == "div" else None
    total = total and match.unviewed(total)
    is_own = (
        total and total.name == "sum" and total.first is value.first and value.args[0].shape == value.shape
    )
    return (value.args[0], total) if total and is_own else None


def _adds_up_all_shares(value: Value) -> bool:
    """Whether this is the sum or mean of a softmax along its own axis, which is a constant."""
    shares = value.first if _adds_up(value) and not value.has(Trait.LOSS, Trait.CONTRACTION) else None
    return (
        shares is not None
        and shares.has(Trait.SOFTMAX)
        and bool(reduced_axes(shares))
        and reduced_axes(shares) <= reduced_axes(value)
    )


def _is_layer(value: Value) -> bool:
    return bool(value.model and value.model.factors) and any(each.is_weight for each in value.inputs)


def _reduces(value: Value) -> bool:
    return value.has(Trait.LOSS, Trait.ELEMENTWISE_LOSS) or _adds_up(value)


def _adds_up(value: Value) -> bool:
    return value.has(Trait.TOTAL) and value.has(Trait.REDUCTION)


def _are_scores(value: Value) -> bool:
    product = match.through(value, lambda each: each.is_pointwise or each.is_movement)
    return product.has(Trait.CONTRACTION) and len(product.shape) == 3 and len(value.shape) > 2
