"""Checks a case, then times its contenders in turn."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import torch_mxops as mx
from benchmarks.case import Case, Function
from benchmarks.peers import FORWARD_ONLY

Work = Callable[[], object]


@dataclass
class Result:
    family: str
    label: str
    mode: str
    elements: int
    seconds: dict[str, float]
    flops: int


def relative_error(got: Tensor, want: Tensor) -> float:
    got = got.reshape(want.shape)  # nd has no 0-d results
    finite = want.to(got.dtype).isfinite()
    if not torch.equal(got.isfinite(), finite):
        return float("inf")
    got, want = (x.double().where(finite, 0) for x in (got, want))
    return float((got - want).norm() / want.norm().clamp(min=1e-300))


def _scope(case: Case) -> Any:
    return mx.accelerate() if case.route == "accelerate" else contextlib.nullcontext()


def check(case: Case) -> None:
    with _scope(case):
        got = case.ours(*case.inputs)
    want = case.eager(*(x.double() if x.is_floating_point() else x for x in case.inputs))
    limit = 0.0
    if got.is_floating_point():
        # Loose enough for sums that cancel and for peers' float32 references; the tests are strict.
        limit = 64 * max(torch.finfo(got.dtype).eps, torch.finfo(want.dtype).eps, 1e-13)
    if got.dtype == torch.float16:
        want = want.half()
    if not (error := relative_error(got, want)) <= limit:
        raise AssertionError(f"{case.label}: relative error {error:.2g}")


def _elapsed(work: Work, repeats: int, on_gpu: bool) -> float:
    if on_gpu:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
    begin = time.perf_counter()
    for _ in range(repeats):
        work()
    if not on_gpu:
        return (time.perf_counter() - begin) / repeats
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def interleave(case: Case, contenders: dict[str, Work], rounds: int) -> dict[str, float]:
    """The median seconds of a call. Each round gives every contender about 4 ms."""

    def elapsed(name: str, repeats: int = 1) -> float:
        with _scope(case) if name == "ours" else contextlib.nullcontext():
            return _elapsed(contenders[name], repeats, case.inputs[0].is_cuda)

    once = {name: elapsed(name) for name in contenders}
    for name, seconds in once.items():
        if seconds < 0.5 or name in ("ours", "compiled"):
            once[name] = elapsed(name)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in contenders:
            if once[name] > max(10 * once["ours"], 0.05):
                samples[name] = [once[name]]
                continue
            # Each thread pool's workers spin for a while after a large product.
            pause = 0.15 if name == "numpy" and case.flops else 0
            time.sleep(pause)
            samples[name].append(elapsed(name, max(1, int(4e-3 / once[name]))))
            time.sleep(pause)
    return {name: statistics.median(times) for name, times in samples.items()}


def _functions(case: Case, mode: str, compiles: bool) -> dict[str, Function]:
    functions = {"ours": case.ours, "eager": case.eager, **case.others}
    if case.route == "compile":
        functions = {"ours": torch.compile(case.ours, dynamic=False)}
    if case.route == "compile" or (compiles and case.compiles):
        torch.compiler.reset()
        functions["compiled"] = torch.compile(case.eager, dynamic=False)
    return {n: f for n, f in functions.items() if mode == "forward" or n not in FORWARD_ONLY}


def work_for(case: Case, mode: str, function: Function) -> Work:
    """`mode` is "forward", "with grad" (forward only, recording a graph) or "backward" (both)."""
    inputs = [
        x.detach().requires_grad_(mode != "forward" and x.is_floating_point()) for x in case.inputs
    ]
    if mode != "backward":
        return lambda: function(*inputs)
    leaves, result = [x for x in inputs if x.requires_grad], function(*inputs)
    incoming = torch.randn(result.shape, device=result.device).to(result.dtype)
    return lambda: torch.autograd.grad(function(*inputs), leaves, incoming)


def measure(case: Case, mode: str, rounds: int, compiles: bool) -> Result:
    functions = _functions(case, mode, compiles)
    contenders = {name: work_for(case, mode, function) for name, function in functions.items()}
    first = case.inputs[0]
    if first.layout == torch.strided and not case.flops:
        contenders["copy"] = first.clone
    seconds = interleave(case, contenders, rounds)
    elements = max(x.numel() for x in [*case.inputs, case.ours(*case.inputs)])
    return Result(case.family, case.label, mode, elements, seconds, case.flops)
