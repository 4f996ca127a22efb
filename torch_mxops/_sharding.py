"""DTensor arguments: each rank runs the ordinary op on its own shard.

Axes carry labels, as in einsum; None marks an axis that must stay whole, or that broadcasts.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_mxops._ops import extreme as extreme_ops
from torch_mxops._ops import product as product_ops
from torch_mxops._ops import softmax as softmax_ops
from torch_mxops._ops import sum as sum_ops
from torch_mxops._ops.shapes import axes_of, kept_axes, reduced_shape, row_size

Labels = Sequence[Hashable]


class Split:
    """For each mesh dim, the label that it shards, if any. Any other sharding is gathered."""

    def __init__(
        self, operands: Sequence[tuple[Tensor, Labels]], allowed: Container[Hashable]
    ) -> None:
        sharded = [(x, labels) for x, labels in operands if isinstance(x, DTensor)]
        self.mesh = sharded[0][0].device_mesh
        self.labels: list[Hashable] = []
        for mesh_dim in range(self.mesh.ndim):
            placed = [(x.placements[mesh_dim], labels) for x, labels in sharded]
            offered = [labels[place.dim] for place, labels in placed if type(place) is Shard]
            self.labels.append(next((label for label in offered if label in allowed), None))

    def _placements(self, labels: Labels, otherwise: Placement) -> list[Placement]:
        return [
            Replicate()
            if label is None
            else Shard(labels.index(label))
            if label in labels
            else otherwise
            for label in self.labels
        ]

    def local(self, x: Any, labels: Labels) -> Any:
        """This rank's part of x. A plain tensor counts as the same on every rank."""
        if x is None:
            return None
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim)
        placed = x.redistribute(self.mesh, self._placements(labels, Replicate()))
        # Ranks that share a copy each contribute part of its gradient.
        return placed.to_local(grad_placements=self._placements(labels, Partial()))

    def local_broadcast(self, x: Tensor | None, like: Tensor, axes: Sequence[int]) -> Any:
        """For an operand whose axes are the last of `like`'s `axes`, or have size 1."""
        if x is None:
            return None
        pairs = list(zip(x.shape[::-1], axes[::-1], strict=False))[::-1]
        return self.local(x, [axis if size == like.shape[axis] else None for size, axis in pairs])

    def whole(
        self, local: Tensor, labels: Labels, shape: Sequence[int], summed: bool = False
    ) -> DTensor:
        """With `summed`, ranks that hold the same part are added up; otherwise they must agree."""
        stride = torch.empty(shape, device="meta").stride()
        placements = self._placements(labels, Partial() if summed else Replicate())
        result = DTensor.from_local(
            local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=stride
        )
        return result.redistribute(self.mesh, self._placements(labels, Replicate()))

    def stack_shards(self, local: Tensor, label: Hashable) -> Tensor:
        """`local` from every rank that holds a shard of `label`, along a new first axis."""
        placements = [Shard(0) if mine == label else Replicate() for mine in self.labels]
        return DTensor.from_local(local[None], self.mesh, placements).full_tensor()

    def start_of(self, label: Hashable, size: int) -> int:
        start = 0
        for mesh_dim, mine in enumerate(self.labels):
            if mine == label:
                chunk = -(-size // self.mesh.size(mesh_dim))
                skipped = min(size, chunk * self.mesh.get_local_rank(mesh_dim))
                start, size = start + skipped, min(chunk, size - skipped)
        return start


def _result_labels(x: Tensor, dims: int, keepdim: bool) -> Labels:
    return (
        [None if dims >> axis & 1 else axis for axis in range(x.ndim)]
        if keepdim
        else kept_axes(x, dims)
    )


def softmax(
    x: Tensor, dim: int, kind: int, dtype: Any, temperature: float, *tensors: Any
) -> Tensor:
    axes, rows = range(x.ndim), kept_axes(x, 1 << dim)
    split = Split([(x, axes)], rows)
    options = [
        split.local_broadcast(t, x, where)
        for t, where in zip(tensors, (rows, rows, axes), strict=True)
    ]
    return split.whole(
        softmax_ops.softmax(split.local(x, axes), dim, kind, dtype, temperature, *options),
        axes,
        x.shape,
    )


def _reduce_whole_rows(
    op: Callable[..., Tensor], x: Tensor, dims: int, keepdim: bool, *rest: Any
) -> Tensor:
    split = Split([(x, range(x.ndim))], kept_axes(x, dims))
    rest = tuple(split.local(value, []) if isinstance(value, Tensor) else value for value in rest)
    result = op(split.local(x, range(x.ndim)), dims, keepdim, *rest)
    return split.whole(result, _result_labels(x, dims, keepdim), reduced_shape(x, dims, keepdim))


def extreme(*args: Any) -> Tensor:
    return _reduce_whole_rows(extreme_ops.extreme, *args)


def arg_extreme(*args: Any) -> Tensor:
    return _reduce_whole_rows(extreme_ops.arg_extreme, *args)


def product(*args: Any) -> Tensor:
    return _reduce_whole_rows(product_ops.product, *args)


def sum(x: Tensor, dims: int, keepdim: bool, kind: int, dtype: Any) -> Tensor:
    axes = range(x.ndim)
    split = Split([(x, axes)], axes)
    crossing = [axis for axis in axes_of(dims, x.ndim) if axis in split.labels]
    if not crossing:
        return _reduce_whole_rows(sum_ops.sum, x, dims, keepdim, kind, dtype)
    # Each rank reduces its shard to float64, and then every rank reduces those.
    local, dtype = split.local(x, axes), dtype or x.dtype
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    count = row_size(local, dims)
    result = sum_ops.sum(local, dims, keepdim, kind if count else sum_ops.SUM, wide)
    if kind == sum_ops.MEAN:
        result = result * result.new_full((), count).div(row_size(x, dims))
    if kind in (sum_ops.MEAN, sum_ops.NANSUM):
        kind = sum_ops.SUM
    for axis in crossing:
        result = sum_ops.sum(split.stack_shards(result, axis), 1, False, kind)
    return split.whole(
        result.to(dtype), _result_labels(x, dims, keepdim), reduced_shape(x, dims, keepdim)
    )


def contract(
    local_product: Callable[..., Tensor],
    a: Tensor,
    b: Tensor,
    transpose_a: bool,
    transpose_b: bool,
    bias: Tensor | None,
    dtype: Any,
    batch_rank: int = 0,
) -> Tensor:
    batch = [f"batch{i}" for i in range(batch_rank)]
    rows, columns = (
        [f"{name}{i}" for i in range(x.ndim - batch_rank - 1)] for name, x in (("m", a), ("n", b))
    )
    of_a = batch + (["k", *rows] if transpose_a else [*rows, "k"])
    of_b = batch + ([*columns, "k"] if transpose_b else ["k", *columns])
    sizes = dict(zip(of_a + of_b, a.shape + b.shape, strict=True))
    labels = batch + rows + columns
    shape = [sizes[label] for label in labels]
    split = Split([(a, of_a), (b, of_b)], sizes)
    operands = split.local(a, of_a), split.local(b, of_b), transpose_a, transpose_b
    if bias is not None:
        bias = bias.expand(shape[-1:] if columns else ())
    if "k" not in split.labels:
        return split.whole(
            local_product(*operands, split.local(bias, columns), dtype), labels, shape
        )
    partial = local_product(*operands, None, torch.promote_types(a.dtype, torch.float32))
    total: Tensor = split.whole(partial, labels, shape, summed=True)
    if bias is not None:
        total = total + (
            bias if isinstance(bias, DTensor) else DTensor.from_local(bias, split.mesh)
        )
    return total.to(dtype or a.dtype)
