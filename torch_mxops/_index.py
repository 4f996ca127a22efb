"""pick, and the broadcasts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_mxops import _checks as check
from torch_mxops._checks import FLOATS, INDICES, LAST, NO
from torch_mxops._ops.operator import is_distributed, is_transformed
from torch_mxops._ops.sum import sum_to_shape


def _positions(index: Tensor, size: int, mode: str) -> Tensor:
    if index.is_floating_point():
        # Brought into range first: a float beyond int64 has no defined cast.
        whole = index.detach().to(torch.float32 if index.is_mps else torch.float64).trunc()
        index = (
            whole.remainder(size).nan_to_num(0)
            if mode == "wrap"
            else whole.nan_to_num(-1).clamp(-1, size)
        )
    index = index.long()
    if mode != "raise":
        return index.clamp(0, size - 1) if mode == "clip" else index.remainder(size)
    outside = ((index < 0) | (index >= size)).any()
    message = f"index has a value outside [0, {size - 1}], and mode is 'raise'"
    if not index.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(~outside, message)
    elif not is_transformed() and outside:
        raise IndexError(message)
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
    dim = check.dim(check.either(dim, axis, LAST, "dim and axis"), x.dim())
    keepdim = check.flag("keepdim", check.either(keepdim, keepdims, NO, "keepdim and keepdims"))
    check.choice("mode", mode, ("clip", "wrap", "raise"))
    rows = torch.atleast_1d(x)
    before, after = tuple(rows.shape[:dim]), tuple(rows.shape[dim + 1 :])
    shape = (*before, 1, *after)
    if index.dim() != rows.dim() and index.shape == before + after:
        index = index.unsqueeze(dim)
    elif index.shape != shape:
        raise ValueError(
            f"index has shape {tuple(index.shape)}; it must be {before + after} or {shape}"
        )
    if rows.shape[dim] == 0 and index.numel():
        raise IndexError(
            f"x has shape {tuple(x.shape)}, so there is nothing to pick along dim {dim}"
        )
    picked = rows.gather(dim, _positions(index, max(rows.shape[dim], 1), mode))
    return picked if keepdim and x.dim() else picked.squeeze(dim)


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int]) -> Tensor:
        ctx.shape = x.shape
        return x.expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_to_shape(gradient, ctx.shape), None


def _broadcast(x: Tensor, shape: list[int], name: str) -> Tensor:
    sizes = zip(x.shape[::-1], shape[::-1], strict=False)
    if (
        len(shape) < x.dim()
        or any(size < 0 for size in shape)
        or not all(old == 1 or old == new for old, new in sizes)
    ):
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
    shape = list(torch.atleast_1d(x).shape if axes else x.shape)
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
    shape = torch.atleast_1d(other).shape
    sizes = [
        shape[check.dim(axis, other.dim(), "rhs_axes")]
        for axis in check.integers("rhs_axes", rhs_axes)
    ]
    return _broadcast_axes(
        x, check.distinct_dims(lhs_axes, x.dim(), "lhs_axes"), sizes, "lhs_axes and rhs_axes"
    )
