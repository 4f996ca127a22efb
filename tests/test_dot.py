import itertools
import random

import numpy as np
import oracle
import pytest
import torch
from oracle import BF16, F16, F32, F64, FLOATS, exact, name

import torch_mxops as mx
from torch_mxops._ops import matmul
from torch_mxops._ops.matmul import matmul_into, narrow_gradient, own_matmul

pytestmark = pytest.mark.usefixtures("device")
FLAGS = list(itertools.product([False, True], repeat=2))
# (m, k, n) on both sides of each threshold in csrc/cpu/gemm*.
SIZES = [
    *[(m, 130, 70) for m in (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 24, 25, 97)],
    *[(m, 530, 9) for m in (7, 13, 32, 33)],
    *[(40, k, 33) for k in (1, 3, 8, 88, 89, 256, 257, 3073)],
    *[(2, k, 67) for k in (3, 9, 17, 33, 1024, 1027, 1537)],
    (2, 16500, 5),
    *[(200, 40, n) for n in (1, 3, 8, 17, 513)],
    *[(m, k, 259) for m, k in [(1, 768), (3, 1540), (4, 3072), (1, 3074)]],  # slices of k
    (2, 768, 2100),
    (100, 260, 140),
    (385, 20, 1030),
    (1, 20, 4200),
    (1, 50001, 1),
]
# (b, e) of `gpu_sum_error` on a V100, an A100 and an H100, by the models of Khattak and Mikaitis,
# "Accurate Models of NVIDIA Tensor Cores", arXiv:2512.07004.
TENSOR_CORES = {(7, 0): (4, 0), (8, 0): (8, 1), (9, 0): (16, 2)}


@pytest.fixture
def _always_on_own_kernel(monkeypatch):
    monkeypatch.setattr(matmul, "own_kernel_is_faster", lambda *problem: True)


def gpu_sum_error(k, capability):
    """What summing k products may lose, in eps of the sum's type, times the sum of their sizes.

    A tensor core adds a block of b products to its sum by aligning them to the largest, keeping e
    bits beyond float32's, and then truncates. So each product costs up to 2^-e + 1/b, which is
    also more than the 1/2 of a fused multiply-add.
    """
    return 16 + k * (5 / 8 if capability >= (8, 0) else 5 / 4)


def assert_product(got, a, b, bias=None):
    left, right = exact(a), exact(b)
    want, info = left @ right + (0 if bias is None else exact(bias)), torch.finfo(got.dtype)
    rounding = info.eps * np.maximum(abs(want), info.tiny)
    units = gpu_sum_error(a.shape[-1], torch.cuda.get_device_capability()) if a.is_cuda else 16
    summing = units * oracle.eps(F64 if a.dtype == F64 else F32) * (abs(left) @ abs(right))
    oracle.assert_within(got, want, rounding + summing)


def product(left, right):
    return oracle.Gradient(left @ right, abs(left) @ abs(right))


def check(a, b, flags, dtype=None, function=mx.dot, scale=1):
    """a and b are given untransposed."""
    stored = [
        (x.mT.contiguous() if flag else x).detach().requires_grad_()
        for x, flag in zip((a, b), flags, strict=True)
    ]
    y = function(*stored, *flags, dtype=dtype)
    assert y.dtype == (dtype or a.dtype)
    assert_product(y, a, b)
    g = oracle.incoming_like(y) * scale
    y.backward(g)
    a, b, incoming = exact(a), exact(b), exact(g)
    wanted = product(incoming, b.swapaxes(-1, -2)), product(a.swapaxes(-1, -2), incoming)
    for x, flag, want in zip(stored, flags, wanted, strict=True):
        oracle.assert_gradient(x.grad.mT if flag else x.grad, want, g)


@pytest.mark.usefixtures("_always_on_own_kernel")
@pytest.mark.parametrize("flags", FLAGS, ids=name)
@pytest.mark.parametrize(("m", "k", "n"), SIZES)
def test_every_regime(m, k, n, flags):
    for source, target in [(F16, None), (BF16, F32), (F32, None)]:
        check(torch.randn(m, k, dtype=source), torch.randn(k, n, dtype=source), flags, target)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)), ids=name)
