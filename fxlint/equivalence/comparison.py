"""The steps of a comparison, from two programs to its result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from fxlint.capture.core.program import Program
from fxlint.config import Options
from fxlint.equivalence.blame import accuracy_of
from fxlint.equivalence.data import Difference
from fxlint.equivalence.edges import Edges, try_edges
from fxlint.equivalence.outputs import largest_error, paired
from fxlint.equivalence.result import Comparison
from fxlint.equivalence.running import Case, Run, as_leaves
from fxlint.equivalence.sampling import Sampler, unlike_their_start
from fxlint.equivalence.shadow_memory import is_float
from fxlint.equivalence.sharing import Pair, make_pair
from fxlint.equivalence.tolerance import Observations
from fxlint.equivalence.verdict import Verdict, allowances, gaps_in, judge, remarks
from fxlint.errors import TargetError
from fxlint.finding import Unchecked
from fxlint.source.sites import raised_at
from fxlint.targets.request import Dialect
from fxlint.targets.signatures import Call, Parameters
from fxlint.witness.trial import with_inputs

_FRESH_VERDICTS = 2
# The fewest, the most, and the work to spend on them in between.
_SEEDS = 8, 100, 1.6e8
_EDGE_INPUTS = 6, 48, 4e7
_MOST_DIFFERENCES = 3
_STRAYING_TOGETHER = 16


@dataclass(frozen=True)
class Request:
    names: tuple[str, str]
    options: Options
    dialect: Dialect
    share_weights: bool = True
    edges: bool = True

    def spelled(self, flag: str, argument: str) -> str:
        return argument if self.dialect is Dialect.PYTHON else flag


def compare_programs(first: Program, second: Program, request: Request) -> Comparison:
    """Both get the first one's inputs. Raises `TargetError` if there can be no answer."""
    first = with_inputs(first, as_leaves(first))
    keywords = _keywords(first, second)
    kwargs = {keywords.get(name, name): value for name, value in first.kwargs.items()}
    Parameters(second.function).check(Call(first.args, kwargs), f"the input of `{request.names[0]}`")
    pair = make_pair(
        (first, replace(first, function=second.function, kwargs=kwargs)),
        request.names,
        request.options,
        share=request.share_weights,
        opt_out=request.spelled("--no-share-weights", "share_weights=False"),
    )
    pair.sides[1].keywords = keywords
    assumed = [f"assumed {each}" for each in dict.fromkeys((*first.assumed, *second.assumed))]
    return replace(
        _Comparing(pair, request, Sampler(pair.example), assumed).result(), inferred=first.inferred
    )


def _keywords(first: Program, second: Program) -> dict[str, str]:
    """A keyword that the second lacks goes to its parameter in the same position, if that one is its own."""
    own, other = Parameters(first.function), Parameters(second.function)
    return {
        name: renamed
        for name, renamed in zip(own.positional, other.positional, strict=False)
        if name in first.kwargs and name not in other.named and renamed not in own.named
    }


