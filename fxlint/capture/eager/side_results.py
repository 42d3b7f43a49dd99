"""What a call gives besides the tensors that it returns: Python numbers, written inputs and `.grad`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from fxlint.capture.core.graph import SideResult, info_of
from fxlint.capture.core.recorder import Recorder
from fxlint.torch_compat.dispatch import leaves_with_paths


def returns_non_finite_number(result: Any) -> bool:
    numbers = (
        leaf for _, leaf in leaves_with_paths(result) if isinstance(leaf, float | np.ndarray | np.generic)
    )
    return any(each.dtype.kind in "fc" and not np.isfinite(each).all() for each in map(np.asarray, numbers))


def returned_numbers(recorder: Recorder, result: Any) -> Iterator[SideResult]:
    """Such as `loss.item()`. A NaN is not followed through Python, so any value that was read may be it."""
    numbers = (leaf for _, leaf in leaves_with_paths(result) if isinstance(leaf, torch.SymFloat))
    nodes = list(map(recorder.symbols.argument, numbers))
    if returns_non_finite_number(result):
        nodes += [each.node for each in recorder.recording.escapes]
    return (SideResult("output", "", node) for node in nodes if isinstance(node, fx.Node))


def written_inputs(
    recorder: Recorder, inputs: Mapping[str, tuple[torch.Tensor, fx.Node]]
) -> Iterator[tuple[SideResult, torch.Tensor]]:
    """`inputs` has each tensor that the program was given, with its node at that time."""
    for path, (tensor, before) in inputs.items():
        if (node := recorder.node_of(tensor)) is not before:
            yield SideResult("state", path, node), tensor


def own_gradients(
    recorder: Recorder, leaves: Mapping[fx.Node, torch.Tensor]
) -> Iterator[tuple[SideResult, torch.Tensor]]:
    """The gradients that a program leaves in `.grad` by calling `backward` itself."""
    for leaf, tensor in leaves.items():
        source, gradient = info_of(leaf).source, tensor.grad if tensor.is_leaf else None
        node = None if gradient is None else recorder.memory.read(gradient)
        if source and not source.gradient_is_assumed and node and not info_of(node).source:
            assert gradient is not None
            yield SideResult("gradient", source.name, node), gradient