def test_every_dtype_pair(source, target):
    check(
        torch.randn(40, 50, dtype=source), torch.randn(50, 60, dtype=source), (False, True), target
    )


@pytest.mark.usefixtures("_always_on_own_kernel")
@pytest.mark.parametrize("seed", range(40))
def test_random_layouts(seed):
    rng = random.Random(seed)
    batch, m, k, n = rng.randint(1, 4), *(rng.choice([1, 2, 5, 16, 33, 100]) for _ in range(3))
    dtype = rng.choice([F16, BF16, F32])
    a, b = (
        oracle.scrambled(torch.randn(shape, dtype=dtype), rng)
        for shape in [(batch, m, k), (batch, k, n)]
    )
    check(
        a,
        b[:1].expand_as(b) if seed % 3 else b,
        (False, False),
        rng.choice([None, F32]),
        mx.batch_dot,
    )


@pytest.mark.parametrize("flags", FLAGS, ids=name)
def test_batches_of_any_rank(flags):
    check(
        torch.randn(2, 3, 4, 50, dtype=F16),
        torch.randn(2, 3, 50, 6, dtype=F16),
        flags,
        None,
        mx.batch_dot,
    )


@pytest.mark.parametrize("dtype", [F16, F32], ids=name)
@pytest.mark.parametrize("flags", FLAGS, ids=name)
@pytest.mark.parametrize(
    ("rows", "columns"), list(itertools.product([(), (3,), (2, 3)], repeat=2)), ids=name
)
def test_contracts_like_tensordot(dtype, flags, rows, columns):
    a, b = torch.randint(-4, 5, (*rows, 5)).to(dtype), torch.randint(-4, 5, (5, *columns)).to(dtype)
    got = mx.dot(a.movedim(-1, 0) if flags[0] else a, b.movedim(0, -1) if flags[1] else b, *flags)
    assert got.tolist() == np.tensordot(exact(a), exact(b), 1).tolist()


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("m", [1, 30])
def test_long_repetitive_sums_do_not_drift(transpose_b, m):
    for k, value in [(256, 0.3), (4096, 0.3), (70000, 0.1), (70000, 0.77)]:
        a, b = torch.full((m, k), value, dtype=F16), torch.full((k, 64), 0.9, dtype=F16)
        y = mx.dot(a, b.T.contiguous() if transpose_b else b, False, transpose_b, dtype=F32)
        assert_product(y, a, b)


@pytest.mark.parametrize(
    ("m", "k", "transpose_b"),
    [(1, 767, False), (1, 1535, False), (1, 1536, False), (1, 8192, True), (33, 3072, True)],
)
def test_no_float32_constant_drifts(m, k, transpose_b):
    """A sum of equal terms errs most when it ends just below a power of two, and when the bits
    that each addition drops are just off a half. The columns try every pattern of those bits."""
    n = 256 if m == 1 else 64
    for largest in (1, 1 / 88, 1 / 96):
        values = largest * (1 - torch.arange(n) * 2.0**-24 * 7)
        a, b = torch.ones(m, k), values.expand(k, n).contiguous()
        y = own_matmul(a, b.T.contiguous() if transpose_b else b, False, transpose_b)
        assert_product(y[:1], a[:1], b)


def test_no_float16_constant_drifts():
    values = torch.arange(1024, 2048).div(2048).half()  # every significand
    a, b = torch.full((1, 8192), 0.9, dtype=F16), values[:, None].repeat(1, 8192)
    assert_product(mx.dot(a, b, False, True, dtype=F32), a, b.T)


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 389, 70), (3, 384, 259), (40, 30, 21)])
def test_infinities_and_nans_stay_in_their_own_rows_and_columns(m, k, n, transpose_b):
    a, b = torch.ones(m, k), torch.ones(k, n)
    a[1, -1], b[-2, -1] = torch.inf, torch.nan
    want = torch.full((m, n), float(k))
    want[1], want[:, -1] = torch.inf, torch.nan
    y = own_matmul(a, b.T.contiguous() if transpose_b else b, False, transpose_b)
    torch.testing.assert_close(y, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(48))
