"""Products of 16-bit matrices, summed in float32."""

from typing import Any

import torch
from torch import Tensor

from torch_mxops._ops import extreme
from torch_mxops._ops.operator import Gradients, define
from torch_mxops._ops.sum import sum_to_shape

_BIAS = 4


def _fake(
    a: Tensor,
    b: Tensor,
    transpose_a: bool,
    transpose_b: bool,
    bias: Tensor | None,
    dtype: torch.dtype | None,
) -> Tensor:
    return a.new_empty(
        *a.shape[:-2],
        a.shape[-1 if transpose_a else -2],
        b.shape[-2 if transpose_b else -1],
        dtype=dtype,
    )


def _composite(
    a: Tensor,
    b: Tensor,
    transpose_a: bool,
    transpose_b: bool,
    bias: Tensor | None,
    dtype: torch.dtype | None,
) -> Tensor:
    with torch.autocast(a.device.type if not a.is_meta else "cpu", enabled=False):
        product = (a.mT if transpose_a else a).float() @ (b.mT if transpose_b else b).float()
    return (product if bias is None else product + bias).to(dtype or a.dtype)


def _save(ctx: Any, result: Tensor, a: Tensor, b: Tensor, *rest: Any) -> None:
    transpose_a, transpose_b, bias = (*rest, None)[:3]
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
    ctx.settings = transpose_a, transpose_b, a.dtype, b.dtype
    ctx.bias = None
    if bias is not None and ctx.needs_input_grad[_BIAS]:
        ctx.bias = bias.shape, bias.dtype


def uses_cublas(x: Tensor) -> bool:
    return x.is_cuda


def narrow_gradient(gradient: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A float32 gradient as a 16-bit tensor that fills its range, and the factor that restores it.

    cuBLAS wants both operands in one dtype, and a plain cast could overflow or flush to zero.
    """
    everything, values = (1 << gradient.dim()) - 1, gradient.detach()
    sizes = values.abs().nan_to_num_(0, 0)  # an infinity must spoil only its own row
    largest = extreme.extreme(
        sizes, everything, False, False, extreme.ALL, None, sizes.new_zeros(())
    )
    exponent = torch.frexp(largest).exponent
    factor = torch.exp2((exponent - 14).clamp(min=-126).float())
    return (gradient / factor).to(dtype), factor


def _backward(ctx: Any, gradient: Tensor) -> Gradients:
    a, b = ctx.saved_tensors
    transpose_a, transpose_b, a_dtype, b_dtype = ctx.settings
    da = db = None
    dbias = ctx.bias and sum_to_shape(gradient, *ctx.bias)
    factor = None
    if gradient.dtype != a_dtype and uses_cublas(gradient):
        if a_dtype == torch.float16:
            gradient, factor = narrow_gradient(gradient, a_dtype)
        else:
            gradient = gradient.to(a_dtype)

    def product(
        left: Tensor, right: Tensor, flags: tuple[bool, bool], dtype: torch.dtype
    ) -> Tensor:
        if factor is None:
            return matmul(left, right, *flags, None, dtype)
        return (matmul(left, right, *flags, None, torch.float32) * factor).to(dtype)

    if b is not None and transpose_a:
        da = product(b, gradient, (transpose_b, True), a_dtype)
    elif b is not None:
        da = product(gradient, b, (False, not transpose_b), a_dtype)
    if a is not None and transpose_b:
        db = product(gradient, a, (True, transpose_a), b_dtype)
    elif a is not None:
        db = product(a, gradient, (not transpose_a, False), b_dtype)
    return da, db, None, None, dbias, None


matmul = define(
    "matmul(Tensor a, Tensor b, bool transpose_a, bool transpose_b, Tensor? bias=None,"
    " ScalarType? dtype=None) -> Tensor",
    fake=_fake,
    composite=_composite,
    save=_save,
    backward=_backward,
)
