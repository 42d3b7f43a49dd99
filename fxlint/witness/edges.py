"""Edge inputs, at which code tends to break. `compare` tries them without a finding in mind."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fxlint.analysis.engine.paths import explore
from fxlint.capture.core.program import Program
from fxlint.capture.eager.tracer import Tracer
from fxlint.config import Options
from fxlint.ops.table import has_model
from fxlint.rules._findings import flagged_in
from fxlint.witness import proposals
from fxlint.witness.edits import Kind, applied, joined
from fxlint.witness.space import all_inputs
from fxlint.witness.suspects import suspect_of
from fxlint.witness.trial import with_inputs

_MAX_EDGE_INPUTS = 48


def edge_inputs(program: Program, options: Options) -> Iterator[tuple[str, Program]]:
    """The program on inputs at which code tends to break, each with a phrase such as "when `x` is all 0"."""
    found = explore(Tracer(program, options, has_model), options)
    inputs = program.inputs
    variables = all_inputs(found.paths[0], inputs)
    edits = proposals.single_edits(variables)
    suspects = (suspect_of(each, path) for path in found.paths for each in flagged_in(path))
    guided = [itertools.islice(proposals.guided(each, edits), 12) for each in suspects if each]
    by_kind = [
        [(edit,) for edit in edits if edit.kind is kind and edit.names[0] == each.name]
        for kind in Kind
        for each in variables
    ]
    # The widest change of each kind first, and then one of each kind in turn.
    others = itertools.chain.from_iterable(itertools.zip_longest(*(group[::-1] for group in by_kind)))
    valid = (
        (proposal, changed)
        for proposal in dict.fromkeys(filter(None, itertools.chain(*guided, others)))
        if (changed := applied(proposal, inputs, variables)) is not None
    )
    for proposal, changed in itertools.islice(valid, _MAX_EDGE_INPUTS):
        marked = {name: each.requires_grad_(inputs[name].requires_grad) for name, each in changed.items()}
        yield f"when {joined([edit.text for edit in proposal])}", with_inputs(program, marked)