@dataclass
class _Comparing:
    pair: Pair
    request: Request
    sampler: Sampler
    notes: list[str] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    shuffling: bool = True

    def result(self) -> Comparison:
        sides, example = self.pair.sides, Case(self.pair.example)
        verdict, real = self._on_example(example)
        measured = [
            accuracy_of(side, example, *runs) for side, *runs in zip(sides, real, verdict.runs, strict=True)
        ]
        verdicts = [verdict, *(() if verdict.differences else self._on_fresh_inputs())]
        differences, warnings = self._sorted(verdicts)
        if not differences:
            differences = self._from_kernels([each for _, each in measured if each], verdict, _gap(*real))
        nearest = max(verdicts, key=lambda each: each.gap / (each.threshold or 1))
        result = Comparison(
            accuracy=(measured[0][0], measured[1][0]),
            gap=_gap(*real),
            reference_gap=nearest.gap if nearest.threshold else None,
            threshold=nearest.threshold or None,
            gradients=len(verdict.runs[0].gradients.keys() & verdict.runs[1].gradients.keys()),
        )
        edges = Edges()
        if not differences:
            self.notes += allowances(nearest)
            result = self._with_tolerances(result, real, verdict)
            if self.request.edges:
                edges = try_edges(
                    sides, self.pair.example, self.sampler.continuous, _affordable(verdict, *_EDGE_INPUTS)
                )
            if edges.differences:
                flag = self.request.spelled("--no-edges", "edges=False")
                self.notes.append(f"if no such input can occur, pass {flag}, or declare a range")
        elif self.pair.hint:
            self.notes.append(self.pair.hint)
        differences, warnings = differences + edges.differences, _distinct(warnings + edges.warnings)
        if self.request.options.strict:
            differences, warnings = differences + warnings, []
        if len(differences) > _MOST_DIFFERENCES:
            self.notes.append(f"{len(differences) - _MOST_DIFFERENCES} more differences are not shown")
        return replace(
            result,
            differences=tuple(differences[:_MOST_DIFFERENCES]),
            warnings=tuple(warnings),
            edge_inputs=edges.tried,
            notes=(*self.pair.notes, *remarks(verdict, self.request.names), *self.notes),
            unchecked=tuple(
                dict.fromkeys([*gaps_in(verdict, self.request.names), *self.unchecked, *edges.unchecked])
            ),
        )

    def _on_example(self, example: Case) -> tuple[Verdict, list[Run]]:
        first, second = sides = self.pair.sides
        # The references go first, since they see what the programs write to.
        verdict = judge(sides, example)
        paths = [tuple(run.outputs) for run in verdict.runs]
        if paths[0] != paths[1] and set(paths[0]) == set(paths[1]):
            second.order = paths[0]
            verdict = judge(sides, example)
        real = [side.as_written(example, gradients=True) for side in (first, second)]
        for side, run, reference in zip(sides, real, verdict.runs, strict=True):
            if error := run.error or reference.error:
                where = "on the example" if run.error else "in float64, though not as written"
                message = f"`{side.name}` raised {type(error).__name__} {where}: {error}"
                raise TargetError(message, raised_at(error.__traceback__)) from error
        if verdict.differences and verdict.draws_differ:
            self._refuse_randomness(verdict, "the two do not draw the same random numbers")
        outputs = [each for run in verdict.runs for each in run.outputs.values()]
        if not verdict.differences and not any(bool(each.isfinite().any()) for each in outputs):
            what = "no finite value" if any(each.numel() for each in outputs) else "no values"
            raise TargetError(f"both give {what} on the example, so there is nothing to compare")
        return verdict, real

    def _from_kernels(
        self, unexplained: list[Difference], verdict: Verdict, gap: float | None
    ) -> list[Difference]:
        """A program that strays from its reference differs from the other, unless that strays with it."""
        if gap is not None and all(gap < (each.size or 0) / _STRAYING_TOGETHER for each in unexplained):
            self.unchecked += [Unchecked("op", f"a fast path: {each.message}") for each in unexplained]
            return []
        if unexplained:
            self._refuse_randomness(verdict, "a kernel draws other random numbers than its ops do")
        return unexplained

    def _refuse_randomness(self, verdict: Verdict, problem: str) -> None:
        if draws := [location for run in verdict.runs for _, location in run.trace.draws]:
            flag = self.request.spelled("--eval", "eval=True")
            advice = "" if self.request.options.eval else f"{flag} turns a module's dropout off; otherwise "
            raise TargetError(
                f"{problem}, so their results cannot be compared\n"
                f"help: {advice}set the dropout rate to 0, or pass the random values as an input",
                next(filter(None, draws), None),
            )

    def _on_fresh_inputs(self) -> Iterator[Verdict]:
        pair = self.pair
        for seed in range(1, 1 + _FRESH_VERDICTS):
            weights = unlike_their_start(pair.sides[0].weights, seed) if pair.are_copies and seed > 1 else {}
            when = "on other inputs like the example"
            when += ", once the constant weights have moved, as they do in training" if weights else ""
            verdict = judge(pair.sides, self._fresh(seed, when, weights))
            if not verdict.ran and self.shuffling:
                self.shuffling = False
                verdict = judge(pair.sides, self._fresh(seed, when, weights))
            if verdict.ran and not verdict.draws_differ:
                yield verdict
                if _decisive(verdict):
                    return

    def _fresh(self, seed: int, when: str = "", weights: Mapping[str, Tensor] | None = None) -> Case:
        return Case(self.sampler.draw(seed, shuffling=self.shuffling), when, seed, weights or {})

    def _sorted(self, verdicts: list[Verdict]) -> tuple[list[Difference], list[Difference]]:
        """The differences and the warnings. A fresh input may lie outside what the programs are meant for."""
        first, *fresh = verdicts
        differences = first.differences + [each for verdict in fresh for each in _decisive(verdict)]
        warnings = [each for verdict in fresh for each in verdict.differences if each not in differences]
        for tie in (each for verdict in verdicts for each in verdict.at_ties):
            warnings.append(replace(tie, when=f"{tie.when}, but only at exact ties"))
        # Other outputs give other gradients, which says nothing new.
        return [each for each in differences if each.kind != "gradient"] or differences, warnings

    def _with_tolerances(self, result: Comparison, real: list[Run], verdict: Verdict) -> Comparison:
        seen = Observations()
        seen.add(*real)
        if seen.unbounded:
            self.notes.append(
                "no tolerance holds: as written, rounding gives them other NaNs, infinities or shapes"
            )
            return result
        wanted = _affordable(verdict, *_SEEDS)
        for seed in range(1, wanted) if self.sampler.varies or verdict.runs[0].trace.draws else ():
            case = self._fresh(seed)
            runs = [side.as_written(case) for side in self.pair.sides]
            if not any(run.error for run in runs):
                seen.add(*runs)
        if seen.seeds == 1:
            self.notes.append(
                "no other input like the example could be made, so the tolerances rest on it alone"
            )
        for count, what in (
            (seen.unbounded, "other NaNs, infinities or shapes"),
            (seen.other_integers, "other integers"),
        ):
            if count:
                self.notes.append(
                    f"on {count} of {seen.seeds} inputs rounding gave them {what}, which no tolerance covers"
                )
        found = seen.tolerances()
        if found.has_outliers:
            self.notes.append(
                "a few inputs take them much further apart than the rest, as when rounding flips a test "
                "or a divisor is tiny; the tolerances are loose for that, and may still fail"
            )
        return replace(
            result,
            rtol=found.rtol,
            atol=found.atol,
            assert_close=found.call,
            margin=found.margin,
            seeds=seen.seeds,
        )


def _affordable(verdict: Verdict, fewest: int, most: int, work: float) -> int:
    """A budget in work and not in time, so that the result is the same on every run."""
    return min(max(int(work / max(sum(run.trace.work for run in verdict.runs), 1)), fewest), most)


def _decisive(verdict: Verdict) -> list[Difference]:
    """All but a NaN or an infinity, in an output or in a gradient."""
    return [
        each for each in verdict.differences if each.kind in ("values", "shape", "structure") or each.size
    ]


def _distinct(warnings: list[Difference]) -> list[Difference]:
    """The first of each kind for each result."""
    first: dict[tuple[str, str], Difference] = {}
    for each in warnings:
        subject = "gradient" if each.message.startswith("the gradient") else each.message.partition(" by ")[0]
        first.setdefault((each.kind, subject), each)
    return list(first.values())


def _gap(first: Run, second: Run) -> float | None:
    pairs = [
        (first.outputs[one], second.outputs[other])
        for one, other in paired(first.outputs, second.outputs) or ()
    ]
    gap = max((largest_error(a, b) for a, b in pairs if is_float(a) or is_float(b)), default=math.inf)
    return gap if gap < math.inf else None
