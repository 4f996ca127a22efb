"""linear_log_prob and linear_cross_entropy against float64, on the CPU's route and on CUDA's."""

import random

import numpy as np
import oracle
import pytest
import torch
from oracle import BF16, F16, F32, F64, FLOATS, Gradient, exact, name
from torch.testing import assert_close

import torch_mxops as mx
from torch_mxops._ops import blas, matmul, output_layer_loop

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(params=["own", "pairs", "cublas"])
def chunk_rows(request, monkeypatch):
    """Takes each route, and returns a function that sets the rows of a chunk."""
    monkeypatch.setattr(blas, "PAIRS_GAIN", request.param == "pairs")
    if request.param == "cublas":
        monkeypatch.setattr(matmul, "uses_cublas", lambda x: True)
    return lambda rows: monkeypatch.setattr(output_layer_loop, "_most_rows", lambda call: rows)


def layer(rows, width, classes, dtype, size=1.0):
    """The input, the weight, the bias and the targets."""
    operands = torch.randn(*rows, width), torch.randn(classes, width), torch.randn(classes)
    x, weight, bias = (operand.to(dtype) for operand in operands)
    weight = (weight * size / width**0.5).requires_grad_()
    return x.requires_grad_(), weight, bias.requires_grad_(), torch.randint(classes, rows)


class Truth:
    """The unfused formulas, with each row's gradient of the logits written out."""

    def __init__(self, x, weight, bias, index, temperature=None, softcap=None):
        self.shape, self.counts = x.shape, (index != -100).cpu().numpy().reshape(-1, 1)
        self.x = np.where(self.counts, exact(x).reshape(len(self.counts), -1), 0)
        self.weight = exact(weight)
        z = self.x @ self.weight.T + exact(bias)
        self.tanh = np.tanh(z / softcap) if softcap else np.zeros(1)
        # The float32 sum that makes a logit has an error of its own, which moves p.
        self.logit_size = abs(self.x) @ abs(self.weight).T + abs(exact(bias))
        self.logit_size = np.where(np.isfinite(z), self.logit_size, 0).max(1, keepdims=True)
        self.temperature = 1 if temperature is None else temperature
        if torch.is_tensor(temperature):
            self.temperature = exact(temperature.expand(index.shape)).reshape(-1, 1)
        self.z = (softcap * self.tanh if softcap else z) / self.temperature
        shifted = self.z - self.z.max(1, keepdims=True)
        log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        self.p = np.exp(log_p)
        self.log_p = np.where(np.isfinite(log_p), log_p, 0)
        self.is_target = np.arange(len(weight)) == index.cpu().numpy().reshape(-1, 1)
        self.entropy = -(self.p * self.log_p).sum(1, keepdims=True) * self.counts

    def loss_coefficients(self, weight=None, label_smoothing=0.0):
        """A row's loss is the sum of these times log p."""
        weight = 1 if weight is None else exact(weight)
        shares = (1 - label_smoothing) * self.is_target + label_smoothing / len(self.weight)
        return -shares * weight * self.counts

    def assert_values(self, got, want, scale=1):
        from_logits = 4 * oracle.eps(F64 if self.x.dtype == np.longdouble else F32)
        slack = from_logits * scale * self.logit_size / self.temperature
        slack = slack.reshape(got.shape) if got.numel() == slack.size else slack.mean()
        want = np.reshape(want, got.shape)
        oracle.assert_within(got, want, 32 * oracle.eps(got.dtype) * abs(want) + slack)

    def gradients(self, dlog_p, dentropy=0):
        """Of the input, the weight, the bias and each row's temperature."""
        dentropy = np.where(self.counts, dentropy, 0)
        dz = dlog_p - self.p * dlog_p.sum(1, keepdims=True)
        dz = dz - dentropy * self.p * (self.log_p + self.entropy)
        terms = abs(dlog_p) + self.p * abs(dlog_p).sum(1, keepdims=True)
        terms = terms + abs(dentropy) * self.p * (self.entropy - self.log_p)
        z = np.where(np.isfinite(self.z), self.z, 0)
        dz, terms = dz / self.temperature, terms / self.temperature
        of_temperature = Gradient(-(dz * z).sum(1), (terms * abs(z)).sum(1))
        dz = dz * (1 - self.tanh**2)
        return (
            Gradient(
                (dz @ self.weight).reshape(self.shape),
                (terms @ abs(self.weight)).reshape(self.shape),
            ),
            Gradient(dz.T @ self.x, terms.T @ abs(self.x)),
            Gradient(dz.sum(0), terms.sum(0)),
            of_temperature,
        )


def assert_gradients(got, want, incoming, dtype):
    """The input's and the weight's row by row, and any others as a whole."""
    size = incoming.detach().double().norm().to(F64 if dtype == F64 else F32)
    for number, (gradient, truth) in enumerate(zip(got, want, strict=False)):
        truth = Gradient(truth.value.reshape(gradient.shape), truth.terms.reshape(gradient.shape))
        oracle.assert_gradient_or_zero(
            gradient,
            truth,
            size.view([1] * gradient.ndim),
            -1 if number < 2 else None,
            dtypes=(dtype,),
            units=(4, 32),
        )


