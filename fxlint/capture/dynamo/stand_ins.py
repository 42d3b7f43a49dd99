"""The fake tensor that stands for each tensor of a run, and what the recorder is told about it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import fx, nn

from fxlint.capture.core.conditions import UNKNOWN
from fxlint.capture.core.graph import Source, state_kind
from fxlint.capture.core.program import Program
from fxlint.capture.core.recorder import Recorder
from fxlint.capture.dynamo.graphs import Blank
from fxlint.capture.dynamo.journal import Journal, Seen
from fxlint.finding import Unchecked
from fxlint.sandbox.structure import owned_tensors
from fxlint.source.sites import Site
from fxlint.torch_compat.dispatch import storage_id
from fxlint.torch_compat.dynamo import has_plain_values
from fxlint.torch_compat.fakes import Fakes


class StandIns:
    def __init__(
        self, journal: Journal, program: Program, assumed: Collection[int], recorder: Recorder, fakes: Fakes
    ) -> None:
        """`assumed` has the ids of the inputs that carry gradient only because nothing else does."""
        self._journal, self._program, self._assumed = journal, program, assumed
        self._recorder, self._fakes = recorder, fakes
        self._owned = owned_tensors(program.function)
        self._before = self._owned if journal.owned_before is None else journal.owned_before
        self._paths = {id(tensor): path for path, tensor in self._before.items()}
        self._inputs = {id(tensor): path for path, tensor in reversed(program.inputs.items())}
        self._known: dict[int, tuple[Seen, torch.Tensor]] = {}
        self._versions: dict[int, int] = {}
        self._sources: dict[int, fx.Node] = {}
        self._nested: dict[int, torch.Tensor] = {}
        self._trusts_inputs = True
        self.leaves: dict[fx.Node, torch.Tensor] = {}
        """What the backward pass differentiates by."""

    def of(self, sighting: Seen, name: str | None = None, *, is_state: bool = False) -> torch.Tensor:
        """`name` is dynamo's for the tensor, and `is_state` says that it found it in a module."""
        key = sighting.key
        if key not in self._known:
            stand_in = self._entered(sighting, self._source(sighting, name, is_state))
        elif not self._journal.is_complete and self._versions.get(key, sighting.version) != sighting.version:
            stand_in = self.unknown(sighting)  # Code outside any graph has written to it.
        elif sighting.requires_grad and not (sighting.is_nested or self._known[key][1].requires_grad):
            stand_in = self._made_leaf(self._known[key][1])
        else:
            return self._known[key][1]
        self.bind(sighting, stand_in)
        return stand_in

    def known(self, sighting: Seen) -> torch.Tensor | None:
        return self._known[sighting.key][1] if sighting.key in self._known else None

    def alive(self) -> list[torch.Tensor]:
        """The stand-ins of the tensors that the run has made and that are still alive."""
        return [
            stand_in
            for sighting, stand_in in self._known.values()
            if (tensor := sighting.reference()) is not None and id(tensor) not in self._sources
        ]

    def bind(self, sighting: Seen, stand_in: torch.Tensor) -> None:
        self._known[sighting.key] = sighting, stand_in
        self._versions.pop(sighting.key, None)

    def expect_version(self, sighting: Seen, version: int) -> None:
        self._versions[sighting.key] = version

    def forget(self) -> None:
        """From here on, nothing is known of the inputs or of what was made from them."""
        self._trusts_inputs = False
        self._versions = dict.fromkeys(self._versions, -1)

    def unknown(self, like: Seen | Blank) -> torch.Tensor:
        return self._entered(like, Source("unknown", UNKNOWN))

    def is_nested(self, value: Any) -> bool:
        """Whether a value describes or stands in for a nested tensor, of which there are no fakes."""
        return value.is_nested if isinstance(value, Seen | Blank) else id(value) in self._nested

    def updates(self) -> dict[fx.Node, fx.Node]:
        """The state that the run has changed, in place or by assigning to an attribute."""
        updates = self._recorder.memory.written_sources()
        for path, tensor in self._owned.items():
            before = self._before.get(path, tensor)
            after = self.known(Seen(tensor))
            if before is not tensor and id(before) in self._sources and after is not None:
                updates[self._sources[id(before)]] = self._recorder.node_of(after)
        state = {node for key, node in self._sources.items() if key not in self._inputs}
        return {node: new for node, new in updates.items() if node in state}

    def _source(self, sighting: Seen, name: str | None, is_state: bool) -> Source:
        tensor = sighting.reference()
        example = self._journal.examples.get(sighting.key, tensor)
        if tensor is None or example is None:
            return Source("unknown", UNKNOWN)
        if not has_plain_values(example):
            gap = Unchecked("op", f"the values in a {type(example).__name__} that is not plain memory")
            self._recorder.recording.unchecked.append(gap)
            return Source("unknown", UNKNOWN)
        if id(tensor) in self._inputs and not isinstance(tensor, nn.Parameter):
            if not self._trusts_inputs:
                return Source("unknown", UNKNOWN)
            path = self._inputs[id(tensor)]
            declared = self._program.declared.get(path)
            return Source("input", path, example, declared, gradient_is_assumed=id(tensor) in self._assumed)
        # Only a complete journal shows that no earlier step of this run made the tensor.
        if not (self._journal.is_complete or is_state or isinstance(tensor, nn.Parameter)):
            return Source("unknown", UNKNOWN)
        name = self._paths.get(id(tensor)) or (name or "a tensor").removeprefix("self.")
        allocated_at = self._program.unwritten.get(storage_id(tensor))
        return Source(
            state_kind(tensor), name, example, None, None if allocated_at is None else Site(allocated_at)
        )

    def _entered(self, like: Seen | Blank, source: Source) -> torch.Tensor:
        strides = like.strides if isinstance(like, Seen) else None
        stand_in = self._fakes.tensor(like.shape, strides, like.dtype, like.device)
        node = self._recorder.add_source(stand_in, source)
        if isinstance(like, Seen) and source.kind != "unknown":
            self._sources[id(like.reference())] = node
        if like.is_nested:
            self._nested[id(stand_in)] = stand_in
        if like.is_nested or not like.requires_grad:
            return stand_in
        self.leaves[node] = stand_in.requires_grad_()
        if source.kind == "parameter":
            return stand_in
        # The program may write to it, which autograd forbids on a leaf.
        with torch.enable_grad():
            return stand_in.clone()

    def _made_leaf(self, stand_in: torch.Tensor) -> torch.Tensor:
        """A stand-in for a tensor that came to carry gradient with no op, as by `requires_grad_()`."""
        origin = self._entered(Seen(stand_in.new_empty(()).requires_grad_()), Source("unknown", UNKNOWN))
        with torch.enable_grad():
            joined: torch.Tensor = _Joined.apply(stand_in, origin)  # type: ignore[no-untyped-call,unused-ignore]
        return joined


class _Joined(torch.autograd.Function):
    """The value of the first argument, with a gradient that flows on to the second."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, origin: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, gradients[0].sum()
