"""log_prob, entropy, logsumexp and cross_entropy: one op, with a kind."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mxops._ops import logits
from torch_mxops._ops.operator import NO_MORE, Gradients, define
from torch_mxops._ops.shapes import against, empty_like, reduced_shape
from torch_mxops._ops.softmax import OPTIONS

LOG_PROB, ENTROPY, LOG_PROB_AND_ENTROPY, LOGSUMEXP, CROSS_ENTROPY = range(5)
NO_REDUCTION, MEAN, SUM = range(3)
TOP_PLANE, SUM_PLANE, PLANES = 0, 1, 5  # as in csrc/ops/token_base.h
_SHARED = f"{OPTIONS}, int ignore_index=-100, Tensor? weight=None, float smoothing=0."


class Arguments(NamedTuple):
    """The forward op's."""

    x: Tensor
    index: Tensor | None  # type: ignore[assignment]
    dim: int
    kind: int
    dtype: torch.dtype
    temperature: float = 1.0
    temperatures: Tensor | None = None
    length: Tensor | None = None
    mask: Tensor | None = None
    ignore_index: int = -100
    weight: Tensor | None = None
    smoothing: float = 0.0
    reduction: int = NO_REDUCTION

    @property
    def has_entropy(self) -> bool:
        return self.kind in (ENTROPY, LOG_PROB_AND_ENTROPY)

    @property
    def stats_dtype(self) -> torch.dtype:
        given = None if self.temperatures is None else self.temperatures.dtype
        return logits.stats_dtype(self.x, self.dim, self.temperature, self.dtype, given)


