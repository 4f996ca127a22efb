import itertools
import random

import oracle
import pytest
import torch
from oracle import BF16, F16, F32, F64, FLOATS, REGIMES, name

import torch_mxops as mx

FUNCTIONS = [mx.softmax, mx.log_softmax, mx.softmin]
INF, NAN = torch.inf, torch.nan
pytestmark = pytest.mark.usefixtures("device")
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=name)


def truth_of(function, x, dim, **options):
    return oracle.Softmax(x, dim, sign=-1 if function is mx.softmin else 1, **options)


def check_values(function, x, dim=-1, **options):
    y, truth = function(x, dim, **options), truth_of(function, x, dim, **options)
    assert y.dtype == (options.get("dtype") or x.dtype)
    oracle.assert_softmax(y, truth, function is mx.log_softmax)
    return y, truth


def check(function, x, dim=-1, arrange=lambda g: g, **options):
    x = x.detach().requires_grad_()
    y, truth = check_values(function, x, dim, **options)
    g = torch.randn_like(y).masked_fill(~torch.tensor(truth.keep), NAN)
    y.backward(arrange(g))
    want = truth.gradient(oracle.exact(g), function is mx.log_softmax)
    oracle.assert_gradient(x.grad, want, g, 32)
    assert (x.grad[~torch.tensor(truth.keep)] == 0).all()
    return truth, want, g


@each_dtype
@pytest.mark.parametrize(("shape", "dim"), REGIMES, ids=name)
def test_every_regime(shape, dim, dtype):
    x = (torch.randn(shape) * 3).to(dtype)
    check(mx.softmax, x, dim)
    check(mx.log_softmax, x, dim)


@pytest.mark.parametrize(("shape", "dim"), REGIMES, ids=name)
def test_every_regime_with_options(shape, dim):
    rng = random.Random(str(shape))
    x = torch.randn(shape, dtype=rng.choice(FLOATS))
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
    ("shape", "dim"), [((6, 10), 1), ((3, 70001), 1), ((1500, 70), 0)], ids=name
)
def test_temperature_gradient(function, dtype, shape, dim):
    x = torch.randn(shape, dtype=dtype)
    temperature = (
        torch.rand(x.sum(dim).shape, dtype=torch.promote_types(dtype, F32)) + 0.5
    ).requires_grad_()
    truth, dx, g = check(function, x, dim, temperature=temperature, mask=torch.rand(shape) < 0.9)
    oracle.assert_gradient(temperature.grad, truth.temperature_gradient(dx).squeeze(dim), g, 32)


@each_function
@each_dtype
@pytest.mark.parametrize("size", [5, 100, 70001])
@pytest.mark.parametrize("dim", [0, 1])
def test_non_finite_rows(function, dtype, size, dim):
    x = torch.randn(7, size, dtype=dtype)
    x[0, 1], x[1, -1], x[2], x[3, :-1], x[4, 1:], x[5, 0] = NAN, INF, -INF, -INF, -INF, -INF
    x = -x if function is mx.softmin else x
    x = x if dim else x.T.contiguous()
    y, _ = check_values(function, x, dim)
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
    want = truth_of(function, x, 1).gradient(oracle.exact(g), function is mx.log_softmax)
    oracle.assert_gradient(x.grad, want, g, 32)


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
    x, length = torch.randn(19, size), torch.randint(size, (19,))
    assert torch.equal(function(x)[3:4], function(x[3:4]))
    assert torch.equal(function(x, length=length)[3:4], function(x[3:4], length=length[3:4]))


@pytest.mark.parametrize(
    ("dtype", "saves_input"), [(None, False), (F64, False), (F16, True)], ids=name
)
def test_what_backward_keeps(dtype, saves_input):
    x = torch.randn(4, 9, requires_grad=True)
    y = mx.softmax(x, dtype=dtype)
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors] == [(x if saves_input else y).data_ptr()]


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
