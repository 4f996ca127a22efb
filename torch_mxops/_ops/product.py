"""prod and nanprod. The kernels take floats only."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_mxops._ops.operator import NO_MORE, Gradients, define
from torch_mxops._ops.shapes import as_rows, empty_like, empty_reduced, reduced_shape, wide_dtype

_RUN = 128  # mantissas whose product stays in range


def _times_two_to(x: Tensor, exponent: Tensor) -> Tensor:
    """In two steps, since the power alone may be out of range."""
    limit = -2 * math.log2(torch.finfo(x.dtype).tiny)
    exponent = exponent.clamp(-limit, limit)
    half = (exponent / 2).floor()
    return x * half.exp2() * (exponent - half).exp2()


def _float_product(factors: Tensor) -> Tensor:
    """Along the last axis, with the exponents summed apart."""
    total = factors.new_zeros(())
    while True:
        exponents = factors.detach().abs().log2().round().nan_to_num(0, 0, 0)
        factors, total = _times_two_to(factors, -exponents), total + exponents.sum(-1)
        if factors.shape[-1] <= _RUN:
            return _times_two_to(factors.prod(-1), total)
        padded = F.pad(factors, (0, -factors.shape[-1] % _RUN), value=1)
        factors = padded.unflatten(-1, (-1, _RUN)).prod(-1)


def composite(
    x: Tensor, dims: int, keepdim: bool, skips_nan: bool, dtype: torch.dtype | None
) -> Tensor:
    rows = as_rows(x, dims)
    if x.is_floating_point():
        rows = rows.masked_fill(rows.isnan(), 1) if skips_nan else rows
        result = _float_product(rows.to(wide_dtype(x)))
    else:
        result = rows.prod(-1)
    return result.to(dtype or x.dtype).view(reduced_shape(x, dims, keepdim))


def _backward_composite(gradient: Tensor, x: Tensor, dims: int, skips_nan: bool) -> Tensor:
    def objective(x: Tensor) -> Tensor:
        product = composite(x, dims, False, skips_nan, wide_dtype(x))
        return (product * gradient.reshape(product.shape)).sum()

    return torch.func.grad(objective)(x)


product_backward = define(
    "product_backward(Tensor gradient, Tensor x, int dims, bool skips_nan) -> Tensor",
    fake=lambda gradient, x, dims, skips_nan: empty_like(x),
    composite=_backward_composite,
)


def _save(
    ctx: Any, y: Tensor, x: Tensor, dims: int, keepdim: bool, skips_nan: bool, dtype: Any = None
) -> None:
    ctx.save_for_backward(x)
    ctx.settings = dims, skips_nan


def _backward(ctx: Any, gradient: Tensor) -> Gradients:
    return product_backward(gradient, *ctx.saved_tensors, *ctx.settings), *NO_MORE


product = define(
    "product(Tensor x, int dims, bool keepdim, bool skips_nan, ScalarType? dtype=None) -> Tensor",
    fake=lambda x, dims, keepdim, skips_nan, dtype: empty_reduced(x, dims, keepdim, dtype),
    composite=composite,
    save=_save,
    backward=_backward,
)
