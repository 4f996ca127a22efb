"""torch.compile: no graph break, no needless guard, and no stale value from its cache."""

import numpy as np
import pytest
import torch
from calls import CALLS, inputs, kernels_run_by, value_and_gradients
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import fresh_cache
from torch.testing import assert_close

import torch_mxops as mx
from torch_mxops._ops import compile_cache, softmax
from torch_mxops._ops.blas import NATIVE_PRODUCTS

pytestmark = pytest.mark.usefixtures("device")
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def counted(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


@each_call
def test_compile(call):
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = inputs(torch.float16)
    assert_close(value_and_gradients(compiled, arguments), value_and_gradients(call, arguments))


def test_inductor_runs_our_kernels_at_any_size():
    def model(x, weight, target):
        logits = mx.linear(mx.softmax(x.T, 0, temperature=2.0).T, weight)
        return mx.cross_entropy(logits, target) + mx.max(logits) + mx.mean(mx.norm(x, dim=1))

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows, stance in [(6, "default"), (41, "fail_on_recompile")]:
        x, weight = (torch.randn(n, 9, dtype=torch.float16, requires_grad=True) for n in (rows, 7))
        target = torch.randint(7, (rows,))

        def step(function, x=x, weight=weight, target=target):
            return value_and_gradients(lambda x, weight: function(x, weight, target), [x, weight])

        with torch.compiler.set_stance(stance):
            assert_close(step(compiled), step(model), atol=4e-3, rtol=4e-3)
    assert (
        kernels_run_by(lambda: step(compiled))
        == kernels_run_by(lambda: step(model))
        > {"softmax_backward"}
    )


def test_compile_of_a_transform():
    def function(x):
        return torch.vmap(torch.func.grad(lambda row: mx.softmax(row)[0] + mx.norm(row)))(x)

    x = torch.randn(3, 5)
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


# Each takes x and a Python number.
WITH_A_NUMBER = {
    "temperature": lambda x, t: mx.softmax(x, temperature=2 * t) * t,
    "loss temperature": lambda x, t: mx.cross_entropy(x, x.argmin(1), temperature=2 * t) * t,
    "initial": lambda x, t: mx.max(x, 1, initial=2 * t) * t,
    "label_smoothing": lambda x, t: mx.cross_entropy(x, x.argmin(1), label_smoothing=t / 2) * t,
    "ord": lambda x, t: mx.norm(x, 4 * t) * t,
}


@pytest.mark.parametrize("function", WITH_A_NUMBER.values(), ids=WITH_A_NUMBER)
def test_a_changing_number_is_never_stale(function):
    """Inductor's cache is what would serve an earlier value."""
    x = torch.tensor([[0.0, 1.0], [0.5, -1.0]])
    compiled = torch.compile(function, fullgraph=True)
    for t in (0.9, 0.7, 0.5, 0.3):
        assert_close(compiled(x, t), function(x, t))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda x, t: mx.softmax(x, temperature=t), lambda step: 0.9**step),
        (lambda x, step: mx.entropy(x, temperature=0.9**step), int),
        (lambda x, t: mx.log_softmax(x, temperature=t), int),
        (lambda x, t: mx.logsumexp(x, temperature=t), lambda step: np.float32(0.9) ** step),
        (lambda x, t: mx.softmin(x, temperature=t), lambda step: np.float64(0.9) ** step),
        (lambda x, t: mx.min(x, 1, initial=t), lambda step: 0.9**step),
    ],
    ids=["float", "power of a step", "int", "float32", "float64", "initial"],
)
def test_an_annealed_number_compiles_at_most_twice(function, argument, dtype):
    compiled, counter = counted(function)
    x = torch.randn(3, 5, dtype=dtype, requires_grad=True)
    for value in map(argument, range(2, 9)):
        got, want = (value_and_gradients(lambda x: f(x, value), [x]) for f in (compiled, function))  # noqa: B023
        assert_close(got, want)
    assert counter.frame_count <= 2


def test_a_symbolic_temperature_beyond_float32_and_a_bad_one():
    compiled, _ = counted(lambda x, t: mx.softmax(x, temperature=t), dynamic=True)
    x = torch.tensor([0.0, 1.0])
    assert compiled(x, 1e-60).tolist() == [0, 1]
    assert compiled(x, 1e60).tolist() == [0.5, 0.5]
    if x.is_cpu:  # elsewhere it is a device assertion
        with pytest.raises(RuntimeError, match="positive and finite"):
            compiled(x, -1.0)


def test_dims_passed_in_or_from_numpy():
    def function(x, dim):
        return mx.sum(mx.softmax(x, dim), dim - 1) + mx.logsumexp(x, np.int64(0))

    x = torch.randn(4, 4)
    compiled, _ = counted(function, dynamic=True)
    for dim in (1, 0, -1):
        assert_close(compiled(x, dim), function(x, dim))


