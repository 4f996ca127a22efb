"""Shapes, layouts and dtypes that follow from an input and its reduced axes (a bit mask)."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false


def axes_of(dims: int, rank: int) -> list[int]:
    return [axis for axis in range(rank) if dims >> axis & 1]


def kept_axes(x: Tensor, dims: int) -> list[int]:
    return axes_of(~dims, x.dim())


def reduced_shape(x: Tensor, dims: int, keepdim: bool = False) -> list[int]:
    if keepdim:
        return [1 if dims >> axis & 1 else size for axis, size in enumerate(x.shape)]
    return [size for axis, size in enumerate(x.shape) if not dims >> axis & 1]


def row_size(x: Tensor, dims: int) -> int:
    size = 1
    for axis in axes_of(dims, x.dim()):
        size *= x.shape[axis]
    return size


def as_rows(x: Tensor, dims: int) -> Tensor:
    """x with the reduced axes flattened into a last one."""
    order = kept_axes(x, dims) + axes_of(dims, x.dim())
    return x.permute(order).reshape(*reduced_shape(x, dims), row_size(x, dims))


def against(values: Tensor, x: Tensor, dims: int) -> Tensor:
    """One value a row, with the reduced axes put back so that it broadcasts against x."""
    if 0 < values.dim() < x.dim():
        for axis in axes_of(dims, x.dim()):
            values = values.unsqueeze(axis)
    return values


def empty_reduced(x: Tensor, dims: int, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    return x.new_empty(reduced_shape(x, dims, keepdim), dtype=dtype)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The rule of allocate_like in csrc/binding/tensor.h."""
    moving = [
        axis
        for axis in range(x.dim())
        if not guard_or_false(x.shape[axis] <= 1) and not guard_or_false(x.stride(axis) == 0)
    ]
    order = list(range(x.dim()))
    for i, slow in reversed(list(enumerate(moving))):
        for other in reversed(moving[:i]):
            if guard_or_false(x.stride(order[other]) < x.stride(order[slow])):
                order[slow], order[other] = order[other], order[slow]
    return torch.empty_permuted(x.shape, order, dtype=dtype or x.dtype, device=x.device)


def wide_dtype(x: Tensor) -> torch.dtype:
    """What the plain-torch compositions compute in."""
    return torch.float32 if x.is_mps else torch.float64
