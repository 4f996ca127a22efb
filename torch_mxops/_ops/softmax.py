"""softmax, log_softmax and softmin."""

from typing import Any

import torch
from torch import Tensor

from torch_mxops._ops import logits
from torch_mxops._ops.enumeration import Enumeration
from torch_mxops._ops.logits import OPTIONS_SCHEMA, Options
from torch_mxops._ops.routing import Gradients, Operator
from torch_mxops._ops.shapes import against, cast, empty_like, reduced_shape, wide_dtype

_FLOAT16_STEPS = 2.0**24  # subnormal steps in 1


class SoftmaxKind(Enumeration):
    SOFTMAX = 0
    LOG_SOFTMAX = 1
    SOFTMIN = 2


def _signed(x: Tensor, kind: int) -> Tensor:
    return -x if kind == SoftmaxKind.SOFTMIN else x


def _wide_result(
    x: Tensor, dim: int, kind: int, options: Options
) -> tuple[Tensor, logits.Distribution]:
    rows = logits.distribution(_signed(torch.atleast_1d(x), kind), dim, options)
    return rows.log_probabilities() if kind == SoftmaxKind.LOG_SOFTMAX else rows.p, rows


def _composite(x: Tensor, dim: int, kind: int, dtype: torch.dtype | None, *options: Any) -> Tensor:
    y, _ = _wide_result(x, dim, kind, Options(*options))
    return y.to(dtype or x.dtype).view_as(x)


def _builtin(x: Tensor, dim: int, kind: int, dtype: torch.dtype | None, *options: Any) -> Tensor:
    z, selected = logits.builtin_logits(_signed(x, kind), dim, dtype, Options(*options))
    is_log = kind == SoftmaxKind.LOG_SOFTMAX
    y = torch.log_softmax(z, dim) if is_log else torch.softmax(z, dim)
    if selected is not None:
        y = torch.where(selected, y, -torch.inf if is_log else 0)
    return cast(y, dtype or x.dtype)


def _wide_gradient(
    dy: Tensor, y: Tensor, dim: int, kind: int, options: Options, underflow: Tensor | None = None
) -> Tensor:
    is_log = kind == SoftmaxKind.LOG_SOFTMAX
    y = torch.atleast_1d(y).to(wide_dtype(y))
    takes_part = logits.positions_taking_part(y, dim, options)
    dy = torch.where(takes_part, dy.to(y.dtype), 0)
    p = torch.where(takes_part, y.exp() if is_log else y, 0)
    weighted = dy if is_log else p * dy
    total = p.sum(dim, keepdim=True)
    weighted_total = weighted.sum(dim, keepdim=True)
    if underflow is not None:
        # Which elements lost this weight is not known, so it stands at the mean of dy.
        lost = against(underflow, y, 1 << dim)
        mean = dy.sum(dim, keepdim=True) / takes_part.sum(dim, keepdim=True).clamp(min=1)
        lost = torch.where(lost.isfinite() & mean.isfinite(), lost, 0)
        total, weighted_total = total + lost, weighted_total + lost * mean.nan_to_num(0, 0, 0)
    dz = weighted - p * (weighted_total / torch.where(total == 0, 1, total))
    dx = dz / logits.row_temperature(y, dim, options)
    return torch.where(takes_part, _signed(dx, kind), 0)


def _backward_composite(
    dy: Tensor, y: Tensor, dim: int, kind: int, dtype: torch.dtype | None, *rest: Any
) -> Tensor:
    *options, underflow = rest
    dx = _wide_gradient(dy, y, dim, kind, Options(*options), underflow)
    return dx.to(dtype or y.dtype).view_as(y)


def _with_underflow_composite(
    x: Tensor, dim: int, kind: int, *options: Any
) -> tuple[Tensor, Tensor]:
    p, _ = _wide_result(x, dim, kind, Options(*options))
    rounded = (p * _FLOAT16_STEPS).round() / _FLOAT16_STEPS
    return p.to(x.dtype).view_as(x), (p - rounded).sum(dim).detach().float()


