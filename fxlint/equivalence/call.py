"""`fxlint.compare`, for tests and notebooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fxlint.capture.core.program import Program
from fxlint.config import make_options
from fxlint.equivalence.comparison import Request, compare_programs
from fxlint.equivalence.result import Comparison
from fxlint.errors import UsageError
from fxlint.releases import log_notice
from fxlint.sandbox.lock import locked
from fxlint.targets.inputs import example_call, make_program, unpack_model
from fxlint.targets.request import Dialect, make_request
from fxlint.targets.signatures import name_of

_Model = Callable[..., Any] | torch.export.ExportedProgram


def compare(
    f: _Model,
    g: _Model,
    args: Sequence[Any] | Mapping[str, Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    inputs: str | Iterable[str] = (),
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    eval: bool = False,
    share_weights: bool = True,
    edges: bool = True,
    strict: bool = False,
) -> Comparison:
    """Find out whether `f(*args, **kwargs)` and `g(*args, **kwargs)` differ by more than rounding.

    The verdict comes from running both in float64. The models, the arguments and the random state are
    left as they were.

    Args:
        f: A module, a function of tensors or an `ExportedProgram`.
        g: Another, which takes the same arguments.
        args: A tuple or list of example arguments, a lone tensor, or a dict of keyword arguments.
        kwargs: Example keyword arguments.
        inputs: Specs such as `"p=float32[8,10] in 0..1"`, as for `fxlint.check`.
        dtype: Compare copies of the modules, and the float inputs, in this dtype.
        autocast: Run both under autocast to this dtype.
        eval: Compare modules in eval mode.
        share_weights: Give a copy of `g` the weights of `f`, if both are modules.
        edges: Try inputs such as a mask that is all false.
        strict: Count warnings as differences.

    Raises:
        FxlintError: If either raises on the example, or their weights or random draws do not match.
    """
    log_notice()
    options = make_options({"dtype": dtype, "autocast": autocast, "eval": eval, "strict": strict}, ())
    expected = "compare takes two modules or functions, and then their arguments; got"
    (first, exported_on), (second, _) = unpack_model(f, expected), unpack_model(g, expected)
    is_given = args is not None or kwargs is not None
    example = example_call(args, kwargs, "compare(f, g, (x, y))") if is_given else exported_on
    specs = [inputs] if isinstance(inputs, str | torch.Tensor) else list(inputs)
    if not all(isinstance(each, str) for each in specs):
        raise UsageError('`inputs` takes specs such as "x=float32[4,8]"; example tensors go in `args`')
    request = make_request(map(str, specs), options, Dialect.PYTHON)
    names = name_of(f).removesuffix(".forward"), name_of(g).removesuffix(".forward")
    if names[0] == names[1] or "<lambda>" in names:
        names = "f", "g"
    with locked():
        program = make_program(first, example, request, source="the example")
        return compare_programs(
            program, Program(second), Request(names, options, Dialect.PYTHON, share_weights, edges)
        )
