"""Values that other libraries get wrong."""

import math

import pytest
import torch
from torch import inf, nan, tensor

import torch_mxops as mx

pytestmark = pytest.mark.usefixtures("device")
LN2 = math.log(2)


def near(want, rel=1e-6):
    return pytest.approx(want, rel=rel, abs=0)


@pytest.mark.parametrize("option", ["length", "mask"])
def test_a_row_with_nothing_in_it(option):
    x = torch.randn(2, 5, requires_grad=True)
    y = mx.softmax(x, **{option: tensor([0]) if option == "length" else tensor([False])})
    y.backward(torch.randn_like(y))
    assert (y == 0).all() and (x.grad == 0).all()


def test_one_finite_logit_among_many():
    x = torch.full((70000,), -inf)
    x[41234] = 3
    assert torch.equal(mx.softmax(x), (x == 3).float())


def test_masked_nan():
    x = tensor([0, nan, 0], requires_grad=True)
    y = mx.log_softmax(x, mask=tensor([True, False, True]))
    y[0].backward()
    assert y.tolist() == near([-LN2, -inf, -LN2]) and x.grad.tolist() == near([0.5, 0, -0.5])


def test_log_softmax_of_a_near_certainty():
    assert mx.log_softmax(tensor([20.0, 0])).tolist() == near([-2.0611537e-9, -20])


def test_log_softmax_of_more_terms_than_float16_can_count():
    assert mx.log_softmax(torch.zeros(65536, dtype=torch.float16)).unique().tolist() == near(
        [-11.09], 1e-3
    )


def test_large_scaled_logits():
    assert mx.softmax(tensor([10.0, 20]).half(), temperature=1e-4).tolist() == [0, 1]
    assert mx.softmax(tensor([1e10, 3e10]), temperature=0.7).tolist() == [0, 1]
    assert mx.softmax(tensor([[3.4e38] * 2, [-3.4e38] * 2])).tolist() == [[0.5, 0.5]] * 2


def test_many_small_terms_down_a_column():
    x = torch.full((262144, 2), -17.0)
    x[0] = 0
    assert mx.softmax(x, 0)[0].tolist() == near([0.989264] * 2)


@pytest.mark.parametrize("function", [mx.softmax, mx.log_softmax, mx.softmin])
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_float16_follows_float32(function, dtype):
    narrow = torch.rand(100, 500).half().requires_grad_()
    wide = narrow.detach().float().requires_grad_()
    got, want = function(narrow, dtype=dtype), function(wide)
    (got.sum() + want.sum()).backward()
    tolerance = 1e-2 if function is mx.log_softmax else 1e-5
    torch.testing.assert_close(
        [got.float(), narrow.grad.float()], [want, wide.grad], rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize(
    "function", [mx.softmax, mx.log_softmax, mx.entropy, lambda x: mx.max(x, 1)]
)
def test_awkward_incoming_gradients(function):
    x = torch.randn(9, 100, requires_grad=True)
    y = function(x)
    for g in [tensor(0.5).expand_as(y), torch.randn(y.numel() + 1)[1:].view_as(y)]:
        got, want = (
            torch.autograd.grad(y, x, each, retain_graph=True)[0]
            for each in (g, g.contiguous().clone())
        )
        assert torch.equal(got, want)


def test_max_of_non_finite_and_empty():
    assert mx.max(tensor([-inf, -inf])) == -inf and mx.max(tensor([1, nan, 3])).isnan()
    assert mx.max(torch.empty(0, 4), 1).shape == (0,)
    with pytest.raises(ValueError, match="initial"):
        mx.max(torch.empty(0, 4), 0)


def test_intermediates_out_of_range():
    assert mx.mean(torch.full((3,), 3e38)).item() == near(3e38)
    assert mx.sum(tensor([3e38, 3e38, -3e38])).item() == near(3e38)
    x = tensor([3e20, 4e20], requires_grad=True)
    y = mx.norm(x)
    y.backward()
    assert y.item() == near(5e20) and x.grad.tolist() == near([0.6, 0.8])


def test_norm_of_a_million():
    x = torch.full((10**6,), 0.1)
    assert [mx.norm(x).item(), mx.norm(x, 1).item()] == near([100, 100000], 2e-7)


def test_float16_dot_that_passes_through_overflow():
    b = torch.cat([torch.full((4096,), 32), torch.full((4096,), -32)]).half()
    assert mx.dot(torch.ones_like(b), b) == 0


def test_entropy_with_an_impossible_class():
    x = tensor([0, -inf, 0], requires_grad=True)
    y = mx.entropy(x)
    y.backward()
    assert y.item() == near(LN2) and x.grad.tolist() == [0, 0, 0]