def test_products_into_a_given_tensor(seed):
    """Sums of small integers are exact, so each result is the exact one, rounded once."""
    rng = random.Random(seed)
    sizes = [(2, 40, 70), (3, 384, 259), (70, 40, 3), (100, 9, 20), (100, 260, 20), (3, 0, 4)]
    (m, k, n), batch = sizes[seed % len(sizes)], rng.choice([(), (), (2,)])
    dtype, flags = rng.choice([F16, BF16, F32]), rng.choice(FLAGS)

    def integers(*shape, dtype=dtype):
        return torch.randint(-8, 9, shape).to(dtype)

    a, b = integers(*batch, m, k), integers(*batch, k, n)
    out = integers(*batch, m, n, dtype=rng.choice([dtype, F32, BF16]))
    if rng.random() < 0.5:
        out = oracle.scrambled(out, rng)
    bias, accumulates = rng.choice([None, integers(n), integers(m, 1), out]), rng.random() < 0.5
    want = exact(a) @ exact(b) + (0 if bias is None else exact(bias)) + accumulates * exact(out)
    around = torch.tensor([], dtype=out.dtype).set_(out.untyped_storage())
    gaps = around.isnan().sum()

    a, b = (x.mT.contiguous() if flag else x for x, flag in zip((a, b), flags, strict=True))
    matmul_into(out, a, b, *flags, bias, accumulates)
    assert out.tolist() == torch.tensor(want.astype(np.float32)).to(out.dtype).tolist()
    assert around.isnan().sum() == gaps


@pytest.mark.parametrize("flags", FLAGS, ids=str)
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(40, 1, 33), (40, 2, 33), (41, 3, 70), (200, 341, 150), (50, 1027, 34), (36, 3200, 40)],
)
def test_products_in_pairs(m, k, n, offset, flags):
    """Lines start at a whole pair or within one, and an odd k leaves one over."""

    def integers(rows, columns, is_transposed):
        rows, columns = (columns, rows) if is_transposed else (rows, columns)
        stored = torch.full((rows, columns + 2 + columns % 2), torch.nan, dtype=BF16)
        return stored[:, offset : offset + columns].copy_(torch.randint(-8, 9, (rows, columns)))

    a, b, out = integers(m, k, flags[0]), integers(k, n, flags[1]), torch.ones(m, n)
    matmul_into(out, a, b, *flags, None, True, True)
    want = exact(a.T if flags[0] else a) @ exact(b.T if flags[1] else b) + 1
    assert out.tolist() == want.tolist()


def test_what_out_held_is_ignored_unless_the_product_accumulates():
    out = torch.full((2, 4), torch.nan)
    matmul_into(out, torch.ones(2, 3), torch.ones(3, 4), False, False)
    assert (out == 3).all()


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        (lambda: torch.zeros(2, 5), "shape"),
        (lambda: torch.zeros(1, 4), "shape"),
        (lambda: torch.zeros(1, 2, 4), "shape"),
        (lambda: torch.zeros(4).expand(2, 4), "expanded"),
        (lambda: torch.zeros(2, 4, dtype=F64), "dtypes"),
    ],
)
def test_an_unfit_out_is_refused(out, cause):
    out = out()
    with pytest.raises(ValueError, match=cause):
        matmul_into(out, torch.ones(2, 3), torch.ones(3, 4), False, False)
    assert not out.any()


@pytest.mark.parametrize(("dtype", "m"), [(F16, 1), (F16, 17), (BF16, 17)], ids=name)
def test_sums_of_one_sign_at_every_length(dtype, m):
    """With one sign, the errors of a sum that truncates all add up."""
    a, b = torch.rand(m, 8192, dtype=dtype), torch.rand(8192, 8, dtype=dtype)
    for k in [*range(1, 260), 511, 512, 1000, 2048, 4096, 8192]:
        assert_product(mx.dot(a[:, :k], b[:k], dtype=F32), a[:, :k], b[:k])


def tensor_core_add(terms, extra_bits):
    """The model's sum of each row of positive terms."""

    def truncate(x, largest, bits):
        step = np.ldexp(1.0, np.frexp(largest)[1] - bits)
        return x // step * step

    total = truncate(terms, terms.max(1, keepdims=True), 24 + extra_bits).sum(1)
    return truncate(total, total, 24)


