"""Repairs the output layer's gradients where their products take dlogits in 16 bits.

Rows of dlogits sum to about 0, so whatever the classes' weights have in common cancels in dx. With
balanced targets, the columns do the same for the inputs. Rounding spoils those sums, and the common
part multiplies the error. So each sum's loss is put back, at a typical weight or input:

    dx[row]               += (what the row lost)    * linear_weight[the row's target]
    dlinear_weight[class] += (what the column lost) * the mean of x
"""

import torch
from torch import Tensor

from torch_mxops._ops.sum import SumKind, sum

_DOWN_COLUMNS, _ALONG_ROWS = 0b01, 0b10


def _total(matrix: Tensor, dims: int) -> Tensor:
    return sum(matrix, dims, False, SumKind.SUM, torch.float32)


def repair_input_gradient(
    dx: Tensor, exact: Tensor | None, rounded: Tensor, target_weights: Tensor
) -> None:
    """`exact` is dlogits before rounding. Without it, the exact rows must sum to 0."""
    exact_total = 0 if exact is None else _total(exact, _ALONG_ROWS)
    lost = exact_total - _total(rounded, _ALONG_ROWS)
    dx.addcmul_(lost[:, None], target_weights)


class WeightGradientRepair:
    """Gathers the chunks' losses, so that the large gradient is updated only once."""

    def __init__(self, gradient: Tensor) -> None:
        classes, width = gradient.shape
        self.gradient = gradient
        self.lost = gradient.new_zeros(classes)
        self.weighted_x = gradient.new_zeros(width)
        self.total_say = gradient.new_zeros(())

    def add_chunk(self, x: Tensor, exact: Tensor, rounded: Tensor, targets: Tensor) -> None:
        self.lost += _total(exact, _DOWN_COLUMNS) - _total(rounded, _DOWN_COLUMNS)
        # A row with no gradient, such as padding, must not move the mean.
        say = exact.gather(1, targets[:, None]).abs()
        self.weighted_x += _total(say * x, _DOWN_COLUMNS)
        self.total_say += say.sum()

    def apply(self) -> None:
        mean_x = (self.weighted_x / self.total_say).nan_to_num_(0, 0, 0)
        self.gradient.addcmul_(self.lost[:, None], mean_x)
