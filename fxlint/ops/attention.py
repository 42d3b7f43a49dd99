"""Fused attention, whichever kernel runs it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fxlint.domain import arrays
from fxlint.domain.arrays import NO, Array, anywhere, pick
from fxlint.domain.hazards import Hazard
from fxlint.domain.ranges import Range, choose
from fxlint.ops.call import Call
from fxlint.ops.casts import as_range
from fxlint.ops.estimates import (
    output,
    product,
    silent_output,
    size_of,
    with_rest_unknown,
    within,
)
from fxlint.ops.table import model
from fxlint.ops.terms import blend
from fxlint.ops.tf32 import as_factor, product_error
from fxlint.ops.traits import Trait


@dataclass(frozen=True)
class Attention:
    """softmax(scale * q @ k.T + mask) @ v, with the scores in float32 at least."""

    op: Call
    q: Range
    k: Range
    v: Range
    mask: Range | None
    dropout: Any
    is_causal: bool
    scale: Any
    may_have_no_key: bool = False
    """Set for kernels that pack sequences, one of which can be empty."""

    @property
    def keys(self) -> int:
        return self.op.span(self.k.shape[-2])[1]

    @property
    def score_scale(self) -> Any:
        if self.scale is None:
            return 1 / math.sqrt(max(self.op.span(self.q.shape[-1])[0], 1))
        return size_of(as_range(self.scale))

    @property
    def dropout_scale(self) -> float:
        rate = float(as_range(self.dropout).max)
        return 1 / (1 - rate) if rate < 1 else 1.0

    @property
    def largest_product(self) -> Any:
        """The most that q @ k.T reaches, scaled or not."""
        depth = self.op.span(self.q.shape[-1])[1]
        scale = max(self.score_scale, 1.0) * (1 + product_error(self.op))
        return product(depth, size_of(self.q), size_of(self.k), scale)

    @property
    def adds_mask(self) -> Range | None:
        return self.mask if self.mask is not None and self.mask.dtype.is_float else None

    @property
    def largest_score(self) -> Any:
        """The most that a score reaches upward, with room for kernels that work in powers of 2."""
        bias = self.adds_mask
        return 2 * self.largest_product + (1.5 * max(bias.max, 0.0) if bias else 0.0)

    @property
    def overflows(self) -> bool:
        scaled = 2 * max(size_of(self.q), size_of(self.k)) * self.score_scale if self.score_scale > 1 else 0.0
        return self.op.may_overflow and bool(max(self.largest_score, scaled) > self.op.dtype.opmath.max)

    @property
    def is_wild(self) -> bool:
        """Whether the weights can be NaN."""
        bias = self.adds_mask
        bad_bias = bias is not None and anywhere(bias.nan | bias.pinf)
        return not (self.q.is_finite and self.k.is_finite) or bad_bias or self.overflows

    @property
    def may_ignore_mask(self) -> bool:
        """Whether a row without any key can attend to all of them.

        Torch has given cuDNN's kernel, which takes 16-bit floats only, a finite bias for a masked key.
        """
        name = self.op.name
        return self.op.dtype.opmath is not self.op.dtype and ("cudnn" in name or name == "fxlint::attention")

    def masked_rows(self) -> tuple[Array, Array]:
        """The rows in which the mask can hide every key, and those in which it must."""
        mask, op = self.mask, self.op
        if mask is None:
            return op.span(self.k.shape[-2])[0] == 0 or (self.may_have_no_key and op.proving), NO
        can_hide, must_hide = mask.has_zero, mask.is_only(0)
        if mask.dtype.is_float:
            # A huge finite bias can turn into -inf once a score is added, or once it is rescaled.
            huge = (mask.lo < op.dtype.opmath.min / 4) & op.proving
            can_hide, must_hide = mask.ninf | huge, mask.is_only(-np.inf)
        if self.is_causal:
            return anywhere(can_hide), arrays.everywhere(must_hide)
        can_hide, must_hide = (
            row.all(-1, keepdims=True) if arrays.varies(row) else row for row in (can_hide, must_hide)
        )
        return can_hide | (op.span(self.k.shape[-2])[0] == 0), must_hide

    def map_axes(self) -> None:
        rank = len(self.op.shape)
        for x, last in (
            (self.q, [(rank - 2,), None]),
            (self.k, [None, None]),
            (self.v, [None, (rank - 1,)]),
            (self.mask, [(rank - 2,), None]),
        ):
            if x is not None:
                leading = [(axis,) for axis in range(rank - len(x.shape), rank - 2)]
                self.op.map_axes(x, [*leading, *last[-len(x.shape) :]] if x.shape else [])

    def result(self) -> Range:
        op, v = self.op, self.v
        self.map_axes()
        if self.overflows:
            op.flag(Hazard.OVERFLOW, True, reach=self.largest_score, limit=op.dtype.opmath.max)
        for operand, x in enumerate((self.q, self.k)):
            if anywhere(x.inf):
                op.flag(Hazard.INVALID, True, operand=operand)
        if (bias := self.adds_mask) and anywhere(bias.pinf):
            op.flag(Hazard.INVALID, True, anywhere(bias.is_only(np.inf)), operand=3)
        # Heads that share their values do not line up with them.
        shares_heads = len(v.shape) > 2 and v.shape[-3] != op.shape[-3]
        values = as_factor(op, v.merged([-2, -3] if shares_heads else [-2]))
        can_hide, must_hide = self.masked_rows()
        drops = as_range(self.dropout).max > 0
        if anywhere(can_hide) and self.mask is not None:
            kernels = ", unless cuDNN runs it" if self.may_ignore_mask else ""
            op.propose(0, f"attention gives 0 for a row in which every key is masked{kernels}")
        least_weight = 0.0 if drops or (self.is_wild and op.proving) else pick(can_hide, 0.0, 1.0)
        terms = blend(op, values, self.keys, (least_weight, self.dropout_scale))
        # Kernels add up the values before they divide by the total weight.
        terms.peak = size_of(v) * self.keys * self.dropout_scale
        hides_inf = anywhere(v.inf) and (self.mask is not None or self.is_causal or op.proving)
        terms.nan = terms.nan | self.is_wild | hides_inf
        result = terms.rounded(op, slack=8 * op.dtype.opmath.eps + product_error(op))
        is_zeroed = not (op.proving and self.may_ignore_mask)
        if anywhere(must_hide) and is_zeroed and v.is_finite and not self.is_wild:
            return choose(must_hide, Range.exactly(op.dtype, 0), result)
        return result

    def with_log_sums(self) -> list[Range | None]:
        """The results of a real kernel: the output, the logarithms of the softmax sums, and bookkeeping."""
        op = self.op
        size = self.largest_product + size_of(self.adds_mask, 0) + math.log(self.keys + 1)
        log_sums = within(
            silent_output(op, 1), size, wild=self.is_wild or (op.proving and anywhere(self.masked_rows()[0]))
        )
        return with_rest_unknown(op, self.result(), log_sums)

    def gradients(self, grad: Range) -> list[Range]:
        """Those of q, k, v and the mask, given that the saved results are the forward op's."""
        op, incoming = self.op, size_of(grad)
        width = op.span(self.v.shape[-1])[1]
        weight, row_weight = self.dropout_scale, self.dropout_scale
        if op.proving:
            # The weights are recomputed as exp(score - log_sum), which large scores make inexact.
            depth = op.span(self.q.shape[-1])[1]
            weight *= np.exp((depth + 8) * op.dtype.opmath.eps * self.largest_product)
            weight *= (1 + product_error(op)) ** 2
            row_weight = weight * self.keys
        pull = product(2 * width, incoming, size_of(self.v))
        rows = op.span(self.q.shape[-2])[1]
        sizes = [
            product(pull, row_weight, self.score_scale, size_of(self.k), self._users(grad, self.q)),
            product(pull, weight, self.score_scale, size_of(self.q), rows * self._users(grad, self.k)),
            product(incoming, weight, rows * self._users(grad, self.v)),
        ]
        if len(op.results) > 3:
            shares = rows if self.mask and self.mask.shape[-2:-1] != self.q.shape[-2:-1] else 1
            sizes.append(product(pull, row_weight, shares * self._users(grad, self.mask or self.q)))
        peak = max(weight, product(pull, row_weight, max(size_of(self.q) * rows, size_of(self.k), 1)))
        # Scores and their gradients are rounded to the dtype before they are multiplied.
        wild = self.is_wild or bool(
            op.proving and op.dtype.is_narrow and max(weight, product(pull, weight)) > op.dtype.max
        )
        return [
            within(
                output(op, position), size, grad, self.v, count=rows + self.keys + width, peak=peak, wild=wild
            )
            for position, size in enumerate(sizes)
        ]

    def _users(self, grad: Range, x: Range) -> int:
        """How many heads and samples share each matrix of `x`."""
        users, own = 1, x.shape[:-2]
        for length, ours in zip(grad.shape[:-2], (1,) * (len(grad.shape) - 2 - len(own)) + own, strict=False):
            if length != ours:
                users *= max(self.op.span(length)[1] // max(self.op.span(ours)[0], 1), 1)
        return users


@model("fxlint::attention", Trait.UNDETERMINED, Trait.ATTENTION)
def attention(
    op: Call,
    q: Range,
    k: Range,
    v: Range,
    mask: Range | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
    may_have_no_key: bool = False,
) -> Range:
    return Attention(op, q, k, v, mask, dropout_p, is_causal, scale, may_have_no_key).result()


@model("fxlint::attention_backward", Trait.UNDETERMINED)
def attention_backward(
    op: Call,
    grad: Range,
    q: Range,
    k: Range,
    v: Range,
    mask: Range | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> list[Range]:
    return Attention(op, q, k, v, mask, dropout_p, is_causal, scale).gradients(grad)


@model("fxlint::attention_log_sums", Trait.UNDETERMINED)
def attention_log_sums(
    op: Call, q: Range, k: Range, slopes: Range | None, scale: Any, may_have_no_key: bool
) -> Range:
    """The logarithms of flash attention's softmax sums. A row without a key has an infinite one."""
    scores = Attention(op, q, k, k, None, 0.0, False, scale)
    distance = max(op.span(q.shape[-2])[1], scores.keys)
    size = scores.largest_product + product(size_of(slopes, 0), distance) + math.log(scores.keys + 1)
    result = within(op, size, q, k, slopes, count=op.span(q.shape[-1])[1] + scores.keys)
    return result.but(pinf=True, ninf=True) if may_have_no_key and op.proving else result


@model("fxlint::attention_weights", Trait.UNDETERMINED)
def attention_weights(op: Call, q: Range, k: Range, scale: Any) -> Range:
    """Flash attention's weights, with a minus sign on those that dropout has dropped."""
    return within(op, 1.0, wild=Attention(op, q, k, k, None, 0.0, False, scale).is_wild)


@model(
    "_scaled_dot_product_flash_attention.default",
    "_scaled_dot_product_flash_attention_for_cpu",
    Trait.ATTENTION,
)
def flash_attention(
    op: Call,
    q: Range,
    k: Range,
    v: Range,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *_: Any,
    attn_mask: Range | None = None,
    scale: Any = None,
) -> list[Range | None]:
    return Attention(op, q, k, v, attn_mask, dropout_p, is_causal, scale).with_log_sums()


@model("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention", Trait.ATTENTION)
def biased_attention(
    op: Call,
    q: Range,
    k: Range,
    v: Range,
    bias: Range | None,
    wants_log_sums: bool,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *_: Any,
    scale: Any = None,
) -> list[Range | None]:
    return Attention(op, q, k, v, bias, dropout_p, is_causal, scale).with_log_sums()


@model("_scaled_dot_product_flash_attention_for_cpu_backward", "_scaled_dot_product_flash_attention_backward")
def flash_attention_backward(
    op: Call,
    grad: Range,
    q: Range,
    k: Range,
    v: Range,
    *saved: Any,
    attn_mask: Range | None = None,
    scale: Any = None,
) -> list[Range]:
    dropout_p, is_causal = saved[2:4] if "cpu" in op.name else saved[6:8]
    return Attention(op, q, k, v, attn_mask, dropout_p, is_causal, scale).gradients(grad)


@model("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(
    op: Call, grad: Range, q: Range, k: Range, v: Range, bias: Range | None, *saved: Any, scale: Any = None
) -> list[Range]:
    dropout_p, _, *is_causal = saved[4:]
    return Attention(op, q, k, v, bias, dropout_p, any(is_causal), scale).gradients(grad)


@model("_scaled_dot_product_cudnn_attention_backward")
def cudnn_attention_backward(
    op: Call, grad: Range, q: Range, k: Range, v: Range, *saved: Any, scale: Any = None
) -> list[Range]:
    bias, (dropout_p, is_causal) = saved[4], saved[9:11]
    return Attention(op, q, k, v, bias, dropout_p, is_causal, scale).gradients(grad)
