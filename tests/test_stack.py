"""The rest of PyTorch: compile, export, autocast, checkpointing, meta tensors and modules."""

import copy

import pytest
import torch
from calls import CALLS, inputs, value_and_gradients
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_mxops as mx

pytestmark = pytest.mark.usefixtures("device")
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def kernels_run_by(work):
    with torch.profiler.profile() as profile:
        work()
    return {
        event.name.removeprefix("torch_mxops::")
        for event in profile.events()
        if "torch_mxops::" in event.name
    }


@each_call
def test_compile(call):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = inputs(torch.float16)
    assert_close(value_and_gradients(compiled, arguments), value_and_gradients(call, arguments))


def test_inductor_runs_our_kernels_at_any_size():
    def model(x, weight, target):
        logits = mx.linear(mx.softmax(x.T, 0, temperature=2.0).T, weight)
        return mx.cross_entropy(logits, target) + mx.max(logits) + mx.mean(mx.norm(x, dim=1))

    torch.compiler.reset()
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


class Wrapper(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x, t):
        return self.call(x, t)


@each_call
def test_export_keeps_gradients(call):
    arguments = inputs(torch.float16)
    program = torch.export.export(Wrapper(call), tuple(x.detach() for x in arguments))
    assert_close(
        value_and_gradients(program.module(), arguments), value_and_gradients(call, arguments)
    )


def test_export_with_a_dynamic_size_and_decompositions():
    module, rows = (
        Wrapper(lambda x, t: mx.max(mx.log_softmax(x), 1) + mx.entropy(x * t)),
        torch.export.Dim("rows"),
    )
    program = torch.export.export(
        module, (torch.randn(4, 5), torch.rand(5)), dynamic_shapes=({0: rows}, None)
    )
    arguments = [torch.randn(9, 5, requires_grad=True), torch.rand(5, requires_grad=True)]
    assert_close(
        value_and_gradients(program.run_decompositions().module(), arguments),
        value_and_gradients(module, arguments),
    )


@each_call
def test_inference_mode_meta_and_checkpointing(call):
    arguments = inputs(torch.float16)
    want = value_and_gradients(call, arguments)
    with torch.inference_mode():
        assert torch.equal(call(*(x.clone() for x in arguments)), want[0])
    on_meta = value_and_gradients(call, [x.detach().to("meta").requires_grad_() for x in arguments])
    assert [(x.shape, x.dtype) for x in on_meta] == [(x.shape, x.dtype) for x in want]
    assert_close(
        value_and_gradients(lambda *xs: checkpoint(call, *xs, use_reentrant=False), arguments), want
    )


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_autocast_dtypes(device, low, dtype):
    x, index = torch.randn(4, 4, dtype=dtype), torch.arange(4)
    with torch.autocast(device, low):
        for name in ("softmax", "log_softmax", "logsumexp", "sum", "mean"):
            assert getattr(mx, name)(x, 1).dtype == getattr(torch, name)(x, 1).dtype
            assert getattr(mx, name)(x, 1, dtype=low).dtype == low
        assert mx.norm(x).dtype == torch.linalg.vector_norm(x).dtype and mx.max(x).dtype == dtype
        assert mx.dot(x, x).dtype == mx.linear(x, x, x[0]).dtype == torch.mm(x, x).dtype
        assert mx.dot(x, x, dtype=torch.float32).dtype == torch.float32
        assert mx.cross_entropy(x, index).dtype == torch.promote_types(dtype, torch.float32)
        assert (
            mx.nn.CrossEntropyLoss()(x, index).dtype == torch.nn.CrossEntropyLoss()(x, index).dtype
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Softmax", [1]),
        ("LogSoftmax", [-1]),
        ("Softmin", [0]),
        ("Linear", [4, 6]),
        ("Linear", [4, 6, False]),
    ],
)
def test_modules(name, options, dtype):
    ours, torchs = (getattr(nn, name)(*options).to(dtype) for nn in (mx.nn, torch.nn))
    ours.load_state_dict(torchs.state_dict())
    x = torch.randn(5, 3, 4, dtype=dtype).transpose(0, 1).requires_grad_()
    tolerance = {"atol": 8 * torch.finfo(dtype).eps, "rtol": 8 * torch.finfo(dtype).eps}
    assert_close(
        value_and_gradients(copy.deepcopy(ours), [x]), value_and_gradients(torchs, [x]), **tolerance
    )
    assert ours(x).is_contiguous()


def test_loss_module():
    options = {
        "weight": torch.rand(5),
        "ignore_index": 1,
        "label_smoothing": 0.1,
        "reduction": "sum",
    }
    x = torch.randn(6, 5)
    assert_close(
        mx.nn.CrossEntropyLoss(**options)(x, torch.arange(6) % 5),
        torch.nn.CrossEntropyLoss(**options)(x, torch.arange(6) % 5),
    )
    assert_close(
        mx.nn.CrossEntropyLoss()(x, x.softmax(1)), torch.nn.CrossEntropyLoss()(x, x.softmax(1))
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("shape", [(64, 1000), (4, 100_000), (2, 1_000_000)])
def test_cuda_graphs_on_a_side_stream(shape):
    x = torch.randn(shape, device="cuda", dtype=torch.float16, requires_grad=True)
    index = torch.zeros(shape[0], dtype=torch.int64, device="cuda")

    def step():
        y = (
            mx.softmax(x)
            + mx.max(x, 0, initial=0)
            + mx.dot(x, x, False, True, dtype=torch.float32)[0, 1] * 1e-6
        )
        return torch.autograd.grad(mx.cross_entropy(y, index) + mx.norm(x), x)[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.detach().normal_()
    graph.replay()
    assert torch.equal(captured, step())
