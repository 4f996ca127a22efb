"""Per-token functions: one read of the logits, and nothing of their size but the gradient."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from torch_mxops import _checks as check
from torch_mxops._checks import FLOATS, INDICES, LAST, NO
from torch_mxops._ops import token as ops

_REDUCTIONS = ("none", "mean", "sum")


def _result_dtype(logits: Tensor, dtype: Any) -> torch.dtype:
    if dtype is None:
        return torch.float64 if logits.dtype == torch.float64 else torch.float32
    check.dtype(dtype)
    return dtype


def _index(name: str, index: Tensor, logits: Tensor, dim: int) -> Tensor:
    check.tensor(name, index, INDICES, logits)
    shape = logits.shape
    rows = shape[:dim] + shape[dim + 1 :]
    if index.ndim == len(shape) > 0 and index.shape[dim] == 1:
        index = index.squeeze(dim)
    if index.shape != rows:
        raise ValueError(
            f"{name} has shape {tuple(index.shape)}; "
            f"it must have one class a row, in shape {tuple(rows)}"
        )
    return check.as_index(index)


def _dim(name: str, logits: Tensor, dim: Any, axis: Any) -> int:
    check.tensor(name, logits, FLOATS)
    return check.dim(check.either(dim, axis, LAST, "dim and axis"), logits.ndim)


@overload
def log_prob(
    logits: Tensor,
    index: Tensor,
    dim: int = ...,
    *,
    return_entropy: Literal[False] = ...,
    **options: Any,
) -> Tensor: ...
@overload
def log_prob(
    logits: Tensor, index: Tensor, dim: int = ..., *, return_entropy: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def log_prob(  # type: ignore[misc]
    logits: Tensor,
    index: Tensor,
    dim: int = LAST,
    *,
    temperature: float | Tensor | None = None,
    length: Tensor | None = None,
    mask: Tensor | None = None,
    dtype: torch.dtype | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    axis: int = LAST,
) -> Tensor | tuple[Tensor, Tensor]:
    """`log_softmax` at each row's `index`; with `return_entropy`, the pair (log_prob, entropy).

    16-bit logits give float32. Rows at `ignore_index` are not read, and give 0. `length` and
    `mask` select classes, as in `softmax`: an index that they leave out gives -inf.
    """
    dim = _dim("logits", logits, dim, axis)
    kind = (
        ops.LOG_PROB_AND_ENTROPY if check.flag("return_entropy", return_entropy) else ops.LOG_PROB
    )
    value, row_entropy, _ = ops.token(
        *(logits, _index("index", index, logits, dim), dim, kind, _result_dtype(logits, dtype)),
        *check.logit_options(logits, dim, temperature, length, mask),
        check.integer("ignore_index", ignore_index),
    )
    return (value, row_entropy) if return_entropy else value


def entropy(
    logits: Tensor,
    dim: int = LAST,
    *,
    temperature: float | Tensor | None = None,
    length: Tensor | None = None,
    mask: Tensor | None = None,
    dtype: torch.dtype | None = None,
    axis: int = LAST,
) -> Tensor:
    """-sum(p * log p) of p = `softmax`(logits), with 0 * log 0 = 0. 16-bit logits give float32."""
    dim = _dim("logits", logits, dim, axis)
    options = check.logit_options(logits, dim, temperature, length, mask)
    return ops.token(logits, None, dim, ops.ENTROPY, _result_dtype(logits, dtype), *options)[1]


def logsumexp(
    x: Tensor,
    dim: int = LAST,
    keepdim: bool = NO,
    *,
    temperature: float | Tensor | None = None,
    length: Tensor | None = None,
    mask: Tensor | None = None,
    dtype: torch.dtype | None = None,
    axis: int = LAST,
    keepdims: bool = NO,
) -> Tensor:
    """log(sum(exp(x / temperature))) over the positions that take part; -inf if there are none."""
    dim = _dim("x", x, dim, axis)
    keepdim = check.flag("keepdim", check.either(keepdim, keepdims, NO, "keepdim and keepdims"))
    check.dtype(dtype)
    dtype = dtype or check.autocast_dtype(x) or x.dtype
    options = check.logit_options(x, dim, temperature, length, mask)
    value = ops.token(x, None, dim, ops.LOGSUMEXP, dtype, *options)[0]
    return value.unsqueeze(dim) if keepdim and x.ndim else value


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    temperature: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """F.cross_entropy for class indices, with the classes on dim 1. 16-bit logits give float32."""
    check.tensor("logits", logits, FLOATS)
    if logits.ndim == 0:
        raise ValueError("logits is 0-d; it must have shape (C,), (N, C) or (N, C, d1, ...)")
    dim = 1 if logits.ndim > 1 else 0
    smoothing = check.real("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {smoothing}; it must be in [0, 1]")
    if weight is not None:
        check.tensor("weight", weight, FLOATS, logits)
        if weight.shape != (logits.shape[dim],):
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}; it must be ({logits.shape[dim]},)"
            )
        if weight.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "weight requires grad, but the loss is not differentiable in it; detach it"
            )
    elif smoothing:
        weight = torch.ones(logits.shape[dim], dtype=logits.dtype, device=logits.device)
    return ops.token(
        *(
            logits,
            _index("target", target, logits, dim),
            dim,
            ops.CROSS_ENTROPY,
            _result_dtype(logits, dtype),
        ),
        *check.logit_options(logits, dim, temperature, None, None),
        *(check.integer("ignore_index", ignore_index), weight, smoothing),
        check.choice("reduction", reduction, _REDUCTIONS),
    )[0]