@pytest.mark.parametrize("capability", TENSOR_CORES, ids=name)
def test_the_gpu_bound_fits_a_model_of_tensor_cores(capability):
    """No GPU is needed to see that the bound holds, and that it must grow with k."""
    block, extra_bits = TENSOR_CORES[capability]
    a, b = exact(torch.rand(2, 4, 4096, dtype=F16))
    products = a * b
    # The worst case: after a 1, each block loses nearly all that it can.
    products[0] = oracle.eps(F32) / 2**extra_bits * 0.999
    products[0, ::block] += oracle.eps(F32) * (1 - 2.0**-extra_bits)
    products[0, 0] = 1
    total, want = np.zeros(4), products.cumsum(1)
    for k in range(block, 4097, block):
        total = tensor_core_add(np.column_stack([total, products[:, k - block : k]]), extra_bits)
        units = abs(total / want[:, k - 1] - 1) / oracle.eps(F32)
        assert units.max() <= gpu_sum_error(k, capability)
    assert units.min() > 16 and units.max() > 0.45 * gpu_sum_error(4096, capability)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=name)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 50001, 1), (2, 9001, 67), (30, 4097, 33)])
def test_long_sums_of_integers_are_exact(dtype, m, k, n):
    """Even on tensor cores, whose bound at this length would hide a missing term."""
    a, b = (torch.randint(-8, 9, shape).to(dtype) for shape in [(m, k), (k, n)])
    oracle.assert_within(mx.dot(a, b, dtype=F32), exact(a) @ exact(b), 0)


@pytest.mark.parametrize(("size", "scale"), [(1e-4, 1e6), (1e4, 1e-8)])
def test_float32_gradients_outside_float16s_range(size, scale):
    a, b = (torch.randn(20, 20).clamp(-4, 4).mul(size).half() for _ in range(2))
    check(a, b, (False, False), F32, scale=scale)


@pytest.mark.parametrize("scale", [0, 1e-35, 1, 1e35])
def test_narrowed_gradients_keep_their_size(scale):
    gradient = torch.randn(50, 9) * scale
    narrow, factor = narrow_gradient(gradient, F16)
    error = (narrow.float() * factor).double() - gradient
    assert error.norm() <= oracle.eps(F16) * gradient.double().norm()


@pytest.mark.usefixtures("_always_on_own_kernel")
@pytest.mark.parametrize("dtype", FLOATS, ids=name)
@pytest.mark.parametrize("rows", [(), (2,), (3, 40)], ids=name)
def test_linear(dtype, rows):
    x, weight, bias = (
        torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(*rows, 70), (33, 70), 33]
    )
    y = mx.linear(x, weight, bias)
    assert_product(y, x, weight.T, bias)
    g = torch.randn_like(y)
    y.backward(g)
    flat = exact(g).reshape(-1, 33)
    for got, want in [
        (x, product(exact(g), exact(weight))),
        (weight, product(flat.T, exact(x).reshape(-1, 70))),
        (bias, product(np.ones(len(flat)), flat)),
    ]:
        oracle.assert_gradient(got.grad, want, g)


def test_bias_is_added_before_rounding():
    x, weight = torch.tensor([[2048.0, 1]], dtype=F16), torch.ones(1, 2, dtype=F16)
    assert mx.linear(x, weight, torch.tensor([-2048.0], dtype=F16)).tolist() == [[1]]


@pytest.mark.parametrize("dtype", [F16, F64], ids=name)
@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty(dtype, m, k, n):
    x, weight, bias = (
        torch.ones(shape, dtype=dtype, requires_grad=True) for shape in [(m, k), (n, k), n]
    )
    assert torch.equal(mx.dot(x, weight, False, True), torch.full((m, n), k, dtype=dtype))
    y = mx.linear(x, weight, bias)
    y.sum().backward()
    assert (y == k + 1).all() and (x.grad == n).all() and (weight.grad == m).all()


def test_an_infinite_gradient_stays_in_its_own_row():
    a = torch.ones(2, 3, dtype=torch.float16, requires_grad=True)
    y = mx.dot(a, torch.ones(3, 2, dtype=torch.float16), dtype=torch.float32)
    y.backward(torch.tensor([[torch.inf, 1], [100, 200]]))
    assert a.grad.tolist() == [[torch.inf] * 3, [300] * 3]
