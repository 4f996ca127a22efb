"""The per-token functions on DTensors. Shards of the vocabulary exchange a few numbers a row."""

from typing import Any

import torch
from torch import Tensor

import torch_mxops as mx
from torch_mxops._checks import require_all
from torch_mxops._ops import logits
from torch_mxops._ops import token as ops
from torch_mxops._ops.shapes import kept_axes, reduced_shape
from torch_mxops._sharding import Split


def _shard_summary(a: ops.Arguments, start: int, classes: int) -> Tensor:
    """For each row of this shard, in float64: the log-sum-exp, the entropy, the target's scaled
    logit, whether the target takes part, and the smoothing's weighted sum of scaled logits."""
    x, dim, size = a.x, a.dim, a.x.shape[a.dim]
    zeros = x.new_zeros(reduced_shape(x, 1 << dim), dtype=torch.float64)
    length = (
        torch.full_like(zeros, size, dtype=torch.int64)
        if a.length is None
        else a.length.long() - start
    )
    if a.index is not None:
        length = torch.where(a.index == a.ignore_index, 0, length)
    options = a.stats_dtype, a.temperature, a.temperatures, length, a.mask
    t = logits.row_temperature(
        zeros, 0, a.temperature, None if a.temperatures is None else a.temperatures.expand_as(zeros)
    )

    rounded, _, stats = ops.token(x, None, dim, ops.LOGSUMEXP, *options)
    # The top and the sum, kept apart, give the value; the rounded result gives the gradient.
    exact = (stats[ops.TOP_PLANE].double() / t + stats[ops.SUM_PLANE].double().log()).detach()
    total = torch.where(rounded.isfinite(), exact + (rounded - rounded.detach()), rounded)
    entropy = ops.token(x, None, dim, ops.ENTROPY, *options)[1] if a.has_entropy else zeros

    picked, takes_part, spread = zeros, zeros, zeros
    if a.index is not None and size:
        at = a.index.long() - start
        position = at.clamp(0, size - 1).unsqueeze(dim)
        takes_part = (at >= 0) & (at < length.clamp(max=size))
        if a.mask is not None:
            takes_part &= a.mask.expand_as(x).gather(dim, position).squeeze(dim)
        picked = torch.where(takes_part, x.gather(dim, position).squeeze(dim).double(), 0) / t
    if a.smoothing and size and a.index is not None and a.weight is not None:
        weight, counts = a.weight[start : start + size], a.index != a.ignore_index
        any_class = torch.where(counts, 0, -1)
        loss = ops.token(x, any_class, dim, ops.CROSS_ENTROPY, *options, -1, weight, 1.0)[
            0
        ].double()
        spread = torch.where(counts, weight.double().sum() * total - size * loss, 0) / classes
    return torch.stack([part.double() for part in (total, entropy, picked, takes_part, spread)])


def _across_shards(a: ops.Arguments, split: Split, classes: int) -> tuple[Tensor, Tensor]:
    """The value and the entropy of each row."""
    summary = _shard_summary(a, split.start_of(a.dim, classes), classes)
    totals, entropies, picked, takes_part, spread = split.stack_shards(summary, a.dim).unbind(1)
    alive = totals != -torch.inf
    total = mx.logsumexp(totals, 0)
    within = mx.softmax(totals, 0, mask=alive) * torch.where(alive | ~alive.any(0), entropies, 0)
    entropy = mx.entropy(totals, 0, mask=alive) + within.sum(0)
    if a.index is None:
        return total, entropy

    counts = a.index != a.ignore_index
    require_all(
        ~counts | ((a.index >= 0) & (a.index < classes)),
        f"an index is out of range for {classes} classes",
    )
    value = torch.where(takes_part.sum(0) > 0, picked.sum(0) - total, -torch.inf)
    if a.kind == ops.CROSS_ENTROPY:
        value = -(1 - a.smoothing) * _target_weights(a) * torch.where(counts, value, 0)
        if a.smoothing and a.weight is not None:
            value = value + a.smoothing * (a.weight.double().mean() * total - spread.sum(0))
    return torch.where(counts, value, 0), entropy


def _target_weights(a: ops.Arguments) -> Tensor:
    assert a.index is not None
    counts = a.index != a.ignore_index
    return (counts if a.weight is None else counts * a.weight[a.index.long() * counts]).double()


def token(*args: Any) -> tuple[Tensor, Tensor | None, None]:
    given = ops.Arguments(*args)
    x, axes, rows = given.x, range(given.x.ndim), kept_axes(given.x, 1 << given.dim)
    split = Split([(x, axes)], axes)
    a = given._replace(
        x=split.local(x, axes),
        index=split.local(given.index, rows),
        temperatures=split.local_broadcast(given.temperatures, x, rows),
        length=split.local_broadcast(given.length, x, rows),
        mask=split.local_broadcast(given.mask, x, axes),
        weight=split.local(given.weight, [None]),
        dtype=given.stats_dtype,
        reduction=ops.NO_REDUCTION,
    )
    value, entropy = (
        _across_shards(a, split, x.shape[a.dim]) if a.dim in split.labels else ops.token(*a)[:2]
    )

    def whole(per_row: Tensor) -> Tensor:
        return split.whole(per_row, rows, reduced_shape(x, 1 << a.dim))

    second = whole(entropy).to(given.dtype) if a.has_entropy else None
    if a.kind == ops.ENTROPY:
        return value, second, None
    value = whole(value)
    if given.reduction != ops.NO_REDUCTION:
        value = mx.sum(value, dtype=torch.float64)
    if given.reduction == ops.MEAN:
        value = value / mx.sum(whole(_target_weights(a)))
    return value.to(given.dtype), second, None