def _fake(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    a = Arguments(*args)
    rows = reduced_shape(a.x, 1 << a.dim)
    value = [0] if a.kind == ENTROPY else rows if a.reduction == NO_REDUCTION else []
    if a.reduction == MEAN:
        second = a.x.new_empty((), dtype=a.stats_dtype)
    else:
        second = a.x.new_empty(rows if a.has_entropy else [0], dtype=a.dtype)
    return (
        a.x.new_empty(value, dtype=a.dtype),
        second,
        a.x.new_empty(PLANES, *rows, dtype=a.stats_dtype),
    )


def _composite(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    a = Arguments(*args)
    x, dim, mask = torch.atleast_1d(a.x), a.dim, a.mask
    if a.index is not None:
        index = against(a.index.long(), x, 1 << dim).expand(reduced_shape(x, 1 << dim, True))
        counts = index != a.ignore_index
        index = torch.where(counts, index, 0)
        mask = counts if mask is None else mask & counts
    d = logits.distribution(x, dim, a.temperature, a.temperatures, a.length, mask)
    entropy = -torch.where(d.takes_part, d.p * d.log_p, 0).sum(dim, keepdim=True)
    moment, row_weight = d.log_sum - entropy, torch.zeros_like(entropy)

    if a.index is None:
        finite = d.top.isfinite()
        value = torch.where(
            finite, torch.where(finite, d.top, 0) / d.temperature + d.log_sum, d.top
        )
    else:
        # An impossible class still has the gradient that log_softmax gives it.
        log_p = torch.where(d.possible, d.log_p, _impossible(x, d))
        log_p = torch.where(d.takes_part, log_p, -torch.inf)
        value = torch.where(counts, log_p.gather(dim, index), 0)
    if a.kind == CROSS_ENTROPY:
        weight = x.new_ones(x.shape[dim]) if a.weight is None else a.weight
        weight = weight.to(value.dtype)
        row_weight = torch.where(counts, weight[index], 0)
        value = -(1 - a.smoothing) * row_weight * value if a.smoothing < 1 else 0 * row_weight
        if a.smoothing:
            share = weight.view(-1, *[1] * (x.dim() - 1 - dim)) * (a.smoothing / x.shape[dim])
            value = value - (share * torch.where(counts, log_p, 0)).sum(dim, keepdim=True)
            moment = share.sum().expand_as(value)

    total = torch.where(d.top == -torch.inf, 0, d.log_sum.exp())
    stats = torch.stack([d.top, total, moment, row_weight, value]).squeeze(dim + 1)
    second = entropy.squeeze(dim).to(a.dtype) if a.has_entropy else x.new_empty(0, dtype=a.dtype)
    value = x.new_empty(0) if a.kind == ENTROPY else value.squeeze(dim)
    if a.reduction == MEAN:
        value, second = value.sum() / row_weight.sum(), row_weight.sum().to(a.stats_dtype)
    elif a.reduction == SUM:
        value = value.sum()
    return value.to(a.dtype), second, stats.detach().to(a.stats_dtype)


def _impossible(x: Tensor, d: logits.Distribution) -> Tensor:
    t = d.temperature.detach() if isinstance(d.temperature, Tensor) else d.temperature
    return torch.where(d.takes_part & ~d.possible, x.to(d.p.dtype), 0) / t + d.log_p


def _backward_fake(
    value_gradient: Tensor | None,
    entropy_gradient: Tensor | None,
    stats: Tensor,
    total_weight: Tensor | None,
    wants_temperature: bool,
    x: Tensor,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    return empty_like(x), stats.new_empty(stats.shape[1:] if wants_temperature else [0])


def _backward_composite(
    value_gradient: Tensor | None,
    entropy_gradient: Tensor | None,
    stats: Tensor,
    total_weight: Tensor | None,
    wants_temperature: bool,
    x: Tensor,
    index: Tensor | None,
    dim: int,
    kind: int,
    temperature: float,
    temperatures: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    def objective(x: Tensor, temperatures: Tensor) -> Tensor:
        value, entropy, _ = _composite(x, index, dim, kind, stats.dtype, 1.0, temperatures, *rest)
        if total_weight is not None:
            value = value / total_weight
        pairs = (value, value_gradient), (entropy, entropy_gradient)
        return torch.stack([(y * g).sum() for y, g in pairs if g is not None]).sum()

    given = stats.new_full((), temperature) if temperatures is None else temperatures
    rows = given.to(stats.dtype).expand(stats.shape[1:] or given.shape)
    dx, per_row = torch.func.grad(objective, (0, 1))(x, rows)
    return dx, per_row.view(stats.shape[1:]) if wants_temperature else stats.new_empty(0)


token_backward = define(
    "token_backward(Tensor? value_gradient, Tensor? entropy_gradient, Tensor stats,"
    " Tensor? total_weight, bool wants_temperature_gradient, Tensor x, Tensor? index, int dim,"
    f" int kind, {_SHARED}) -> (Tensor, Tensor)",
    fake=_backward_fake,
    composite=_backward_composite,
    lead=5,
)
_TEMPERATURES = Arguments._fields.index("temperatures")


def _save(ctx: Any, result: tuple[Tensor, Tensor, Tensor], *args: Any) -> None:
    a = Arguments(*args)
    value, second, stats = result
    unused = () if a.kind == LOG_PROB_AND_ENTROPY else (value if a.kind == ENTROPY else second,)
    ctx.mark_non_differentiable(stats, *unused)
    ctx.set_materialize_grads(False)
    total_weight = second if a.reduction == MEAN else None
    ctx.save_for_backward(
        stats, total_weight, a.x, a.index, a.temperatures, a.length, a.mask, a.weight
    )
    ctx.settings = a.dim, a.kind, a.temperature, a.ignore_index, a.smoothing


def _backward(
    ctx: Any, value_gradient: Tensor | None, entropy_gradient: Tensor | None, _: None
) -> Gradients:
    if value_gradient is None and entropy_gradient is None:
        return NO_MORE
    stats, total_weight, x, index, temperatures, length, mask, weight = ctx.saved_tensors
    dim, kind, temperature, ignore_index, smoothing = ctx.settings
    wants_temperature = temperatures is not None and ctx.needs_input_grad[_TEMPERATURES]
    dx, per_row = token_backward(
        *(value_gradient, entropy_gradient, stats, total_weight, wants_temperature, x, index, dim),
        *(kind, temperature, temperatures, length, mask, ignore_index, weight, smoothing),
    )
    dt = logits.temperature_gradient(per_row, temperatures) if wants_temperature else None
    return dx, *NO_MORE[1:_TEMPERATURES], dt, *NO_MORE


token = define(
    f"token(Tensor x, Tensor? index, int dim, int kind, ScalarType dtype, {_SHARED},"
    " int reduction=0) -> (Tensor, Tensor, Tensor)",
    fake=_fake,
    composite=_composite,
    save=_save,
    backward=_backward,
)
