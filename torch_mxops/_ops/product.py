"""prod and nanprod of floats."""

from typing import Any

import torch
from torch import Tensor

from torch_mxops._ops.operator import NO_MORE, Gradients, define
from torch_mxops._ops.shapes import as_rows, empty_like, reduced_shape, wide_dtype


def _composite(
    x: Tensor, dims: int, keepdim: bool, skips_nan: bool, dtype: torch.dtype | None
) -> Tensor:
    factors = as_rows(x, dims).to(wide_dtype(x))
    if skips_nan:
        factors = factors.masked_fill(factors.isnan(), 1)
    return factors.prod(-1).to(dtype or x.dtype).view(reduced_shape(x, dims, keepdim))


def _backward_composite(gradient: Tensor, x: Tensor, dims: int, skips_nan: bool) -> Tensor:
    def objective(x: Tensor) -> Tensor:
        product = _composite(x, dims, False, skips_nan, wide_dtype(x))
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
    fake=lambda x, dims, keepdim, skips_nan, dtype: x.new_empty(
        reduced_shape(x, dims, keepdim), dtype=dtype
    ),
    composite=_composite,
    save=_save,
    backward=_backward,
)
