"""The plain-torch core of the softmax family and the per-token functions."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_mxops._ops.shapes import against, wide_dtype


class Distribution(NamedTuple):
    """All in the wide dtype, with the softmax axis kept. `log_p` is finite where p is 0, so that
    products with it, and their derivatives, are 0 there rather than NaN."""

    takes_part: Tensor
    possible: Tensor  # takes part, and is not -inf
    p: Tensor
    log_p: Tensor
    top: Tensor
    log_sum: Tensor  # of exp(z)
    temperature: Tensor | float

    def log_probabilities(self) -> Tensor:
        spoiled = self.takes_part & self.log_sum.isnan()
        return torch.where(self.possible | spoiled, self.log_p, -torch.inf)


def positions_taking_part(
    x: Tensor, dim: int, length: Tensor | None, mask: Tensor | None
) -> Tensor:
    keep = torch.ones((), dtype=torch.bool, device=x.device) if mask is None else mask
    if length is not None:
        position = torch.arange(x.shape[dim], device=x.device)
        keep = keep & (position.view(-1, *[1] * (x.dim() - 1 - dim)) < against(length, x, 1 << dim))
    return keep.expand(x.shape)


def row_temperature(
    x: Tensor, dim: int, temperature: float, temperatures: Tensor | None
) -> Tensor | float:
    if temperatures is None:
        return temperature
    t = against(temperatures.to(wide_dtype(x)), x, 1 << dim)
    return torch.where((t > 0) & t.isfinite(), t, torch.nan)


def distribution(
    x: Tensor,
    dim: int,
    temperature: float,
    temperatures: Tensor | None,
    length: Tensor | None,
    mask: Tensor | None,
) -> Distribution:
    """x must have at least one dim."""
    keep = positions_taking_part(x, dim, length, mask)
    t = row_temperature(x, dim, temperature, temperatures)
    x = x.to(wide_dtype(x))
    possible = keep & (x != -torch.inf)
    candidates = torch.where(possible, x.detach(), -torch.inf)
    top = (
        candidates.amax(dim, keepdim=True)
        if x.shape[dim]
        else candidates.sum(dim, True) - torch.inf
    )
    # Halved, since the difference can overflow.
    z = torch.where(possible, x / 2 - top / 2, 0) / t * 2
    # Summing exp(z) - 1 at the top keeps a tiny remainder.
    is_top = possible & (z == 0)
    terms = torch.where(possible, torch.where(is_top, z.expm1(), z.exp()), 0)
    rest = terms.sum(dim, keepdim=True) + (is_top.sum(dim, keepdim=True) - 1).clamp(min=0)
    hopeless = keep.any(dim, keepdim=True) & (top == -torch.inf)
    log_sum = torch.where(hopeless, torch.nan, rest.log1p())
    log_p = z - log_sum
    p = torch.where(possible | (keep & log_sum.isnan()), log_p.exp(), 0)
    return Distribution(keep, possible, p, log_p, top, log_sum, t)


def stats_dtype(
    x: Tensor, dim: int, temperature: float, *dtypes: torch.dtype | None
) -> torch.dtype:
    """The rule of needs_double in csrc/binding/logits.h."""
    wide = torch.float64 in (x.dtype, *dtypes) or not 2.0**-60 <= temperature <= 2.0**60
    return torch.float64 if wide or (x.dim() and x.shape[dim] > 2**31 - 2**20) else torch.float32


def temperature_gradient(per_row: Tensor, temperatures: Tensor) -> Tensor:
    shape = temperatures.shape if per_row.dim() else ()
    return per_row.sum_to_size(shape).view_as(temperatures).to(temperatures.dtype)
