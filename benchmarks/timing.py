"""Checks a case, then times its contenders in turn."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.cases import Case, Function

Work = Callable[[], object]
FORWARD_ONLY = ("numpy", "onnxruntime", "flag_gems")


@dataclass
class Result:
    family: str
    label: str
    mode: str
    elements: int
    flops: int
    seconds: dict[str, float]


def relative_error(got: Tensor, want: Tensor) -> float:
    finite = want.isfinite()
    if not torch.equal(got.isfinite(), want.to(got.dtype).isfinite()):
        return float("inf")
    got, want = got.double()[finite], want.double()[finite]
    return float((got - want).norm() / want.norm().clamp(min=1e-300))


def reference(case: Case) -> Tensor:
    return case.eager(*(x.double() if x.is_floating_point() else x for x in case.inputs))


def check(case: Case) -> None:
    got, want = case.ours(*case.inputs), reference(case)
    # Loose enough for sums that cancel and for peers' float32 references; the tests are strict.
    limit = (
        max(torch.finfo(got.dtype).eps, torch.finfo(want.dtype).eps, 1e-14) * 64
        if got.is_floating_point()
        else 0
    )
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


def interleave(contenders: dict[str, Work], rounds: int, on_gpu: bool) -> dict[str, float]:
    """The median seconds of a call. Each round gives every contender about 4 ms."""
    once = {name: _elapsed(work, 1, on_gpu) for name, work in contenders.items()}
    once = {
        name: _elapsed(work, 1, on_gpu) if once[name] < 0.5 or name == "compiled" else once[name]
        for name, work in contenders.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            slow = once[name] > 20 * once["ours"] and once[name] > 0.05
            # Each thread pool's workers spin for a while after a large product.
            pause = 0.15 if name == "numpy" and once[name] > 5e-3 else 0
            time.sleep(pause)
            if not (slow and samples[name]):
                repeats = max(1, int(4e-3 / once[name]))
                samples[name].append(once[name] if slow else _elapsed(work, repeats, on_gpu))
            time.sleep(pause)
    return {name: statistics.median(times) for name, times in samples.items()}


def measure(case: Case, mode: str, rounds: int, compiles: bool) -> Result:
    """`mode` is "forward", "with grad" (forward only, recording a graph) or "backward" (both)."""
    inputs = [
        x.detach().requires_grad_(mode != "forward" and x.is_floating_point()) for x in case.inputs
    ]
    leaves = [x for x in inputs if x.requires_grad]
    functions = {"ours": case.ours, "eager": case.eager, **case.others}
    if compiles and case.compiles:
        torch.compiler.reset()
        functions["compiled"] = torch.compile(case.eager, dynamic=False)
    if mode != "forward":
        functions = {name: f for name, f in functions.items() if name not in FORWARD_ONLY}
    incoming = torch.randn_like(case.ours(*inputs)) if mode == "backward" else None

    def work(function: Function) -> Work:
        if incoming is None:
            return lambda: function(*inputs)
        return lambda: torch.autograd.grad(function(*inputs), leaves, incoming)

    contenders = {name: work(function) for name, function in functions.items()}
    first = case.inputs[0]
    if first.layout == torch.strided and not case.flops:
        contenders["copy"] = first.clone
    elements = max(x.numel() for x in case.inputs)
    return Result(
        case.family,
        case.label,
        mode,
        elements,
        case.flops,
        interleave(contenders, rounds, first.is_cuda),
    )
