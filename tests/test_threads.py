from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calls import value_and_gradients

import torch_mxops as mx

FUNCTIONS = [
    mx.softmax,
    mx.log_softmax,
    mx.entropy,
    mx.sum,
    mx.mean,
    mx.max,
    lambda x, dim: mx.norm(x, 2, dim),
]
SHAPES = [
    ((300001,), 0),
    ((3, 70001), 1),
    ((70001, 3), 0),
    ((3000, 100), 0),
    ((500, 300), 0),
    ((9001, 10), 1),
    ((7, 90, 300), 1),
]


def results(x, dim):
    return [value_and_gradients(lambda x, f=f: f(x, dim), [x]) for f in FUNCTIONS]


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "dim"), SHAPES, ids=str)
def test_bits_do_not_depend_on_the_thread_count(shape, dim, set_threads):
    x = torch.randn(shape, requires_grad=True)
    want = results(x, dim)
    for count in (1, 3, 8):
        set_threads(count)
        assert_same_bits(results(x, dim), want)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("m", [1, 5, 20, 200])
def test_products_and_sparse_sums_do_not_either(m, set_threads):
    a, b = torch.randn(m, 1500).half(), torch.randn(1500, 333).half()
    sparse = b.double().relu().to_sparse_csr()

    def compute():
        products = [mx.dot(a, right, dtype=torch.float32) for right in (b, b.T.contiguous().T)]
        return products, mx.sum(sparse, 0), mx.sum(sparse, 1), mx.sum(sparse.float(), 1)

    want = compute()
    for count in (1, 3, 8):
        set_threads(count)
        assert_same_bits(compute(), want)


def test_calls_from_several_python_threads(device):
    cases = [(torch.randn(shape, requires_grad=True), dim) for shape, dim in SHAPES]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda case: results(*case), cases * 2))
    assert_same_bits(got, [results(*case) for case in cases] * 2)


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_forked_data_loader_workers():
    x = torch.randn(4, 100_000)
    want = mx.softmax(x)
    loader = torch.utils.data.DataLoader(
        x,
        batch_size=None,
        collate_fn=mx.softmax,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert torch.equal(torch.stack(list(loader)), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_long_columns_fit_each_threads_buffers(dtype):
    for size in range(1000, 4400, 100):
        x = torch.zeros(size, 312, dtype=dtype)
        assert torch.allclose(mx.softmax(x, 0), x + 1 / size)
