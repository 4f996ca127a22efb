"""Matrix products."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_mxops import _checks as check
from torch_mxops._checks import FLOATS
from torch_mxops._ops.matmul import matmul
from torch_mxops._ops.operator import is_distributed

_SIXTEEN_BIT = (torch.float16, torch.bfloat16)
_CPU = torch.cpu.get_capabilities()
# The 16-bit dtypes that this processor multiplies natively, summing in float32.
NATIVE_PRODUCTS = {
    torch.bfloat16: any(_CPU.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")),
    torch.float16: bool(_CPU.get("amx_fp16")),
}


def _blas_is_faster(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> bool:
    """Whether torch's BLAS beats our kernels on these 16-bit matrices, to the same accuracy."""
    if not (a.is_cpu and NATIVE_PRODUCTS[a.dtype] and torch.backends.mkldnn.is_available()):
        return False
    m, k = (a.shape[-1], a.shape[-2]) if transpose_a else a.shape[-2:]
    n = b.shape[-2 if transpose_b else -1]
    return bool(torch.backends.mkldnn.enabled and min(m, n) > 4 and m * n * k > 32**3)


def _product(
    a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, bias: Tensor | None, dtype: Any
) -> Tensor:
    """Of two matrices, or two 3-d batches."""
    if a.dtype in _SIXTEEN_BIT:
        if dtype is not None and dtype != a.dtype:
            return matmul(a, b, transpose_a, transpose_b, bias, torch.float32).to(dtype)
        if not _blas_is_faster(a, b, transpose_a, transpose_b):
            return matmul(a, b, transpose_a, transpose_b, bias)
    elif dtype == torch.float64:
        a, b, bias = a.double(), b.double(), None if bias is None else bias.double()
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    result = torch.matmul(a, b) if bias is None else torch.addmm(bias, a, b)
    return result if dtype is None else result.to(dtype)


def _autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    if kind == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return x
    return x.to(torch.get_autocast_dtype(kind))


def _operands(names: tuple[str, str], a: Tensor, b: Tensor, dtype: Any) -> tuple[Tensor, Tensor]:
    check.tensor(names[0], a, FLOATS)
    check.tensor(names[1], b, FLOATS, None if a.is_cpu and getattr(b, "is_cpu", True) else a)
    if dtype is not None:
        check.dtype(dtype)
    if torch._C._is_any_autocast_enabled():
        a, b = _autocast(a), _autocast(b)
    if a.dtype != b.dtype:
        raise TypeError(
            f"{names[0]} has dtype {a.dtype} and {names[1]} has {b.dtype}; they must have the same"
        )
    return a, b


def _mismatch(names: str, a: Tensor, b: Tensor, rule: str) -> ValueError:
    return ValueError(f"{names} have shapes {tuple(a.shape)} and {tuple(b.shape)}; {rule}")


def _contract(
    a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, bias: Tensor | None, dtype: Any
) -> Tensor:
    if is_distributed(a) or is_distributed(b):
        from torch_mxops import _sharding

        return _sharding.contract(_contract, a, b, transpose_a, transpose_b, bias, dtype)
    if a.ndim == 2 == b.ndim:
        return _product(a, b, transpose_a, transpose_b, bias, dtype)
    if (
        b.ndim <= 2
        and a.ndim <= 2
        and a.dtype not in _SIXTEEN_BIT
        and bias is None
        and dtype is None
    ):
        # torch has quicker routines for vectors than for one-row matrices.
        return torch.matmul(a.t() if transpose_a else a, b.t() if transpose_b else b)
    rows = a.shape[1:] if transpose_a else a.shape[:-1]
    columns = b.shape[:-1] if transpose_b else b.shape[1:]
    m, n, k = math.prod(rows), math.prod(columns), a.shape[0 if transpose_a else -1]
    a = a.reshape((k, m) if transpose_a else (m, k))
    b = b.reshape((n, k) if transpose_b else (k, n))
    return _product(a, b, transpose_a, transpose_b, bias, dtype).view(rows + columns)


def dot(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Contracts a's last axis (first, if transposed) with b's first (last, if transposed).

    16-bit products are summed in float32 and rounded once; dtype=torch.float32 returns that sum.
    """
    a, b = _operands(("a", "b"), a, b, dtype)
    transpose_a, transpose_b = (
        check.flag("transpose_a", transpose_a),
        check.flag("transpose_b", transpose_b),
    )
    if (
        not a.ndim
        or not b.ndim
        or a.shape[0 if transpose_a else -1] != b.shape[-1 if transpose_b else 0]
    ):
        ends = (
            f"a's {'first' if transpose_a else 'last'} and b's {'last' if transpose_b else 'first'}"
        )
        raise _mismatch("a and b", a, b, f"{ends} axis must exist and have the same size")
    return _contract(a, b, transpose_a, transpose_b, None, dtype)


def _contract_batches(
    a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, bias: None, dtype: Any
) -> Tensor:
    if is_distributed(a) or is_distributed(b):
        from torch_mxops import _sharding

        return _sharding.contract(
            _contract_batches, a, b, transpose_a, transpose_b, None, dtype, a.ndim - 2
        )
    if a.ndim == 3:
        return _product(a, b, transpose_a, transpose_b, None, dtype)
    result = _product(a.flatten(0, -3), b.flatten(0, -3), transpose_a, transpose_b, None, dtype)
    return result.view(a.shape[:-2] + result.shape[1:])


def batch_dot(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`dot` of each pair of matrices in two equal batches. The flags swap the last two axes."""
    a, b = _operands(("a", "b"), a, b, dtype)
    transpose_a, transpose_b = (
        check.flag("transpose_a", transpose_a),
        check.flag("transpose_b", transpose_b),
    )
    if a.ndim < 3 or a.ndim != b.ndim or a.shape[:-2] != b.shape[:-2]:
        raise _mismatch(
            "a and b", a, b, "they must have the same rank, at least 3, and the same batch sizes"
        )
    if a.shape[-2 if transpose_a else -1] != b.shape[-1 if transpose_b else -2]:
        raise _mismatch(
            "a and b", a, b, "after any transposes, a must have as many columns as b has rows"
        )
    return _contract_batches(a, b, transpose_a, transpose_b, None, dtype)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, dtype: torch.dtype | None = None
) -> Tensor:
    """F.linear on the engine of `dot`. The bias is added before the one rounding."""
    x, weight = _operands(("x", "weight"), x, weight, dtype)
    if not x.ndim or weight.ndim not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise _mismatch(
            "x and weight", x, weight, "weight must be (out, in) or (in,), and x (..., in)"
        )
    if bias is not None:
        _, bias = _operands(("x", "bias"), x, bias, None)
        if bias.shape not in (weight.shape[:-1], (), (1,)):
            raise _mismatch(
                "bias and weight", bias, weight, "bias must have one value for each output"
            )
    return _contract(x, weight, False, True, bias, dtype)
