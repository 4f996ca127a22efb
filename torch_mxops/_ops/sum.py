"""sum, mean, nansum and norm."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_mxops._ops.operator import NO_MORE, Gradients, define
from torch_mxops._ops.shapes import (
    against,
    as_rows,
    axes_of,
    empty_like,
    empty_reduced,
    reduced_shape,
    wide_dtype,
)

SUM, MEAN, NORM1, NORM2, NANSUM = range(5)


def safe_unit(largest: Tensor) -> Tensor:
    """A power of two to divide by, which keeps sums and squares of such values in range."""
    step = 2.0 ** (600 if largest.dtype == torch.float64 else 80)
    one = torch.ones_like(largest)
    return torch.where(
        largest > step**0.6, one * step, torch.where(largest < step**-0.6, one / step, one)
    )


def safe_root(squares: Tensor) -> Tensor:
    """The square root, with derivative 0 at 0."""
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())


def _scaled_rows(x: Tensor, dims: int) -> tuple[Tensor, Tensor]:
    rows = as_rows(x, dims).to(wide_dtype(x))
    unit = safe_unit(rows.detach().abs().sum(-1))
    return rows / unit.unsqueeze(-1), unit


def _composite(x: Tensor, dims: int, keepdim: bool, kind: int, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or x.dtype
    if not dtype.is_floating_point:
        return as_rows(x, dims).sum(-1).to(dtype).view(reduced_shape(x, dims, keepdim))
    rows, unit = _scaled_rows(x.masked_fill(x.isnan(), 0) if kind == NANSUM else x, dims)
    if kind == NORM2:
        total = safe_root(rows.square().sum(-1))
    else:
        total = rows.mean(-1) if kind == MEAN else (rows.abs() if kind == NORM1 else rows).sum(-1)
    return (total * unit).to(dtype).view(reduced_shape(x, dims, keepdim))


def _norm_backward_composite(gradient: Tensor, x: Tensor, dims: int, order: int) -> Tensor:
    slope = x.to(wide_dtype(x))
    if order == 1:
        slope = slope.sign()
    else:
        rows, unit = _scaled_rows(x, dims)
        norm = against(safe_root(rows.square().sum(-1)), x, dims)
        slope = torch.where(
            norm == 0, 0, slope / against(unit, x, dims) / torch.where(norm == 0, 1, norm)
        )
    return (slope * against(gradient, x, dims)).to(x.dtype)


norm_backward = define(
    "norm_backward(Tensor gradient, Tensor x, int dims, int order) -> Tensor",
    fake=lambda gradient, x, dims, order: empty_like(x),
    composite=_norm_backward_composite,
)


def _save(
    ctx: Any,
    y: Tensor,
    x: Tensor,
    dims: int,
    keepdim: bool,
    kind: int,
    dtype: torch.dtype | None = None,
) -> None:
    if kind not in (SUM, MEAN):
        ctx.save_for_backward(x)
    ctx.settings = x.shape, dims, keepdim, kind, dtype and x.dtype


def _backward(ctx: Any, gradient: Tensor) -> Gradients:
    shape, dims, keepdim, kind, dtype = ctx.settings
    if kind in (NORM1, NORM2):
        order = 1 if kind == NORM1 else 2
        return norm_backward(gradient, *ctx.saved_tensors, dims, order), *NO_MORE
    if kind == MEAN:
        if dtype is not None:
            gradient = gradient.to(torch.promote_types(gradient.dtype, dtype))
        gradient = gradient / math.prod([shape[axis] for axis in axes_of(dims, len(shape))])
    if dtype is not None:
        gradient = gradient.to(dtype)
    # Broadcasting alone restores the axes where they are the leading ones.
    if not keepdim and dims & (dims + 1):
        for axis in axes_of(dims, len(shape)):
            gradient = gradient.unsqueeze(axis)
    if kind == NANSUM:
        gradient = torch.where(ctx.saved_tensors[0].isnan(), 0, gradient)
    return gradient.expand(shape), *NO_MORE


sum = define(
    "sum(Tensor x, int dims, bool keepdim, int kind, ScalarType? dtype=None) -> Tensor",
    fake=lambda x, dims, keepdim, kind, dtype: empty_reduced(x, dims, keepdim, dtype),
    composite=_composite,
    save=_save,
    backward=_backward,
)


def sum_to_shape(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """Undoes a broadcast."""
    added = x.dim() - len(shape)
    dims = 0
    for axis in range(x.dim()):
        if axis < added or shape[axis - added] == 1:
            dims |= 1 << axis
    return sum(x, dims, True, SUM, dtype).view(shape)
