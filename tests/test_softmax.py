import itertools
import random

import numpy as np
import oracle
import pytest
import torch
from oracle import BF16, F16, F32, F64, FLOATS, REGIMES, along, exact, name

import torch_mxops as mx

FUNCTIONS = [mx.softmax, mx.log_softmax, mx.softmin]
INF, NAN = torch.inf, torch.nan
pytestmark = pytest.mark.usefixtures("device")
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=name)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=name)


def truth_of(function, x, dim, **options):
    return oracle.Softmax(x, dim, sign=-1 if function is mx.softmin else 1, **options)


def check_values(function, x, dim=-1, truth=None, **options):
    y, truth = function(x, dim, **options), truth or truth_of(function, x, dim, **options)
    assert y.dtype == (options.get("dtype") or x.dtype)
    oracle.assert_softmax(y, truth, function is mx.log_softmax)
    return y, truth


def check_gradient(function, x, g, truth):
    log = function is mx.log_softmax
    want = truth.gradient(exact(g.nan_to_num(0)), log)
    oracle.assert_gradient_or_zero(x.grad, want, g, truth.dim, units=(2 if log else 4, 32))
    assert not x.grad.masked_fill(torch.tensor(truth.keep), 0).any()
    return want


def check(function, x, dim=-1, arrange=lambda g: g, g=None, truth=None, **options):
    x = x.detach().requires_grad_()
    y, truth = check_values(function, x, dim, truth, **options)
    g = oracle.incoming_like(y) if g is None else g.to(y.dtype)
    g = g.masked_fill(~torch.tensor(truth.keep), NAN)
    y.backward(arrange(g))
    return truth, check_gradient(function, x, g, truth), g


def logits(shape, dim, dtype):
    """Longer rows vary more, or their whole gradient would be lost among float16's subnormals."""
    return (torch.randn(shape) * (3 if shape[dim] < 50000 else 4.5)).to(dtype)


@each_dtype
@pytest.mark.parametrize(("shape", "dim"), REGIMES, ids=name)
def test_every_regime(shape, dim, dtype):
    x = logits(shape, dim, dtype)
    truth, _, _ = check(mx.softmax, x, dim)
    check(mx.log_softmax, x, dim, truth=truth)


@pytest.mark.parametrize(("shape", "dim"), REGIMES, ids=name)
def test_every_regime_with_options(shape, dim):
    rng = random.Random(str(shape))
    x = logits(shape, dim, rng.choice(FLOATS)) * 0.7
    length = torch.randint(-1, shape[dim] + 3, x.sum(dim).shape)
    mask = torch.rand(shape) < 0.7
    for options in [{"length": length}, {"mask": mask}, {"length": length, "mask": mask}]:
        poisoned = x.masked_fill(~torch.tensor(oracle.keep_of(x, dim, **options)), NAN)
        check(
            rng.choice(FUNCTIONS),
            poisoned,
            dim,
            temperature=0.7,
            dtype=rng.choice(FLOATS),
            **options,
        )


@each_function
@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)), ids=name)
def test_every_dtype_pair(function, source, target):
    check(function, (torch.randn(5, 77, dtype=F64) * 4).to(source), dtype=target)


@pytest.mark.parametrize("seed", range(120))
def test_random_layouts_and_options(seed):
    rng = random.Random(seed)
    shape = oracle.random_shape(rng)
    dim = rng.randrange(len(shape))
    rows = [rng.choice([size, size, 1]) for size in shape[:dim] + shape[dim + 1 :]]
    mask_shape = [rng.choice([size, size, 1]) for size in shape[rng.randrange(len(shape)) :]]
    options = {
        "dtype": rng.choice([None, None, *FLOATS]),
        "temperature": rng.choice([None, 0.5, 3, oracle.scrambled(torch.rand(rows) + 0.5, rng)]),
        "length": rng.choice(
            [None, torch.randint(100, rows, dtype=rng.choice([torch.int8, torch.int64]))]
        ),
        "mask": rng.choice([None, oracle.scrambled(torch.rand(mask_shape) < 0.6, rng)]),
    }
    x = oracle.scrambled(torch.randn(shape, dtype=rng.choice(FLOATS)), rng)
    before = x.clone()
    check(rng.choice(FUNCTIONS), x, dim, lambda g: oracle.scrambled(g, rng), **options)
    assert torch.equal(x, before)