def _with_underflow_fake(x: Tensor, dim: int, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_like(x), x.new_empty(reduced_shape(x, 1 << dim), dtype=torch.float32)


def _from_input_composite(
    dy: Tensor, x: Tensor, dim: int, kind: int, wants_temperature: bool, *rest: Any
) -> tuple[Tensor, Tensor]:
    options = Options(*rest)
    y, rows = _wide_result(x, dim, kind, options)
    dx = _wide_gradient(dy, y, dim, kind, options)
    per_row = x.new_empty(0)
    if wants_temperature:
        # dx sums to 0 along a row, so log p can stand in for x / T.
        per_row = -_signed(torch.where(rows.possible, dx * rows.log_p, 0).sum(dim), kind)
    return dx.to(x.dtype).view_as(x), per_row.to(logits.stats_dtype(x, dim, None, options))


def _from_input_fake(
    dy: Tensor, x: Tensor, dim: int, kind: int, wants_temperature: bool, *options: Any
) -> tuple[Tensor, Tensor]:
    shape = reduced_shape(x, 1 << dim) if wants_temperature else [0]
    dtype = logits.stats_dtype(x, dim, None, Options(*options))
    return empty_like(x), x.new_empty(shape, dtype=dtype)


class MxSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dim: int,
        kind: int,
        dtype: torch.dtype | None = None,
        temperature: float = 1.0,
        temperatures: Tensor | None = None,
        length: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        # Backward starts from x where the result is too coarse for the gradient's bound.
        from_input = has_underflow = False
        if temperatures is not None and temperatures.requires_grad:
            from_input = True
        elif dtype is not None and dtype != x.dtype:
            from_input = dtype.itemsize <= x.itemsize
        elif x.itemsize == 2:
            from_input = kind == SoftmaxKind.LOG_SOFTMAX  # exp would magnify its rounding
            has_underflow = not from_input and x.dtype == torch.float16

        if has_underflow:
            y, underflow = softmax_with_underflow.kernel(
                x, dim, kind, temperature, temperatures, length, mask
            )
        else:
            y = softmax.kernel(x, dim, kind, dtype, temperature, temperatures, length, mask)
            underflow = None
        ctx.save_for_backward(x if from_input else y, underflow, temperatures, length, mask)
        ctx.dim, ctx.kind, ctx.temperature = dim, kind, temperature
        ctx.from_input = from_input
        ctx.dx_dtype = None if dtype is None else x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        saved, underflow, temperatures, length, mask = ctx.saved_tensors
        options = ctx.temperature, temperatures, length, mask
        if not ctx.from_input:
            dx = softmax_backward(dy, saved, ctx.dim, ctx.kind, ctx.dx_dtype, *options, underflow)
            return softmax.input_gradient(dx)
        wants_temperature = logits.needs_gradient(temperatures)
        dx, per_row = softmax_backward_from_input(
            dy, saved, ctx.dim, ctx.kind, wants_temperature, *options
        )
        if temperatures is None or not wants_temperature:
            return softmax.input_gradient(dx)
        return softmax.gradients(
            x=dx, temperatures=logits.temperature_gradient(per_row, temperatures)
        )


softmax: Operator = Operator(
    f"softmax(Tensor x, int dim, int kind, ScalarType? dtype=None, {OPTIONS_SCHEMA}) -> Tensor",
    fake=lambda x, dim, kind, dtype, *options: empty_like(x, dtype),
    composite=_composite,
    builtin=_builtin,
    autograd=MxSoftmax,
)
# For float16. The second result is the probability that each row lost among the subnormals.
softmax_with_underflow: Operator = Operator(
    f"softmax_with_underflow(Tensor x, int dim, int kind, {OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
    fake=_with_underflow_fake,
    composite=_with_underflow_composite,
)
softmax_backward: Operator = Operator(
    "softmax_backward(Tensor gradient, Tensor y, int dim, int kind, ScalarType? dtype=None,"
    f" {OPTIONS_SCHEMA}, Tensor? underflow=None) -> Tensor",
    fake=lambda dy, y, dim, kind, dtype, *options: empty_like(y, dtype),
    composite=_backward_composite,
)
softmax_backward_from_input: Operator = Operator(
    "softmax_backward_from_input(Tensor gradient, Tensor x, int dim, int kind,"
    f" bool wants_temperature_gradient, {OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
    fake=_from_input_fake,
    composite=_from_input_composite,
)
