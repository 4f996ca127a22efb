"""The output layer and its per-token function, for a chunk of rows at a time.

    logits = x @ linear_weight.T + linear_bias     kept in float32: 16 bits would move p by percents
    results, dlogits = the per-token ops on those
    dx = dlogits @ linear_weight
    dlinear_weight += dlogits.T @ x                summed in float32

This runs inside registered ops, so its loop and its sizes are hidden from tracers.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_mxops._ops import blas
from torch_mxops._ops import matmul as products
from torch_mxops._ops import token as per_token
from torch_mxops._ops.logits import temperature_gradient
from torch_mxops._ops.output_layer_rounding import WeightGradientRepair, repair_input_gradient
from torch_mxops._ops.shapes import cast, wide_dtype
from torch_mxops._ops.sum import SumKind, sum, sum_to_shape
from torch_mxops._ops.token import Reduction, TokenKind, TokenPlane

# For a chunk's logits and their gradient together.
CPU_WORKSPACE_BYTES = 128 << 20
# Each chunk reads the whole weight and updates its whole gradient, which takes rows to pay for.
FEWEST_CPU_ROWS = 128
GPU_ROWS = 2048

Rows = Tensor | slice


class Arguments(NamedTuple):
    """The forward op's. The first four may need gradients."""

    input: Tensor  # in the weight's dtype, or wider if its values fit that
    linear_weight: Tensor
    linear_bias: Tensor | None
    temperatures: Tensor | None
    index: Tensor  # type: ignore[assignment]
    kind: int
    dtype: torch.dtype
    temperature: float
    softcap: Tensor | None
    ignore_index: int
    weight: Tensor | None
    smoothing: float
    reduction: int

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.promote_types(self.linear_weight.dtype, torch.float32)

    @property
    def has_entropy(self) -> bool:
        return self.kind == TokenKind.LOG_PROB_AND_ENTROPY

    def on_logits(self, logits: Tensor) -> per_token.Arguments:
        """The same call to the per-token op."""
        return per_token.Arguments(
            x=logits,
            index=self.index,
            dim=logits.ndim - 1,
            kind=self.kind,
            dtype=self.dtype,
            temperature=self.temperature,
            temperatures=self.temperatures,
            ignore_index=self.ignore_index,
            weight=self.weight,
            smoothing=self.smoothing,
            reduction=self.reduction,
        )


DIFFERENTIABLE = ("input", "linear_weight", "linear_bias", "temperatures")  # the first arguments


class Results(NamedTuple):
    """The forward op's, or the gradients that come in for them."""

    value: Tensor | None = None
    entropy: Tensor | None = None
    log_sum_exp: Tensor | None = None  # -inf in an ignored row; shards of the classes need it


def _multiply_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    accumulates: bool = False,
) -> Tensor:
    """out = a @ b, plus either the bias or what `out` held."""
    is_narrow = b.dtype != out.dtype
    if is_narrow or (b.is_cpu and products.suits_own_kernel(a, b, False, False)):
        products.matmul_into(out, a, b, False, False, bias, accumulates, blas.PAIRS_GAIN)
    elif bias is not None:
        torch.addmm(bias, a, b, out=out)
    else:
        out.addmm_(a, b, beta=int(accumulates))
    return out