@each_function
@each_dtype
@pytest.mark.parametrize(
    ("shape", "dim"), [((6, 10), 1), ((2, 70001), 1), ((1100, 70), 0)], ids=name
)
def test_temperature_gradient(function, dtype, shape, dim):
    x = logits(shape, dim, dtype)
    temperature = (
        torch.rand(x.sum(dim).shape, dtype=torch.promote_types(dtype, F32)) + 0.5
    ).requires_grad_()
    truth, dx, g = check(function, x, dim, temperature=temperature, mask=torch.rand(shape) < 0.9)
    units = (2 if function is mx.log_softmax else 4, 32)
    got, want = temperature.grad.unsqueeze(dim), truth.temperature_gradient(dx)
    oracle.assert_gradient(got, want, g, dim, units=units)


@pytest.mark.parametrize(("size", "dtype"), oracle.ODD_ROWS, ids=name)
def test_rows_at_every_alignment(size, dtype):
    x = logits((2, 1 if size > 5000 else 3, size), -1, dtype)
    g, truth = oracle.incoming_like(x), oracle.Softmax(x)
    gradients = list(oracle.at_every_alignment(g))
    for offset, view in enumerate(oracle.at_every_alignment(x)):
        shifted = gradients[offset * 2 % 9]
        check(FUNCTIONS[offset // 2 % 2], view, -1, lambda _, g=shifted: g, g, truth)


@each_dtype
@pytest.mark.parametrize("size", [9, 200, 9001])
@pytest.mark.parametrize("dim", [0, 1])
def test_masks_written_as_large_negative_numbers(dtype, size, dim):
    for rows in oracle.additively_masked(size, dtype):
        x = along(rows, dim)
        truth, _, _ = check(mx.softmax, x, dim)
        # A hidden position's result may overflow, and must still get its gradient.
        check(mx.log_softmax, x, dim, truth=truth)
        check(mx.softmin, -x, dim, temperature=0.7)


def underflowing_tail(size, peaks, lead=17.7):
    """Every probability but the peaks' is 0 in float16, or nearly, though together they count."""
    x = torch.rand(size) / 4
    x[peaks] = lead - np.log(len(peaks)) + torch.linspace(0, 0.2, len(peaks))
    return x.half()


@pytest.mark.parametrize(
    ("size", "dim", "option"),
    [
        *itertools.product([3000], [0, 1], ["plain", "softmin", "temperature", "mask", "length"]),
        *itertools.product([30001], [0, 1], ["plain", "mask", "dtype"]),
        (151936, 1, "softmin"),
        (151936, 1, "length"),
    ],
)
def test_float16_tails_that_underflow(size, dim, option):
    one, two = underflowing_tail(size, [5]), underflowing_tail(size, [5, size // 2])
    one_hot = (torch.arange(size) == 5).float()
    top_k = (torch.arange(size) < 8).float().index_fill(0, torch.tensor(size // 2), 1)
    rows = [
        (one, 1024 * one_hot),
        (one, 1024 * one_hot + 4),
        (two, 1024 * top_k),
        (underflowing_tail(size, [5], lead=16.6), one_hot),
    ]
    x, g = (along(torch.stack(column), dim) for column in zip(*rows, strict=True))
    function, x, options = {
        "plain": (mx.softmax, x, {}),
        "softmin": (mx.softmin, -x, {}),
        "temperature": (mx.softmax, x / 2, {"temperature": 0.5}),
        "mask": (mx.softmax, x, {"mask": (torch.rand(x.shape) < 0.8) | (x > 1)}),
        "length": (mx.softmax, x, {"length": torch.tensor([size - 7])}),
        "dtype": (mx.softmax, x, {"dtype": F32}),
    }[option]
    check(function, x, dim, g=g, **options)

    x.requires_grad_()
    y = function(x, dim, **options)
    y.backward(torch.ones_like(y))
    oracle.assert_zero_gradient(x.grad, terms=2 * exact(y) + np.finfo(np.float16).tiny)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=name)
@pytest.mark.parametrize(
    ("size", "dim"), [(10, 1), (10, 0), (700, 1), (700, 0), (50257, 1), (20001, 0)]
)
@pytest.mark.parametrize("option", ["plain", "temperature", "mask", "dtype"])
def test_log_softmax_gradients_that_nearly_cancel(dtype, size, dim, option):
    """As in distillation, where the incoming gradient is minus a nearby distribution."""
    x = along(torch.randn(2 if size > 1000 else 20, size) * 2, dim).to(dtype)
    options = {
        "plain": {},
        "temperature": {"temperature": 2.0},
        "mask": {"mask": (torch.rand(x.shape) < 0.8) | (x >= x.median(dim, True).values)},
        "dtype": {"dtype": F32},
    }[option]
    teacher = oracle.Softmax(x + 0.05 * torch.randn(x.shape), dim, **options)
    check(mx.log_softmax, x, dim, g=-1024 * torch.tensor(teacher.p), **options)


@pytest.mark.parametrize(
    ("function", "dtype", "size"),
    [
        *itertools.product(FUNCTIONS, FLOATS, [5, 100]),
        *zip([*FUNCTIONS, mx.log_softmax], [F16, F32, BF16, F64], [70001] * 4, strict=True),
    ],
    ids=name,
)
@pytest.mark.parametrize("dim", [0, 1])
def test_non_finite_rows(function, dtype, size, dim):
    x = torch.randn(7, size, dtype=dtype)
    x[0, 1], x[1, -1], x[2], x[3, :-1], x[4, 1:], x[5, 0] = NAN, INF, -INF, -INF, -INF, -INF
    x = -x if function is mx.softmin else x
    y, _ = check_values(function, along(x, dim), dim)
    assert y.isnan().all(dim).tolist() == [True] * 3 + [False] * 4


@each_function
@each_dtype
@pytest.mark.parametrize("temperature", [1e-300, 1e-30, 1e-4, 4.0, 1e15, 1e38, 1e300])
def test_extreme_logits_and_temperatures(function, dtype, temperature):
    largest = torch.finfo(dtype).max if dtype != F64 else 8e307
    x = torch.tensor([[1, -1, 0.5, 0], [1, 1, -1, -1], [1e-3, 0, -1e-3, 0]], dtype=F64) * largest
    check_values(function, torch.cat([x, torch.randn(1, 4)]).to(dtype), temperature=temperature)


@each_function
@each_dtype
def test_results_down_to_subnormals(function, dtype):
    gaps = torch.linspace(0, 760 if dtype == F64 else 110, 999, dtype=F64)
    check_values(function, torch.stack([gaps, 0 * gaps], 1).to(dtype))


@pytest.mark.parametrize("dtype", [F32, F64], ids=name)
@pytest.mark.parametrize("columns", [1, 40])
def test_long_rising_and_constant_rows(dtype, columns):
    size = 2_000_000 // (1 + 9 * columns) * 2
    for row in [
        torch.linspace(0, 3, size),
        torch.full((size,), -9.3).index_fill(0, torch.tensor(0), 0),
    ]:
        check_values(mx.softmax, row.to(dtype)[:, None].repeat(1, columns), 0)


@each_function
def test_bad_temperature_entries_spoil_only_their_rows(function):
    temperature = torch.tensor([1, 0, -1, NAN, INF, 2])
    y = function(torch.randn(6, 40), temperature=temperature)
    assert y.isnan().all(1).tolist() == y.isnan().any(1).tolist() == [False, *[True] * 4, False]


@each_function
@pytest.mark.parametrize("dtype", [BF16, F32], ids=name)
def test_huge_incoming_gradients(function, dtype):
    x = torch.zeros(2, 64, dtype=dtype, requires_grad=True)
    g = torch.full_like(x, 3e38)
    g[:, 0] = -3e37
    function(x).backward(g)
    check_gradient(function, x, g, truth_of(function, x, 1))


@each_function
@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 3), (3, 0)], ids=name)
def test_scalars_and_empties(function, shape):
    x = torch.randn(shape, requires_grad=True)
    y = function(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape
    assert (y == (function is not mx.log_softmax)).all() and (x.grad == 0).all()


@each_function
@pytest.mark.parametrize("size", [8, 24, 200, 5000, 70000])
def test_a_rows_bits_do_not_depend_on_other_rows(function, size):
    rows = 19 if size < 10000 else 5
    x, length = torch.randn(rows, size), torch.randint(size, (rows,))
    assert torch.equal(function(x)[3:4], function(x[3:4]))
    assert torch.equal(function(x, length=length)[3:4], function(x[3:4], length=length[3:4]))


@each_function
@pytest.mark.parametrize(
    ("source", "target"),
    [(F16, F16), (BF16, BF16), (F32, F32), (F64, F64), (F32, F64), (F32, F16)],
    ids=name,
)
@pytest.mark.parametrize("learns", [False, True], ids=["fixed", "learned"])
def test_what_backward_keeps(function, source, target, learns):
    x = torch.randn(4, 99, dtype=source, requires_grad=True)
    temperature = torch.ones(4, requires_grad=True) if learns else None
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = function(x, dtype=target, temperature=temperature)
    is_narrow_log = function is mx.log_softmax and target.itemsize == 2
    kept = x if is_narrow_log or target.itemsize < source.itemsize or learns else y
    assert [t.data_ptr() for t in saved if t.numel() >= x.numel()] == [kept.data_ptr()]
    assert sum(t.numel() for t in saved) <= x.numel() + 4 * len(x)


def test_dense_layouts_are_kept():
    x = torch.randn(2, 5, 4, 3).contiguous(memory_format=torch.channels_last)
    assert mx.softmax(x, 1).stride() == x.stride()


@pytest.mark.parametrize("shape", [(70, 50), (40, 3000), (9, 70000)], ids=name)
def test_operands_laid_out_the_other_way_give_the_same_bits(shape):
    x = torch.randn(shape).half().requires_grad_()
    mask, g = torch.rand(shape) < 0.8, torch.randn(shape).half()
    results = []
    for arrange in (torch.clone, lambda t: t.T.contiguous().T):
        y = mx.softmax(x, mask=arrange(mask))
        results.append((y, *torch.autograd.grad(y, x, arrange(g))))
    assert all(map(torch.equal, *results))


@each_function
@pytest.mark.parametrize("size", [24, 200, 5000])
def test_a_huge_neighbour_leaves_a_rows_gradient_as_it_is(function, size):
    """Rows that need rescaling take their whole tile or warp through another formula."""
    x, g = torch.randn(9, size).to(BF16).requires_grad_(), torch.randn(9, size).to(BF16)
    g[3] *= 2.0**-120
    y = function(x)
    (alone,) = torch.autograd.grad(y, x, g, retain_graph=True)
    g[4] *= 2.0**100
    (beside,) = torch.autograd.grad(y, x, g)
    assert alone[:4].any(1).all() and torch.equal(alone[:4], beside[:4])
    assert torch.equal(alone[4] * 2.0**100, beside[4])


@pytest.mark.parametrize("dtype", [BF16, F32], ids=name)
def test_incoming_gradients_whose_difference_overflows(dtype):
    x = torch.tensor([[2.0, 0.0]] * 3, dtype=dtype, requires_grad=True)
    g = torch.tensor([[3e38, -3e38]] * 3, dtype=dtype)
    mx.softmax(x).backward(g)
    check_gradient(mx.softmax, x, g, truth_of(mx.softmax, x, 1))
