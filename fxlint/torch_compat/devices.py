"""The places where torch takes a device without calling a torch function."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.utils._device import DeviceContext


def default_device_through(redirect: Callable[[Any], Any]) -> tuple[Any, str, Any]:
    """The change that redirects `torch.set_default_device` and `with torch.device(...)`."""
    original = DeviceContext.__init__

    @wraps(original)
    def initialise(self: DeviceContext, device: Any) -> None:
        original(self, redirect(device))

    return DeviceContext, "__init__", initialise
