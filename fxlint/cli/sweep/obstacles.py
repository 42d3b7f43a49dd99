"""Why a target could not be analysed, in words that the summary can group by."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fxlint.cli.process.supervision import Death
from fxlint.errors import FxlintError
from fxlint.targets.failure import CannotImport, NeedsArguments, NeedsInputs, NothingToCheck


@dataclass(frozen=True)
class Obstacle:
    kind: Literal["no target", "import", "arguments", "effect", "failure"]
    reason: str

    @staticmethod
    def of(error: BaseException) -> Obstacle:
        cause = error.__cause__
        match error:
            case NothingToCheck():
                return Obstacle("no target", "it is no module")
            case CannotImport() if isinstance(cause, ModuleNotFoundError) and cause.name:
                return Obstacle("import", f"its file needs the module `{cause.name.partition('.')[0]}`")
            case CannotImport():
                return Obstacle("import", "its file fails to import")
            case NeedsInputs():
                return Obstacle("arguments", "no guess at its inputs fits")
            case NeedsArguments():
                return Obstacle("arguments", "no guess at its constructor's arguments fits")
            case FxlintError() | SystemExit() | MemoryError():
                return Obstacle("failure", "it raises an error")
        return Obstacle("failure", "fxlint failed on it, which is a bug in fxlint")

    @staticmethod
    def of_effect(effect: str) -> Obstacle:
        return Obstacle("effect", f"it {effect}")

    @staticmethod
    def of_death(death: Death) -> Obstacle:
        return Obstacle("failure", "it timed out" if death.is_timeout else "its process died")
