"""Tells a training script's results from its logs, so that a run can end before it saves anything."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from pathlib import PurePath

from fxlint.sandbox.effects import DELETES, WRITES, Effect
from fxlint.source.frames import module_of, outwards

_LOGGERS = re.compile(
    r"(logging|loguru|tqdm|tensorboardX?|wandb|mlflow|comet_ml|neptune|aim|clearml|trackio|dvclive"
    r"|torch\.utils\.tensorboard|torch\._(inductor|dynamo)|torch\.profiler|multiprocessing|importlib)(\..*)?"
    r"|(pytorch_)?lightning.*\.loggers\..*"
)
_LOG_NAME = re.compile(r"(.*[._-])?(logs?|logging|tfevents)([._-].*)?", re.I)
_TEXT = ("", ".log", ".txt", ".out", ".csv", ".tsv", ".jsonl")


def is_saving(effect: Effect) -> bool:
    """Whether it would write, replace or delete something other than a log."""
    if effect.kind not in (WRITES, DELETES) or effect.event == "sqlite3.connect" or not effect.path:
        return False
    path, modules = PurePath(effect.path), {module_of(each) for each in outwards(sys._getframe(1))}
    is_temporary = "tempfile" in modules and path.is_relative_to(tempfile.gettempdir())
    if is_temporary or path.is_relative_to("/dev") or any(map(_LOGGERS.fullmatch, modules)):
        return False
    if effect.event not in ("open", "os.mkdir") or path.suffix.lower() not in _TEXT:
        return True
    # What is appended destroys nothing.
    return not (effect.flags & os.O_APPEND or _LOG_NAME.fullmatch(path.name))