def assert_near_float64(loss, unfused_loss, leaves):
    """With no allowance for terms that cancel."""
    got = torch.autograd.grad(loss, leaves)
    for gradient, want in zip(got, torch.autograd.grad(unfused_loss, leaves), strict=True):
        error = (gradient.double() - want.double()).norm()
        assert error <= 2 * oracle.eps(gradient.dtype) * want.double().norm()


@pytest.mark.parametrize("dtype", [F16, BF16], ids=name)
@pytest.mark.parametrize("trains_weight", [False, True])
@pytest.mark.parametrize("softcap", [None, 1e4])
def test_what_the_weights_have_in_common_cancels(chunk_rows, dtype, trains_weight, softcap):
    chunk_rows(16)
    x = torch.randn(40, 8).to(dtype).requires_grad_()
    weight = (torch.randn(1001, 8) + 50).to(dtype).requires_grad_(trains_weight)
    index = torch.randint(1001, (40,))
    z = x.double() @ weight.double().T
    z = softcap * (z / softcap).tanh() if softcap else z
    loss = mx.linear_cross_entropy(x, weight, index, softcap=softcap)
    assert_near_float64(loss, torch.nn.functional.cross_entropy(z, index), [x])


@pytest.mark.parametrize("dtype", [F16, BF16], ids=name)
def test_what_the_inputs_have_in_common_cancels(chunk_rows, dtype):
    """A new head on balanced targets. Its padding has large inputs, and no incoming gradient."""
    chunk_rows(64)
    counts = torch.arange(210) < 200
    x = torch.where(counts[:, None], torch.randn(210, 8) + 50, -3e4).to(dtype)
    weight = torch.zeros(10, 8, dtype=dtype, requires_grad=True)
    bias = (torch.randn(10) / 100).to(dtype).requires_grad_()
    index = torch.arange(210) % 10
    log_p = (x.double() @ weight.double().T + bias.double()).log_softmax(1)
    fused = mx.linear_log_prob(x, weight, index, linear_bias=bias)
    unfused = log_p.gather(1, index[:, None]).squeeze(1)
    assert_near_float64(fused[counts].sum(), unfused[counts].sum(), [weight, bias])


def column(values):
    return exact(values).reshape(-1, 1)


def check_log_prob(x, weight, bias, index, scale=1.0, **options):
    truth = Truth(x, weight, bias, index, **options)
    log_p, entropy = mx.linear_log_prob(
        x, weight, index, linear_bias=bias, return_entropy=True, **options
    )
    assert (log_p <= 0).all()
    truth.assert_values(log_p, (truth.is_target * truth.log_p).sum(1))
    truth.assert_values(entropy, truth.entropy)
    incoming = oracle.incoming_like(torch.stack([log_p, entropy])) * scale
    leaves = [x, weight, bias, *filter(torch.is_tensor, options.values())]
    got = torch.autograd.grad((log_p, entropy), leaves, incoming.unbind())
    want = truth.gradients(truth.is_target * column(incoming[0]), column(incoming[1]))
    assert_gradients(got, want, incoming, x.dtype)


def check_loss(x, w, bias, target, reduction="mean", scale=1.0, softcap=None, **loss_options):
    truth = Truth(x, w, bias, target, softcap=softcap)
    loss = mx.linear_cross_entropy(
        x, w, target, linear_bias=bias, reduction=reduction, softcap=softcap, **loss_options
    )
    coefficients = truth.loss_coefficients(**loss_options)
    if reduction == "mean":
        coefficients = coefficients / -truth.loss_coefficients(loss_options.get("weight")).sum()
    want = (coefficients * truth.log_p).sum(1 if reduction == "none" else None)
    truth.assert_values(loss, want, scale=len(truth.p) if reduction == "sum" else 2)
    incoming = oracle.incoming_like(loss) * scale
    got = torch.autograd.grad(loss, (x, w, bias), incoming)
    assert_gradients(got, truth.gradients(coefficients * column(incoming)), incoming, x.dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
@pytest.mark.parametrize("seed", range(3))
def test_drawn_cases(dtype, seed, chunk_rows):
    rng = random.Random(f"{seed} {dtype}")
    chunk_rows(rng.choice([3, 7, 30]))
    rows = rng.choice([(37,), (3, 11), (2, 3, 5)])
    *operands, index = layer(rows, rng.choice([8, 33]), rng.choice([5, 130, 1031]), dtype)
    index[torch.rand(rows) < 0.2] = -100
    operands[0].detach()[index == -100] = torch.nan
    operands = [oracle.scrambled(operand, rng).requires_grad_() for operand in operands]
    index = oracle.scrambled(index.to(rng.choice([torch.int64, torch.int16])), rng)
    softcap = 3.0 if (seed + FLOATS.index(dtype)) % 2 else None
    temperature = [None, 0.7, (torch.rand(rows) + 0.5).to(dtype).requires_grad_()][seed % 3]
    check_log_prob(*operands, index, temperature=temperature, softcap=softcap)
    for reduction in ("none", "mean", "sum"):
        check_loss(
            *operands,
            index,
            reduction,
            softcap=softcap,
            weight=rng.choice([None, torch.rand(len(operands[1])) + 0.5]),
            label_smoothing=rng.choice([0.0, 0.1]),
        )


def test_a_bfloat16_mean_over_many_tokens(chunk_rows):
    """A 16-bit running sum would stall, in the loss and in the weight's gradient."""
    chunk_rows(4)
    x, weight, bias, target = layer((1024,), 32, 300, BF16)
    x = (x.detach() + 1).requires_grad_()
    truth = Truth(x, weight, bias, target)
    loss = mx.linear_cross_entropy(x, weight, target, linear_bias=bias)
    assert abs(loss.item() + (truth.is_target * truth.log_p).sum() / 1024) < 1e-5
    check_loss(x, weight, bias, target)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=name)
