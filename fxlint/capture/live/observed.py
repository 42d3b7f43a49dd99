"""What was seen to happen while a program trained. The rules turn these into findings."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from fxlint.finding import Location, Phase

if TYPE_CHECKING:
    from fxlint.source.sites import Site


@dataclass(frozen=True)
class Origin:
    """An op that gave a NaN or an infinity."""

    site: Site
    op: str
    phase: Phase
    dtype: str
    kind: Literal["new", "from a mask", "from outside", "written"]
    """Whether its operands were finite, held a mask's infinity or came in spoilt, or it writes a literal."""
    has_nan: bool


@dataclass(frozen=True)
class NonFinite:
    """A loss or a weight that is not finite."""

    origin: Origin
    outlet: str


@dataclass(frozen=True)
class BadRate:
    """An optimizer was about to step with a learning rate that is negative, complex or not finite."""

    site: Site
    value: complex


@dataclass(frozen=True)
class Raised:
    site: Site
    error: BaseException


@dataclass(frozen=True)
class Fault:
    """The first thing that really went wrong."""

    what: NonFinite | BadRate | Raised
    iteration: int
    last_batch: int | None
    """The rows of the batch, if it was the smaller last one of an epoch."""


@dataclass
class LostUpdates:
    """How much of what one line adds to 16-bit tensors rounds away."""

    site: Site
    dtype: str
    is_weight: bool
    is_decay: bool
    names: dict[str, None] = field(default_factory=dict)
    rounds: dict[int, list[int]] = field(default_factory=dict)
    """For each measured update, how many elements stayed as they were, and how many should have moved."""

    @property
    def share(self) -> float:
        """On the best of those updates, since the first ones of a warm-up are meant to be small."""
        return min((lost / moved for lost, moved in self.rounds.values() if moved), default=0.0)


@dataclass(frozen=True)
class StillScaled:
    """Gradients were clipped, or stepped on, while they held a `GradScaler`'s factor."""

    site: Site
    scale: float
    is_clipping: bool


@dataclass(frozen=True)
class Underflow:
    """A float16 gradient that is too small for its format, with no loss scaling."""

    site: Site
    largest: float
    lost_share: float | None


@dataclass
class Observed:
    fault: Fault | None = None
    lost_updates: dict[object, LostUpdates] = field(default_factory=dict)
    still_scaled: dict[object, StillScaled] = field(default_factory=dict)
    underflow: Underflow | None = None
    exponents: dict[Location | None, float] = field(default_factory=dict)
    """The largest argument of each `exp`, as a share of the one at which it overflows."""
    is_warming_up: bool = False
    """Whether a learning rate was still rising at the last step."""
