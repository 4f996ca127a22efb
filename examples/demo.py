"""Three operator families beside torch, forward and backward: time, and error against float64."""

import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import torch_mxops as mx
from torch_mxops.__main__ import describe

Function = Callable[..., Tensor]


def compare(title: str, ours: Function, torchs: Function, *inputs: Tensor) -> None:
    def step(function: Function, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        y = function(*tensors)
        return y.detach(), *torch.autograd.grad(y, tensors, incoming.to(y.dtype))

    incoming = torch.randn_like(ours(*inputs))
    exact = step(torchs, [x.double().requires_grad_() for x in inputs])
    leaves = [x.requires_grad_() for x in inputs]
    times, errors = [], []
    for function in (ours, torchs):
        pairs = zip(step(function, leaves), exact, strict=True)
        errors.append(max(float((got - want).norm() / want.norm()) for got, want in pairs))
        times.append(1e3 * min(timeit.repeat(partial(step, function, leaves), number=1, repeat=7)))
    print(
        f"{title:46}{times[0]:8.2f}{times[1]:9.2f}{times[1] / times[0]:9.1f}x"
        f"{errors[0]:11.1e}{errors[1]:12.1e}"
    )


def main() -> None:
    torch.manual_seed(0)
    print(describe(), end="\n\n")
    print(
        f"{'forward + backward':46}{'ours ms':>8}{'torch ms':>9}{'speed-up':>10}"
        f"{'our error':>11}{'torch error':>12}"
    )
    compare(
        "softmax, float16 65536x10",
        mx.softmax,
        lambda x: x.softmax(-1),
        torch.randn(65536, 10).half(),
    )
    compare(
        "softmax at T=0.7, bfloat16 512x50257",
        lambda x: mx.softmax(x, temperature=0.7),
        lambda x: (x / 0.7).softmax(-1),
        torch.randn(512, 50257).bfloat16(),
    )
    compare(
        "log_softmax down columns, float32 262144x4",
        lambda x: mx.log_softmax(x, 0),
        lambda x: x.log_softmax(0),
        torch.randn(262144, 4),
    )
    compare(
        "max, float16 6144x512",
        lambda x: mx.max(x, 1, ties="split"),
        lambda x: x.amax(1),
        torch.randn(6144, 512).half(),
    )
    compare(
        "dot, float16 128x768 by 768x768",
        mx.dot,
        torch.mm,
        torch.randn(128, 768).half(),
        torch.randn(768, 768).half(),
    )


if __name__ == "__main__":
    main()
