"""The fused optimizers' kernels, written out as ops. As they do, these compute in float32 and round once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

Updates = Iterator[tuple[torch.Tensor, torch.Tensor]]
"""Each tensor that the kernel writes to, with its new value."""
_Lists = Sequence[Sequence[torch.Tensor]]


def _adam(lists: _Lists, options: dict[str, Any], *, decouples: bool) -> Updates:
    weights, gradients, means, squares, peaks, steps = lists
    rate, decay, first, second = (float(options[name]) for name in ("lr", "weight_decay", "beta1", "beta2"))
    for position, weight in enumerate(weights):
        step, gradient = max(float(steps[position]), 1), _gradient(gradients[position], options)
        if decay and not decouples:
            gradient = gradient + decay * _wide(weight)
        mean = torch.lerp(_wide(means[position]), gradient, 1 - first)
        square = torch.addcmul(_wide(squares[position]) * second, gradient, gradient, value=1 - second)
        yield from ((means[position], mean), (squares[position], square))
        if options["amsgrad"]:
            yield peaks[position], (square := torch.maximum(_wide(peaks[position]), square))
        denominator = square.sqrt() / (1 - second**step) ** 0.5 + options["eps"]
        kept = _wide(weight) * (1 - rate * decay * decouples)
        yield weight, torch.addcdiv(kept, mean, denominator, value=-rate / (1 - first**step))


def _sgd(lists: _Lists, options: dict[str, Any]) -> Updates:
    weights, gradients, velocities = lists
    for position, weight in enumerate(weights):
        step = _gradient(gradients[position], options) + options["weight_decay"] * _wide(weight)
        if velocities:
            velocity = step
            if not options["is_first_step"]:
                velocity = (
                    options["momentum"] * _wide(velocities[position]) + (1 - options["dampening"]) * step
                )
            yield velocities[position], velocity
            step = step + options["momentum"] * velocity if options["nesterov"] else velocity
        yield weight, _wide(weight) - float(options["lr"]) * step


def _adagrad(lists: _Lists, options: dict[str, Any]) -> Updates:
    for weight, given, total, step in zip(*lists, strict=True):
        gradient = _gradient(given, options) + options["weight_decay"] * _wide(weight)
        squares = torch.addcmul(_wide(total), gradient, gradient)
        rate = float(options["lr"]) / (1 + (float(step) - 1) * options["lr_decay"])
        yield total, squares
        yield weight, torch.addcdiv(_wide(weight), gradient, squares.sqrt() + options["eps"], value=-rate)


def _gradient(given: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    scale = options.get("grad_scale")
    return _wide(given) * ((-1 if options["maximize"] else 1) / (1 if scale is None else float(scale)))


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


FORMULAS: dict[str, Callable[[_Lists, dict[str, Any]], Updates]] = {
    "_fused_adam": partial(_adam, decouples=False),
    "_fused_adamw": partial(_adam, decouples=True),
    "_fused_sgd": _sgd,
    "_fused_adagrad": _adagrad,
}
