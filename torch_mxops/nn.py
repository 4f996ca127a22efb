"""Modules interchangeable with torch.nn's: the same arguments, state dicts and result dtypes."""

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mxops as mx
from torch_mxops._checks import FLOATS

__all__ = ["CrossEntropyLoss", "Linear", "LogSoftmax", "Softmax", "Softmin"]


def _is_dense_float(x: Tensor) -> bool:
    return x.dtype in FLOATS and x.layout is torch.strided and not x.is_nested


def _dim(name: str, dim: int | None, x: Tensor) -> int:
    return F._get_softmax_dim(name, x.ndim, 5) if dim is None else dim  # type: ignore[attr-defined]


def loss_dtype(logits: Tensor) -> torch.dtype:
    """What F.cross_entropy returns."""
    widens = not logits.is_meta and torch.is_autocast_enabled(logits.device.type)
    return torch.promote_types(logits.dtype, torch.float32) if widens else logits.dtype


class Softmax(torch.nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        if not _is_dense_float(input):
            return super().forward(input)
        return mx.softmax(input, _dim("softmax", self.dim, input)).contiguous()


class LogSoftmax(torch.nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        if not _is_dense_float(input):
            return super().forward(input)
        return mx.log_softmax(input, _dim("log_softmax", self.dim, input)).contiguous()


class Softmin(torch.nn.Softmin):
    def forward(self, input: Tensor) -> Tensor:
        if not _is_dense_float(input):
            return super().forward(input)
        return mx.softmin(input, _dim("softmin", self.dim, input)).contiguous()


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """Class indices use the fused kernels; class probabilities go to torch."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point() or not _is_dense_float(input):
            return super().forward(input, target)
        return mx.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            dtype=loss_dtype(input),
        )


class Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # Wider products are torch's own in any case.
        is_wide = input.itemsize > 2 and not torch._C._is_any_autocast_enabled()
        if is_wide or not _is_dense_float(input) or not _is_dense_float(self.weight):
            return super().forward(input)
        return mx.linear(input, self.weight, self.bias)
