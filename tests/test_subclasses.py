"""Tensor subclasses and nested tensors, which know torch's ops and not ours."""

import pytest
import torch
import torch.nn.functional as F
from calls import CALLS, inputs, kernels_run_by, value_and_gradients
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import torch_mxops as mx


class Boxed(torch.Tensor):
    """Has no memory of its own, and knows only torch's ops."""

    @staticmethod
    def __new__(cls, content):
        box = cls._make_wrapper_subclass(
            cls, content.shape, content.stride(), dtype=content.dtype, device=content.device
        )
        box.content = content
        return box

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        assert op.namespace == "aten"
        args, kwargs = tree_map_only(Boxed, lambda box: box.content, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, Boxed, op(*args, **kwargs))


class Quantised(torch.Tensor):
    """Like the weights of quantisation libraries, it supports F.linear and no other product."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            x, weight, *bias = args
            return F.linear(x, weight.as_subclass(torch.Tensor) / 4, *bias)
        assert function.__name__ not in ("to", "t", "transpose", "reshape", "matmul", "addmm")
        return super().__torch_function__(function, types, args, kwargs)


class Tagged(torch.Tensor):
    """Changes no op."""


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("boxed", [0, 1], ids=["x", "t"])
def test_a_wrapper_subclass(call, boxed):
    arguments = inputs()
    want = value_and_gradients(call, arguments)
    arguments[boxed] = Boxed(arguments[boxed].detach()).requires_grad_()
    got = value_and_gradients(call, arguments)
    assert_close(tree_map_only(Boxed, lambda box: box.content, got), want)


def test_a_subclass_that_changes_no_op_keeps_our_kernels():
    x = torch.randn(3, 4).as_subclass(Tagged)
    assert kernels_run_by(lambda: mx.softmax(x)) == {"softmax"}
    assert type(mx.softmax(x)) is Tagged


@pytest.mark.parametrize("autocast", [False, True])
def test_quantised_weights(autocast):
    layer, x = mx.nn.Linear(8, 5, dtype=torch.float16), torch.randn(2, 3, 8).half()
    plain = layer.weight.detach()
    layer.weight = torch.nn.Parameter((plain * 4).as_subclass(Quantised), requires_grad=False)
    with torch.autocast("cpu", enabled=autocast):
        want = F.linear(x, plain, layer.bias)
        assert_close(layer(x), want)
        assert_close(mx.linear(x, layer.weight, layer.bias), want)


@pytest.mark.parametrize("kind", [Tagged, Quantised])
def test_a_subclass_under_compile(kind):
    x, weight = torch.randn(3, 8).half(), torch.randn(5, 8).half().as_subclass(kind)
    torch.compiler.reset()
    compiled = torch.compile(mx.linear, backend="eager", fullgraph=kind is Tagged)
    assert torch.equal(compiled(x, weight), mx.linear(x, weight))


WEIGHT = torch.linspace(-1, 1, 20).view(5, 4)
ON_NESTED = {
    "softmax": mx.softmax,
    "temperature": lambda x: mx.softmin(x, temperature=0.7),
    "sum": lambda x: mx.sum(x, -1, True),
    "linear": lambda x: mx.linear(x, WEIGHT, WEIGHT[:, 0].clone()),
    "module": mx.nn.Softmax(-1),
}
ON_JAGGED = {"amax": lambda x: mx.amax(x, -1), "mean": lambda x: mx.mean(x, -1, True)}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("layout", "name"),
    [
        *((torch.strided, name) for name in ON_NESTED),
        *((torch.jagged, name) for name in ON_NESTED | ON_JAGGED),
    ],
    ids=str,
)
def test_nested_tensors(layout, name):
    function, parts = (ON_NESTED | ON_JAGGED)[name], [torch.randn(2, 4), torch.randn(3, 4)]
    got = function(torch.nested.nested_tensor(parts, layout=layout))
    assert_close(list(got.unbind()), [function(part) for part in parts])


def test_a_function_mode_sees_the_op():
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with Watch():
        y = mx.softmax(torch.zeros(4))
    assert torch.ops.torch_mxops.softmax.default in seen
    assert y.tolist() == [0.25] * 4
