import pytest
import torch

import torch_mxops as mx

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("mode", "index", "want"),
    [
        ("clip", [-1, 1, 7], [0, 1, 2]),
        ("clip", [-1e30, 1.9, float("inf")], [0, 1, 2]),
        ("wrap", [-1, 3, 7], [2, 0, 1]),
        ("wrap", [-0.9, -1.5, 4.5], [0, 2, 1]),
        ("raise", [2, 0, 1], [2, 0, 1]),
    ],
)
def test_pick_modes(mode, index, want):
    x = torch.arange(3.0).repeat(3, 1).requires_grad_()
    y = mx.pick(x, torch.tensor(index), mode=mode)
    y.sum().backward()
    assert y.tolist() == want and torch.equal(x.grad, torch.eye(3)[want])


def test_pick_shapes():
    x, index = torch.arange(24).view(2, 3, 4), torch.ones(2, 4, dtype=torch.uint8)
    assert torch.equal(mx.pick(x, index, 1), x[:, 1])
    assert torch.equal(mx.pick(x, index[:, None], axis=-2, keepdims=True), x[:, 1:2])
    assert mx.pick(x[0, 0], torch.tensor(2)).tolist() == 2
    assert mx.pick(x[:0], index[:0], 1).shape == (0, 4)


def test_broadcasts_are_views():
    x = torch.rand(2, 1, 1, requires_grad=True)
    for y in [
        mx.broadcast_to(x, (0, 3, 4)),
        mx.broadcast_axis(x, (-1, 1), (4, 3)),
        mx.broadcast_like(x, torch.empty(2, 3, 4)),
        mx.broadcast_like(x, torch.empty(4, 3), (1, 2), (1, 0)),
    ]:
        assert torch.equal(y, x.expand(2, 3, 4)) and y.data_ptr() == x.data_ptr()


def test_broadcast_gradients_are_wide_sums():
    x = torch.zeros(1, requires_grad=True)
    mx.broadcast_to(x, (3, 1)).backward(torch.tensor([[3e38], [3e38], [-3e38]]))
    assert x.grad.item() == pytest.approx(3e38)


def test_uint64_beyond_int64():
    x, values = torch.arange(7.0).expand(2, 7), [2**63, 2**64 - 1]
    huge = torch.tensor(values, dtype=torch.uint64)
    assert mx.pick(x, huge).tolist() == [6, 6]
    assert mx.pick(x, huge, mode="wrap").tolist() == [value % 7 for value in values]
    assert torch.equal(mx.softmax(x, length=huge), mx.softmax(x))
