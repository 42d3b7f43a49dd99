"""The entry point."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fxlint.cli.arguments import parse_arguments
from fxlint.cli.streams import close_standard_output, internal_error, print_traceback_if_debugging, show
from fxlint.errors import FxlintError
from fxlint.releases import take_notice
from fxlint.report.text import render_error

_INTERRUPTED = 130  # what a shell reports for SIGINT
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # Python's 700 has it walk sympy's modules many times as they load


def run() -> NoReturn:
    """The `fxlint` command."""
    status = 2

    @atexit.register  # After the handlers that the command's imports add.
    def leave() -> None:
        """Tearing torch's modules down takes longer than a small check does."""
        close_standard_output()
        os._exit(status)

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        status = main(sys.argv[1:])
    except SystemExit as stop:  # As for --help.
        status = int(stop.code or 0)
    close_standard_output()
    sys.exit(status)


def main(argv: Sequence[str]) -> int:
    """Run one command and return its exit status."""
    try:
        arguments = parse_arguments(argv)
        if arguments.command != "explain" and (notice := take_notice()):
            show(f"note: {notice}", sys.stderr)
        status: int = arguments.run(arguments)
        return status
    except FxlintError as error:
        show(render_error(str(error), error.location), sys.stderr)
    except KeyboardInterrupt:
        show("interrupted", sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        print_traceback_if_debugging(error)
        show(render_error(internal_error(error)), sys.stderr)
    return 2
