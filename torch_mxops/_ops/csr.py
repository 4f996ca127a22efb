"""Reductions of a CSR matrix, given as its three arrays."""

import torch
from torch import Tensor

from torch_mxops._ops.operator import LIBRARY
from torch_mxops._ops.shapes import wide_dtype
from torch_mxops._ops.sum import MEAN, NORM1, NORM2, safe_root, safe_unit

CHECK_ONLY = -1  # as `axis`


def owners(row_starts: Tensor, column_of: Tensor, axis: int) -> Tensor:
    """For each entry, the element of the result that it belongs to."""
    if axis == 0:
        return column_of
    entries = torch.arange(column_of.numel(), device=column_of.device, dtype=row_starts.dtype)
    return torch.searchsorted(
        row_starts[1:], entries, right=True, out_int32=entries.dtype == torch.int32
    )


def scatter_sum(values: Tensor, owner: Tensor, count: int) -> Tensor:
    # On CUDA this sorts, where index_add would sum in a different order each time.
    result = values.new_zeros(count, *values.shape[1:])
    return (
        result.index_put((owner,), values, accumulate=True)
        if values.is_cuda
        else result.index_add(0, owner, values)
    )


def composite(
    row_starts: Tensor,
    column_of: Tensor,
    values: Tensor,
    columns: int,
    axis: int,
    kind: int,
    dtype: torch.dtype,
) -> Tensor:
    rising = (row_starts.diff() >= 0).all() & (row_starts[0] == 0) & (row_starts[-1] == len(values))
    torch._assert_async(
        rising & ((column_of >= 0) & (column_of < columns)).all(), "malformed CSR matrix"
    )
    if axis == CHECK_ONLY:
        return values.new_empty(0, dtype=dtype)
    rows = len(row_starts) - 1
    count, extent = (columns, rows) if axis == 0 else (rows, columns)
    owner, x = owners(row_starts, column_of, axis), values.to(wide_dtype(values))
    unit = safe_unit(scatter_sum(x.abs(), owner, count))
    x = x / unit[owner]
    total = scatter_sum(
        x.square() if kind == NORM2 else x.abs() if kind == NORM1 else x, owner, count
    )
    return (
        (safe_root(total) if kind == NORM2 else total / extent if kind == MEAN else total) * unit
    ).to(dtype)


def _fake(
    row_starts: Tensor,
    column_of: Tensor,
    values: Tensor,
    columns: int,
    axis: int,
    kind: int,
    dtype: torch.dtype,
) -> Tensor:
    return values.new_empty({0: columns, 1: row_starts.shape[0] - 1}.get(axis, 0), dtype=dtype)


LIBRARY.define(
    "csr_sum(Tensor row_starts, Tensor column_of, Tensor values, int columns, int axis, int kind,"
    " ScalarType dtype) -> Tensor"
)
LIBRARY.impl("csr_sum", composite, "CompositeExplicitAutograd")
torch.library.register_fake("torch_mxops::csr_sum", _fake, lib=LIBRARY)
csr_sum = torch.ops.torch_mxops.csr_sum.default