# Each takes x of shape (m, n, k), and an index of shape (m, n).
OF_ANY_SIZE = {
    "softmax": lambda x, i: mx.softmax(
        x, temperature=x.shape[-1] ** 0.5, length=i + 1, mask=x > -1
    ),
    "log_softmax": lambda x, i: mx.log_softmax(x, 0, temperature=x[0].abs() + 1),
    "extremes": lambda x, i: mx.max(x, 2) + mx.amin(x, 2) + mx.argmax(x, 2),
    "sums": lambda x, i: mx.mean(x, 2) + mx.norm(x, 2, 2) + mx.norm(x, 3, 2) + mx.nd.prod(x, 2),
    "integer mean": lambda x, i: mx.nd.mean(i) * x,
    "log_prob": lambda x, i: mx.log_prob(x, i, temperature=x[..., 0].abs() + 1),
    "logsumexp": lambda x, i: mx.logsumexp(x, (0, 2), True),
    "cross_entropy": lambda x, i: mx.cross_entropy(x.mT, i, label_smoothing=0.1),
    "pick": lambda x, i: mx.pick(x, i) + mx.pick(x, i, mode="wrap") + mx.pick(x, i, mode="raise"),
    "broadcast": lambda x, i: mx.broadcast_like(x[..., :1], x) + mx.broadcast_to(x[0], x.shape),
    "attention": lambda x, i: mx.scaled_dot_product_attention(x, x[0], x, i[:, None] > 0, 0.0),
    "products": lambda x, i: mx.linear(x, x[0], x[0, :, 0]) + mx.batch_dot(x, x, False, True),
}
each_of_any_size = pytest.mark.parametrize("function", OF_ANY_SIZE.values(), ids=OF_ANY_SIZE)


def sized_inputs(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True), torch.randint(2, shape[:2])


def assert_same_step(compiled, function, x, index):
    got, want = (value_and_gradients(lambda x: f(x, index), [x]) for f in (compiled, function))  # noqa: B023
    assert_close(got, want)


@pytest.fixture
def _as_if_with_bfloat16_hardware(monkeypatch):
    monkeypatch.setitem(NATIVE_PRODUCTS, torch.bfloat16, True)


@each_of_any_size
@pytest.mark.usefixtures("_as_if_with_bfloat16_hardware")
def test_no_guard_on_a_size(function):
    compiled, counter = counted(function, dynamic=True)
    for shape in [(3, 4, 5), (9, 70, 20), (40, 2, 33)]:
        assert_same_step(compiled, function, *sized_inputs(*shape))
    assert counter.frame_count == 1


@each_of_any_size
def test_a_size_that_depends_on_data(function):
    def of_some_rows(x, index):
        chosen = (index[:, 0] >= 0).nonzero()[:, 0]
        return function(x[chosen], index[chosen])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_step(counted(of_some_rows)[0], of_some_rows, *sized_inputs(3, 4, 5))


@pytest.mark.usefixtures("_as_if_with_bfloat16_hardware")
def test_a_products_library_is_chosen_at_run_time(device):
    layer = mx.nn.Linear(64, 48)
    compiled, counter = counted(layer, dynamic=True)
    for rows, uses_blas in [(2, False), (200, device == "cpu")]:
        x = torch.randn(rows, 64, requires_grad=True)
        with torch.autocast(device, torch.bfloat16):
            assert_close(value_and_gradients(compiled, [x]), value_and_gradients(layer, [x]))
            with torch.profiler.profile() as profile:
                compiled(x)
        assert any(event.name == "aten::addmm" for event in profile.events()) == uses_blas
    assert counter.frame_count == 1


def test_another_release_gets_no_cached_formula(monkeypatch):
    def gradient_ops():
        torch.compiler.reset()
        compiled = torch.compile(lambda x: mx.softmax(x), fullgraph=True)
        return kernels_run_by(lambda: value_and_gradients(compiled, [x])) - {"softmax"}

    def another_formula(dy, y, dim, kind, *rest):
        return softmax.softmax_backward_from_input(dy, y.log(), dim, kind, False)[0]

    x = torch.randn(3, 4, requires_grad=True)
    with fresh_cache(), torch.compiler.config.patch(cache_key_tag="the user's own"):
        assert gradient_ops() == {"softmax_backward"}
        monkeypatch.setattr(softmax, "softmax_backward", another_formula)
        assert gradient_ops() == {"softmax_backward"}, "the cache was not used"
        monkeypatch.setattr(compile_cache, "_TAG", "the next release")
        assert gradient_ops() == {"softmax_backward_from_input"}
