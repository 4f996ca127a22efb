"""pick, and the broadcasts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_mxops import _checks as check
from torch_mxops._checks import FLOATS, INDICES, LAST, NO
from torch_mxops._ops.operator import is_distributed, is_transformed
from torch_mxops._ops.shapes import wide_dtype
from torch_mxops._ops.sum import sum_to_shape


def _wrapped(index: Tensor, size: int) -> Tensor:
    """The exact remainder, for indices beyond int64 too."""
    if index.is_floating_point():
        return index.detach().to(wide_dtype(index)).trunc().remainder(size).nan_to_num(0).long()
    signed = index.long()
    if index.dtype == torch.uint64:
        signed = signed.remainder(size) + (signed < 0) * (2**62 % size * 4)
    return signed.remainder(size)


def _positions(index: Tensor, size: int, mode: str) -> Tensor:
    if mode == "wrap":
        return _wrapped(index, size)
    if index.dtype != torch.int64:
        index = check.as_index(index).long()
    if mode == "clip":
        return index.clamp(0, size - 1)
    # Under torch.func the values cannot be read here, and gather makes its own check.
    if not is_transformed():
        message = f"index has a value outside [0, {size - 1}], and mode is 'raise'"
        check.require_all((index >= 0) & (index < size), message)
    return index


def pick(
    x: Tensor,
    index: Tensor,
    dim: int = LAST,
    keepdim: bool = NO,
    *,
    mode: str = "clip",
    axis: int = LAST,
    keepdims: bool = NO,
) -> Tensor:
    """One element along `dim` for each row. `index` has x's shape with `dim` removed or set to 1.

    Float indices truncate. Out of range, "clip" takes the nearest end (so -1 is the first
    element), "wrap" takes the remainder, and "raise" refuses.
    """
    check.tensor("x", x, None)
    check.tensor("index", index, (*INDICES, *FLOATS), x)
    dim = check.dim(check.either(dim, axis, LAST, "dim and axis"), x.ndim)
    keepdim = check.flag("keepdim", check.either(keepdim, keepdims, NO, "keepdim and keepdims"))
    check.choice("mode", mode, ("clip", "wrap", "raise"))
    shape, given = [*x.shape] or [1], [*index.shape]
    size, shape[dim] = shape[dim], 1
    if len(given) != len(shape) and given == shape[:dim] + shape[dim + 1 :]:
        index = index.unsqueeze(dim)
    elif given != shape:
        raise ValueError(
            f"index has shape {tuple(given)}; it must be {(*shape[:dim], *shape[dim + 1 :])} or "
            f"{tuple(shape)}"
        )
    if size == 0 and index.numel():
        raise IndexError(
            f"x has shape {tuple(x.shape)}, so there is nothing to pick along dim {dim}"
        )
    picked = x.gather(dim, _positions(index, size or 1, mode))
    return picked if keepdim and x.ndim else picked.squeeze(dim)


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int]) -> Tensor:
        ctx.shape = x.shape
        return x.expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_to_shape(gradient, ctx.shape), None


def _broadcast(x: Tensor, shape: list[int], name: str) -> Tensor:
    old = [1] * (len(shape) - x.ndim) + [*x.shape]
    if len(shape) < x.ndim or [
        new for size, new in zip(old, shape, strict=True) if new < 0 or (size != 1 and size != new)
    ]:
        raise ValueError(
            f"{name} asks for shape {tuple(shape)} from x of shape {tuple(x.shape)}; only axes of "
            "size 1 can change, and no size can be negative"
        )
    if x.requires_grad and x.dtype in FLOATS and not is_distributed(x) and not is_transformed():
        return _Broadcast.apply(x, shape)
    return x.expand(shape)


def _broadcast_axes(x: Tensor, axes: list[int], sizes: list[int], names: str) -> Tensor:
    if len(axes) != len(sizes):
        raise ValueError(
            f"{names} have {len(axes)} and {len(sizes)} entries; they must have as many"
        )
    shape = [*x.shape] or [1] * len(axes)
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    return _broadcast(x, shape, names)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of x with `shape`, in which 0 keeps x's size. The gradient is a wide sum."""
    check.tensor("x", x, None)
    sizes = check.integers("shape", shape)
    added = len(sizes) - x.dim()
    kept = [
        x.shape[i - added] if size == 0 and i >= added >= 0 else size
        for i, size in enumerate(sizes)
    ]
    return _broadcast(x, kept, "shape")


def broadcast_axis(x: Tensor, axis: int | Sequence[int], size: int | Sequence[int]) -> Tensor:
    """A view of x in which each `axis`, of size 1, has the matching `size`."""
    check.tensor("x", x, None)
    axes = check.distinct_dims(axis, x.dim(), "axis")
    return _broadcast_axes(x, axes, check.integers("size", size), "axis and size")


def broadcast_like(
    x: Tensor,
    other: Tensor,
    lhs_axes: int | Sequence[int] | None = None,
    rhs_axes: int | Sequence[int] | None = None,
) -> Tensor:
    """A view of x with `other`'s shape, or with only lhs_axes sized as `other`'s rhs_axes."""
    check.tensor("x", x, None)
    check.tensor("other", other, None)
    if lhs_axes is None and rhs_axes is None:
        return _broadcast(x, list(other.shape), "other")
    if lhs_axes is None or rhs_axes is None:
        raise ValueError("give both lhs_axes and rhs_axes, or neither")
    shape = [*other.shape] or [1]
    sizes = [
        shape[check.dim(axis, other.dim(), "rhs_axes")]
        for axis in check.integers("rhs_axes", rhs_axes)
    ]
    return _broadcast_axes(
        x, check.distinct_dims(lhs_axes, x.dim(), "lhs_axes"), sizes, "lhs_axes and rhs_axes"
    )
