"""Tensors past 2^31 elements. Run with `pytest -m huge`."""

import math

import pytest
import torch

import torch_mxops as mx

pytestmark = [pytest.mark.huge, pytest.mark.usefixtures("device")]
COUNT = 2**31 + 2**12


@pytest.mark.parametrize("columns", [2**12, COUNT], ids=["many rows", "one row"])
def test_past_32_bit_indices(columns):
    x = torch.zeros(COUNT // columns, columns, dtype=torch.float16)
    x[-1, -2] = 30
    last = torch.full((len(x),), columns - 2)
    total = math.exp(30) + columns - 1
    assert mx.max(x) == 30 and mx.sum(x, 1)[-1] == 30 and mx.norm(x) == 30
    assert mx.argmax(x) == COUNT - 2 and mx.argmax(x, 1)[-1] == columns - 2
    assert mx.max(x, 0)[-2] == 30
    assert mx.log_prob(x, last - 1)[-1].item() == pytest.approx(-math.log(total))
    assert mx.softmax(x)[-1, -2].item() == pytest.approx(math.exp(30) / total, abs=1e-3)
    assert mx.log_softmax(x, length=last + 1)[-1, -1] == -math.inf

    x.requires_grad_()
    for function, want in [
        (lambda: mx.max(x, ties="first"), [0, 1, 0]),
        (lambda: mx.log_prob(x, last + 1)[-1], [0, -1, 1]),
    ]:
        assert torch.autograd.grad(function(), x)[0][-1, -3:].tolist() == pytest.approx(
            want, abs=1e-3
        )
