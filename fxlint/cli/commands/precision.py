"""`fxlint precision`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from fxlint.cli import flags
from fxlint.cli.arguments import Parser
from fxlint.cli.output import OutputFile
from fxlint.cli.streams import show, silenced
from fxlint.errors import TargetError, UsageError

if TYPE_CHECKING:
    from fxlint.cli.job import Job
    from fxlint.precision.planning import Plan
    from fxlint.targets.signatures import Call

_HELP = """\
TARGET is a module with its real weights in float32, or a function that loads one, as in
serve.py:load_model. Each FILE holds what `torch.save` wrote: one batch (a tensor, a tuple
of arguments or a dict of keywords), or a list of tuples or dicts.

Exit status: 0 nothing overflows, 1 something does, 2 the call could not be handled.
"""
_FORMATS = ("text", "json", "html")
_MADE_UP = "made-up inputs, so the peaks say little: pass real ones with --batches"
_GUESSED = "a model built from guessed arguments, whose weights are no checkpoint's"


def add_arguments(parser: Parser) -> None:
    parser.usage, parser.epilog = "%(prog)s TARGET [options]", _HELP
    parser.add_argument("targets", nargs=1, metavar="TARGET", help="the model")
    parser.section(
        "plan",
        {
            "--dtype": {
                "dest": "narrow",
                "default": "float16",
                "metavar": "DTYPE",
                "help": "float16 (the default), bfloat16 or float8",
            },
            "--batches": flags.repeated("batches", "FILE", "typical inputs; may be repeated"),
            "--format": {
                "choices": _FORMATS,
                "type": str.lower,
                "metavar": "FORMAT",
                "help": "text, json or html",
            },
            "--output": {"metavar": "FILE", "help": "write the report to a file, and print text"},
        },
    )
    flags.add_input_flags(parser)
    flags.add_settings_flags(parser)
    parser.set_defaults(timeout=None)


def run(arguments: argparse.Namespace) -> int:
    # These import torch, which --help should not wait for.
    from fxlint.cli.job import Job
    from fxlint.cli.plan import Planner

    project = flags.project_of(arguments)
    job = Planner(arguments, project).named(arguments.targets[0])[0]
    if not isinstance(job, Job):
        raise TargetError(job.error or "", job.error_location)
    files = arguments.batches or []
    if missing := next((each for each in files if not os.path.isfile(each)), None):
        raise UsageError(f"there is no file `{missing}`")
    output = arguments.output and OutputFile(
        arguments.output, [*arguments.targets, *files], keep=[project.file]
    )
    plan = _plan(job, files, arguments.narrow)

    from fxlint.precision import formats
    from fxlint.precision.text import render_plan

    suffix = os.path.splitext(arguments.output or "")[1].lower()[1:]
    format_ = arguments.format or (suffix if suffix in _FORMATS else "text")
    text = render_plan(plan)
    document = formats.format_json(plan) if format_ == "json" else text.plain
    document = formats.format_html(plan, project.root) if format_ == "html" else document
    show(text if output or format_ == "text" else document, sys.stdout)
    if output:
        output.write(document)
    return int(any(each.verdict == "overflows" for each in plan.layers))


def _plan(job: Job, files: Sequence[str], dtype_name: str) -> Plan:
    from fxlint.cli.process.progress import Progress
    from fxlint.precision.planning import dtype_of, make_plan
    from fxlint.targets.loader import open_target
    from fxlint.targets.signatures import Call

    dtype, progress = dtype_of(dtype_name), Progress()
    batches = [each for file in files for each in _batches_in(file)]
    with ExitStack() as stack:
        stack.callback(progress.clear)
        with silenced():
            example = batches[0] if batches else None
            program = stack.enter_context(open_target(job.address, job.request, job.init, example=example))
        plan = make_plan(
            program.function,
            batches or [Call(program.args, program.kwargs)],
            dtype,
            lambda done, total, doing: progress.show(done, total, [doing]),
        )
    remarks = [_MADE_UP] * (program.is_made_up and not batches) + [_GUESSED] * bool(program.inferred_init)
    return replace(plan, target=job.label, assumptions=(*remarks, *plan.assumptions))


def _batches_in(file: str) -> Iterator[Call]:
    import torch

    from fxlint.sandbox.structure import tensors_in
    from fxlint.targets.signatures import as_call

    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UsageError(
            f"`{file}` is no batch: `torch.load` cannot read it as tensors in tuples, lists and dicts\n"
            'help: save a tokenizer\'s result as `torch.save(dict(batch), "batch.pt")`'
        ) from error
    is_many = (
        isinstance(stored, list) and stored and all(isinstance(each, tuple | list | dict) for each in stored)
    )
    for batch in stored if is_many else [stored]:
        if (found := as_call(batch)) is None or not any(True for _ in tensors_in(batch)):
            raise UsageError(f"`{file}` is no batch: it holds no tensor to call the model with")
        yield found
