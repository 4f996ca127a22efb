"""nd.prod and nd.nanprod, against exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import oracle
import pytest
import torch
from oracle import BF16, F32, F64, FLOATS, REGIMES, exact, name

from torch_mxops import nd

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
@pytest.mark.parametrize(("shape", "dim"), REGIMES, ids=name)
@pytest.mark.parametrize("function", [nd.prod, nd.nanprod], ids=["prod", "nanprod"])
def test_every_regime(function, shape, dim, dtype):
    x = (torch.randn(shape) / (shape[dim] ** 0.5 * 2)).exp() * (torch.randint(2, shape) * 2 - 1)
    if function is nd.nanprod:
        x[torch.rand(shape) < 0.2] = torch.nan
    x = x.to(dtype).requires_grad_()
    factors = exact(x.nan_to_num(1))
    want = factors.prod(dim, keepdims=True)
    y = function(x, dim, True)
    # Each float64 multiplication rounds, and those errors add up like a random walk.
    units = 1 + (shape[dim] ** 0.5 if dtype == F64 else 0)
    oracle.assert_relative(y, want, units)
    g = oracle.incoming_like(y)
    (dx,) = torch.autograd.grad(y, x, g)
    slope = np.where(x.isnan().cpu().numpy(), 0, want / factors)
    oracle.assert_gradient(dx, oracle.Gradient(exact(g) * slope), g, dim, units=(2, units + 1))


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=name)
@pytest.mark.parametrize("count", [1, 40, 300])
@pytest.mark.parametrize("dim", [0, 1])
def test_no_partial_product_leaves_the_range(dtype, count, dim):
    info = torch.finfo(dtype)
    subnormal, large = info.tiny * info.eps, 1 / info.tiny
    row = [subnormal] * count + [-3.0] + [large] * count + [1 / info.eps] * count
    for values in (row, row[::-1]):
        x = torch.tensor([values] * 9, dtype=dtype)
        x = oracle.along(x, dim).requires_grad_()
        y = nd.prod(x, dim)
        assert y.tolist() == [math.prod(map(Fraction, values))] * 9 == [-3] * 9
        assert torch.equal(torch.vmap(nd.prod, 1 - dim)(x)[:, 0], y)
        for create_graph in (False, True):
            (dx,) = torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=create_graph)
            assert dx.select(dim, values.index(-3)).tolist() == [1] * 9


@pytest.mark.parametrize(
    ("row", "product", "gradient"),
    [
        ([2, 0, 3], 0, [0, 6, 0]),
        ([0, 0, 3], 0, [0, 0, 0]),
        ([2.0**100, 2.0**100, 2.0**-100], 2.0**100, [1, 1, math.inf]),
        ([2.0**-100, 2.0**-100, 4], 0, [2.0**-98, 2.0**-98, 0]),
        ([], 1, []),
    ],
)
def test_zeros_and_results_out_of_range(row, product, gradient):
    x = torch.tensor(row, dtype=F32, requires_grad=True)
    y = nd.prod(x)
    y.backward()
    assert (y.item(), x.grad.tolist()) == (product, gradient)


def test_infinity_and_nan():
    x = torch.tensor([[-math.inf, 2], [math.inf, 0], [math.nan, 2], [math.nan, math.nan]])
    oracle.assert_within(nd.prod(x, 1), np.array([-math.inf, *[math.nan] * 3]), 0)
    oracle.assert_within(nd.nanprod(x, 1), np.array([-math.inf, math.nan, 2, 1]), 0)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_run_of_factors_may_underflow_on_its_own(dim):
    """Each eight small ones multiply to a float64 subnormal, which the others would bring back."""
    values = [2.0**120] * 8 + [1.1 * 2.0**-133] * 8 + [2.0**13] * 8 + [1.0] * 8
    x = oracle.along(torch.tensor([values] * 16), dim)
    want = math.prod(map(Fraction, x.select(1 - dim, 0).tolist()))
    oracle.assert_relative(nd.prod(x, dim), np.full(16, float(want)), 1)