@pytest.mark.usefixtures("chunk_rows")
def test_large_logits_are_not_rounded(dtype):
    """GPT-2's are near -100, where bfloat16's step is 0.5."""
    x, weight, bias, target = layer((16,), 32, 500, dtype)
    check_loss(x, weight, (bias.detach() - 100).requires_grad_(), target, "sum", scale=64)


@pytest.mark.usefixtures("chunk_rows")
def test_float16_gradients_keep_their_tails_under_a_loss_scale():
    """The logits' gradient is near 1e-7 before the scale, and for the targets too large after."""
    x, weight, bias, target = layer((512,), 16, 4000, F16)
    x, bias = (x.detach() / 64).requires_grad_(), (bias.detach() * 3).requires_grad_()
    truth = Truth(x, weight, bias, target)
    loss = mx.linear_cross_entropy(x, weight, target, linear_bias=bias)
    got = torch.autograd.grad(loss * 2**18, (x, weight))
    # Judged as if the incoming gradient were 1, which allows for far less underflow.
    assert_gradients(got, truth.gradients(truth.is_target * -(2.0**9)), torch.ones(()), F16)

    x, weight, bias, target = layer((40,), 16, 50, F16, size=1e-3)
    x = (x.detach() / 1024).requires_grad_()
    truth = Truth(x, weight, bias, target)
    incoming = torch.full((40,), 2.0**20)
    got = torch.autograd.grad(
        mx.linear_log_prob(x, weight, target, linear_bias=bias), (x, weight), incoming
    )
    assert_gradients(got, truth.gradients(truth.is_target * 2.0**20), torch.ones(()), F16)


@pytest.mark.usefixtures("chunk_rows")
def test_a_confident_prediction_keeps_its_digits():
    x, weight = torch.tensor([[17.0]], dtype=BF16), torch.tensor([[1.0], [0]], dtype=BF16)
    log_p = mx.linear_log_prob(x.requires_grad_(), weight, torch.tensor([0]))
    assert log_p.item() == pytest.approx(-4.14e-8, rel=1e-3)
    assert torch.autograd.grad(log_p, x)[0].item() == pytest.approx(4.14e-8, rel=1e-2)


@pytest.mark.usefixtures("chunk_rows")
def test_a_bias_of_minus_infinity_hides_classes():
    x, weight, bias, target = layer((9,), 8, 40, BF16)
    bias.detach()[30:] = -torch.inf
    check_log_prob(x, weight, bias, target % 30)


@pytest.mark.usefixtures("chunk_rows")
@pytest.mark.parametrize("dtype", [F16, F32], ids=name)
@pytest.mark.parametrize(("rows", "width"), [((0,), 4), ((2, 0), 4), ((3,), 0), ((), 4), ((5,), 4)])
def test_empty_shapes_and_a_batch_of_ignored_rows(rows, width, dtype):
    x, weight = (torch.randn(*n, width, dtype=dtype, requires_grad=True) for n in (rows, [6]))
    target = torch.full(rows, -100 if rows == (5,) else 2)
    for reduction in ("none", "mean", "sum"):
        got = mx.linear_cross_entropy(x, weight, target, reduction=reduction)
        logits = (x.double() @ weight.double().T).reshape(-1, 6)
        want = torch.nn.functional.cross_entropy(logits, target.view(-1), reduction=reduction)
        want = want.view_as(got)
        assert_close(got, want.float(), equal_nan=True)
        assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (got, want)))


def test_a_second_backward_starts_afresh():
    x, weight, _, target = layer((9,), 8, 40, F32)
    loss = mx.linear_cross_entropy(x, weight, target)
    first = torch.autograd.grad(loss * 4, (x, weight), retain_graph=True)
    second = torch.autograd.grad(loss, (x, weight))
    assert_close(first, [4 * gradient for gradient in second], rtol=0, atol=0)