def _most_rows(call: Arguments) -> int:
    if products.uses_cublas(call.input):
        return GPU_ROWS
    classes, width = call.linear_weight.shape
    fitting = CPU_WORKSPACE_BYTES // (2 * call.sum_dtype.itemsize * max(classes, 1))
    # With very many classes, the workspace may grow to half the size of the weight's gradient.
    return max(fitting, min(FEWEST_CPU_ROWS, width // 4), 1)


def _chunks(call: Arguments, counts: Tensor) -> tuple[list[Rows], int]:
    """Nearly equal chunks, and the size of the largest.

    They leave out the ignored rows, except where finding those would wait for the device.
    """
    kept = None if products.uses_cublas(call.input) else counts.nonzero().squeeze(1)
    total = len(counts if kept is None else kept)
    if total == 0:
        return [], 0
    size = math.ceil(total / math.ceil(total / _most_rows(call)))
    spans = [slice(start, start + size) for start in range(0, total, size)]
    return [span if kept is None else kept[span] for span in spans], size


def _one_a_row(values: Tensor | None, index: Tensor) -> Tensor | None:
    return None if values is None else values.expand(index.shape or values.shape).reshape(-1)


def _at(values: Tensor | None, rows: Rows) -> Tensor | None:
    return None if values is None else values[rows]


def _dlogits_bound(call: Arguments, incoming: Results) -> Tensor:
    """For each row, a size that no gradient of a logit exceeds."""
    classes = call.linear_weight.shape[0]
    value_gain = 1 if call.weight is None or not classes else call.weight.abs().max()
    entropy_gain = 1 + math.log1p(classes)  # abs(p * log p) < 1, and the entropy <= log(classes)
    pairs: list[tuple[Tensor | None, Tensor | float]] = [
        (incoming.value, value_gain),
        (incoming.entropy, entropy_gain),
        (incoming.log_sum_exp, 1),
    ]
    terms = [dy.abs() * gain for dy, gain in pairs if dy is not None]
    temperature = call.temperature if call.temperatures is None else call.temperatures
    return torch.stack(terms).sum(0) / temperature


class Loop:
    """One pass over the rows. It makes the results, and the gradients that are `wanted`."""

    def __init__(self, given: Arguments, incoming: Results, wanted: list[str]) -> None:
        self.given = given
        self.call = call = given._replace(
            input=given.input.reshape(given.index.numel(), given.input.shape[-1]),
            index=given.index.reshape(-1).long(),
            temperatures=_one_a_row(given.temperatures, given.index),
            dtype=torch.promote_types(given.dtype, given.sum_dtype),
            reduction=Reduction.NONE,
        )
        self.counts = call.index != call.ignore_index
        self.chunks, size = _chunks(call, self.counts)
        self.total_weight = self._total_weight() if given.reduction == Reduction.MEAN else None

        x, classes = call.input, call.linear_weight.shape[0]
        self.logits = x.new_empty(size, classes, dtype=call.sum_dtype)
        self.value = x.new_zeros(len(x), dtype=call.dtype)
        self.entropy = x.new_zeros(len(x) if call.has_entropy else 0, dtype=call.dtype)
        self.log_sum_exp = x.new_full([len(x)], -math.inf, dtype=wide_dtype(x))
        self.gradients = {name: self._new_gradient(name) for name in wanted}
        self.weight_repair: WeightGradientRepair | None = None
        if wanted:
            self._prepare_backward(incoming)

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        for number, rows in enumerate(self.chunks):
            self._run_chunk(rows, is_first=number == 0)
        if self.weight_repair is not None:
            self.weight_repair.apply()
        return self._results()

    def _total_weight(self) -> Tensor:
        call, classes = self.call, self.call.linear_weight.shape[0]
        # An index out of range is for the per-token op to report.
        in_range = (call.index >= 0) & (call.index < classes)
        checked = call._replace(index=torch.where(in_range, call.index, call.ignore_index))
        return _total(per_token.target_weights(checked.on_logits(call.input)))

    def _new_gradient(self, name: str) -> Tensor:
        operand = getattr(self.call, name)
        gradient = operand.new_empty(operand.shape, dtype=gradient_dtype(self.call, name))
        is_overwritten = name == "linear_weight" and self.chunks
        return gradient if is_overwritten else gradient.zero_()

    def _prepare_backward(self, incoming: Results) -> None:
        call = self.call

        def for_each_row(dy: Tensor | None) -> Tensor | None:
            dy = _one_a_row(dy, self.given.index)
            if dy is None:
                return None
            dy = dy.to(wide_dtype(dy))
            dy = dy if self.total_weight is None else dy / self.total_weight
            return torch.where(self.counts, dy, 0)

        self.incoming = Results(*map(for_each_row, incoming))
        # cuBLAS wants both operands in one dtype. In float16 the tails would flush to zero.
        uses_cublas = products.uses_cublas(call.input)
        self.operand_dtype = call.linear_weight.dtype if uses_cublas else call.sum_dtype
        self.factor = None
        if self.operand_dtype == torch.float16:
            self.factor = products.float16_factor(_dlogits_bound(call, self.incoming))
            self.incoming = Results(
                *(dy if dy is None else dy / self.factor for dy in self.incoming)
            )
        self.rounds = self.operand_dtype != call.sum_dtype and self.logits.numel() > 0
        if self.rounds and "linear_weight" in self.gradients:
            self.weight_repair = WeightGradientRepair(self.gradients["linear_weight"])
        # The kernel can round at once if the only sums needed are those of rows, known to be 0.
        rows_sum_to_zero = incoming.log_sum_exp is None and call.softcap is None
        sums_columns = "linear_weight" in self.gradients or "linear_bias" in self.gradients
        dtype = self.operand_dtype if rows_sum_to_zero and not sums_columns else call.sum_dtype
        self.dlogits = torch.empty_like(self.logits, dtype=dtype)

    def _run_chunk(self, rows: Rows, is_first: bool) -> None:
        call = self.call
        x = cast(call.input[rows], call.linear_weight.dtype)
        if isinstance(rows, slice):  # a NaN in an ignored row must not reach the weight's gradient
            x = torch.where(self.counts[rows, None], x, 0)
        logits = _multiply_into(self.logits[: len(x)], x, call.linear_weight.T, call.linear_bias)
        if call.softcap is not None:
            logits.div_(call.softcap).tanh_().mul_(call.softcap)

        chunk = call._replace(index=call.index[rows], temperatures=_at(call.temperatures, rows))
        self.value[rows], entropy, stats = per_token.token(*chunk.on_logits(logits))
        if call.has_entropy:
            self.entropy[rows] = entropy
        self.log_sum_exp[rows] = _log_sum_exp(chunk, stats)
        if self.gradients:
            dlogits = self._differentiate_logits(chunk, rows, logits, stats)
            self._differentiate_product(rows, x, dlogits, is_first)

    def _differentiate_logits(
        self, chunk: Arguments, rows: Rows, logits: Tensor, stats: Tensor
    ) -> Tensor:
        """Overwrites the logits if they are capped."""
        dvalue, dentropy, dlog_sum_exp = (_at(dy, rows) for dy in self.incoming)
        dlogits, wants_temperature = self.dlogits[: len(logits)], "temperatures" in self.gradients
        options = chunk.temperature, chunk.temperatures, None, None
        common = stats, None, wants_temperature, logits
        index = chunk.index
        if dlog_sum_exp is not None:  # a shard's row may be all -inf, and then has no say
            index = torch.where(stats[TokenPlane.MAXVAL] == -math.inf, chunk.ignore_index, index)

        loss_options = chunk.ignore_index, chunk.weight, chunk.smoothing
        dtemperatures = per_token.token_backward_into(
            dlogits, dvalue, dentropy, *common, index, 1, chunk.kind, *options, *loss_options
        )
        if dlog_sum_exp is not None:
            more_dlogits, more_dtemperatures = per_token.token_backward(
                dlog_sum_exp, None, *common, None, 1, TokenKind.LOG_SUM_EXP, *options
            )
            dlogits += more_dlogits
            dtemperatures += more_dtemperatures
        if wants_temperature:
            gradient = self.gradients["temperatures"]
            gradient[rows] = dtemperatures.to(gradient.dtype)
        if chunk.softcap is not None:
            tanh = logits.div_(chunk.softcap)
            dlogits *= torch.addcmul(tanh.new_ones(()), tanh, tanh, value=-1, out=tanh)
        return dlogits

    def _differentiate_product(
        self, rows: Rows, x: Tensor, dlogits: Tensor, is_first: bool
    ) -> None:
        call, gradients = self.call, self.gradients
        if "linear_bias" in gradients:
            gradients["linear_bias"] += sum_to_shape(dlogits, dlogits.shape[1:], call.sum_dtype)
        operand = cast(dlogits, self.operand_dtype)
        targets = torch.where(self.counts[rows], call.index[rows], 0)
        if "input" in gradients:
            dx = x.new_empty(x.shape, dtype=call.sum_dtype)
            _multiply_into(dx, operand, call.linear_weight)
            if self.rounds:
                exact = None if operand is dlogits else dlogits
                repair_input_gradient(dx, exact, operand, call.linear_weight[targets])
            gradients["input"][rows] = dx
        if "linear_weight" in gradients:
            _multiply_into(gradients["linear_weight"], operand.T, x, accumulates=not is_first)
        if self.weight_repair is not None:
            self.weight_repair.add_chunk(x, dlogits, operand, targets)

    def _results(self) -> tuple[Tensor, Tensor, Tensor]:
        given, shape = self.given, self.given.index.shape
        entropy = (self.entropy.view(shape) if given.has_entropy else self.entropy).to(given.dtype)
        if given.reduction == Reduction.NONE:
            return self.value.view(shape).to(given.dtype), entropy, self.log_sum_exp.view(shape)
        loss = _total(self.value)
        loss = loss if self.total_weight is None else loss / self.total_weight
        return loss.to(given.dtype), entropy, self.log_sum_exp.new_empty(0)

    def take_gradient(self, name: str) -> Tensor:
        """In its operand's shape, and not yet rounded."""
        gradient, operand = self.gradients.pop(name), getattr(self.given, name)
        if self.factor is not None:
            gradient *= self.factor
        if name == "temperatures":
            per_row = gradient.view(self.given.index.shape)
            return temperature_gradient(per_row, operand.to(gradient.dtype)).contiguous()
        return gradient.view(operand.shape)


def gradient_dtype(call: Arguments, name: str) -> torch.dtype:
    """What the gradient of an operand is summed in."""
    return wide_dtype(call.input) if name == "temperatures" else call.sum_dtype


def _total(per_row: Tensor) -> Tensor:
    return sum(per_row.to(wide_dtype(per_row)), 1, False, SumKind.SUM)


def _log_sum_exp(chunk: Arguments, stats: Tensor) -> Tensor:
    stats = stats.to(wide_dtype(stats))
    temperature = chunk.temperature if chunk.temperatures is None else chunk.temperatures
    value = stats[TokenPlane.MAXVAL] / temperature + per_token.log_sum_of(stats)
    return torch.where(chunk.index == chunk.ignore_index, -math.inf, value)
