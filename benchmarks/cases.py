"""What is timed: for each family, our call and the best ways to write it without us."""

import importlib.util
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mxops as mx

Function = Callable[..., Any]
Shape = tuple[int, ...]
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@dataclass
class Case:
    family: str
    label: str
    inputs: list[Tensor]  # the first is the large one
    ours: Function
    eager: Function  # also the reference, on float64 inputs
    others: dict[str, Function] = field(default_factory=dict)
    differentiable: bool = True
    compiles: bool = True
    flops: int = 0


@dataclass
class Draw:
    """Makes inputs. With `varied`, shapes are jittered and layouts and dtypes range more widely."""

    rng: random.Random
    device: str
    varied: bool = False
    scale: float = 1

    def shape(self, shape: Shape, dim: int | tuple[int, ...] | None = None) -> Shape:
        sizes = [
            max(1, round(n * 2 ** self.rng.uniform(-0.7, 0.7))) if self.varied and n > 1 else n
            for n in shape
        ]
        # Growth goes to an axis that is kept, so that the regime stays the same.
        reduced = () if dim is None else np.atleast_1d(dim) % len(shape)
        grows = next((axis for axis in range(len(shape)) if axis not in reduced), 0)
        growth = max(self.scale, 2**26 / math.prod(sizes)) if self.device == "cuda" else self.scale
        sizes[grows] = max(1, round(sizes[grows] * growth))
        return tuple(sizes)

    def dtype(self, turn: int, *rare: torch.dtype) -> torch.dtype:
        return (
            self.rng.choice([F16, BF16, F32] * 2 + [*rare])
            if self.varied
            else (F16, BF16, F32)[turn % 3]
        )

    def tensor(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        layout = self.rng.choice(["dense"] * 6 + ["permuted", "sliced"]) if self.varied else "dense"
        stored = {"permuted": shape[::-1], "sliced": (*shape[:-1], shape[-1] + 1)}.get(
            layout, shape
        )
        x = torch.randn(stored, device=self.device)
        x = (x if dtype.is_floating_point else x.abs() * 20).to(dtype)
        return x.permute(*range(x.dim())[::-1]) if layout == "permuted" else x[..., : shape[-1]]


def describe(name: str, x: Tensor, *details: object) -> str:
    layout = () if x.layout != torch.strided or x.is_contiguous() else ("strided",)
    words = (
        name,
        str(x.dtype).removeprefix("torch."),
        "x".join(map(str, x.shape)),
        *layout,
        *details,
    )
    return " ".join(str(word) for word in words if word != "")


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def onnx_softmax(dim: int) -> Function:
    import onnx
    import onnxruntime

    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Softmax", ["x"], ["y"], axis=dim)], "g", [x], [y]
    )
    model = onnx.helper.make_model(
        graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 13)]
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Spinning workers would slow whichever contender runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {"x": x.numpy()})


def softmax_peers(x: Tensor, dim: int) -> dict[str, Function]:
    peers = {}
    if x.is_cpu and x.dtype == F32 and installed("onnxruntime") and installed("onnx"):
        peers["onnxruntime"] = onnx_softmax(dim)
    if x.is_cuda and installed("flag_gems"):
        import flag_gems

        peers["flag_gems"] = lambda x: flag_gems.softmax(x, dim)
    if x.is_cuda and dim == x.dim() - 1 and x.shape[dim] <= 65536 and installed("liger_kernel"):
        from liger_kernel.transformers.functional import liger_softmax

        peers["liger"] = liger_softmax
    return peers


AXIS_REGIMES: list[tuple[Shape, int]] = [
    ((65536, 10), 1),
    ((16384, 64), 1),
    ((6144, 512), 1),
    ((256, 4096), 1),
    ((512, 50257), 1),
    ((2, 1_000_000), 1),
    ((8, 21, 9216), 1),
    ((2048, 1000), 0),
    ((100_000, 3), 0),
    ((128, 1000), 1),
]


def softmax_case(draw: Draw, name: str, x: Tensor, dim: int, option: str) -> Case:
    ours, theirs = getattr(mx, name), getattr(F, name)
    case = partial(Case, "softmax", describe(name, x, f"dim={dim}", option))
    if option == "temperature":
        return case([x], lambda x: ours(x, dim, temperature=0.7), lambda x: theirs(x / 0.7, dim))
    if option == "dtype" and x.dtype == F32:
        return case([x], lambda x: ours(x, dim, F16), lambda x: theirs(x, dim).half())
    if option == "dtype":
        return case(
            [x],
            lambda x: ours(x, dim, F32),
            lambda x: theirs(x, dim, dtype=torch.promote_types(x.dtype, F32)),
        )
    out = torch.inf if name == "softmin" else -torch.inf
    if option == "length":
        length = torch.randint(1, x.shape[dim] + 1, x.sum(dim).shape, device=x.device)
        position = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - 1 - dim))
        return case(
            [x, length],
            lambda x, length: ours(x, dim, length=length),
            lambda x, length: theirs(x.masked_fill(position >= length.unsqueeze(dim), out), dim),
        )
    if option == "mask":
        mask = torch.rand(x.shape, device=x.device) < 0.8
        mask.select(dim, 0).fill_(True)
        return case(
            [x, mask],
            lambda x, mask: ours(x, dim, mask=mask),
            lambda x, mask: theirs(torch.where(mask, x, out), dim),
        )
    peers = softmax_peers(x, dim) if name == "softmax" else {}
    return case([x], lambda x: ours(x, dim), lambda x: theirs(x, dim), peers)


def softmax_cases(draw: Draw) -> Iterator[Case]:
    options = ["temperature", "dtype", "length", "mask"]
    for i, (shape, dim) in enumerate(AXIS_REGIMES):
        for j in range(3):
            name = ["softmax", "log_softmax", "softmax", "softmin", "log_softmax"][(3 * i + j) % 5]
            option = (draw.rng.choice(options) if draw.varied else options[i % 4]) if j == 2 else ""
            yield softmax_case(
                draw, name, draw.tensor(draw.shape(shape, dim), draw.dtype(i + j, F64)), dim, option
            )


REDUCE_REGIMES: list[tuple[Shape, Any]] = [
    *AXIS_REGIMES,
    ((32, 64, 28, 28), (0, 2, 3)),
    ((2000, 2000), None),
]
INTEGERS = (torch.uint8, torch.int32, torch.int64)


def reduce_case(
    family: str, name: str, x: Tensor, dim: Any, ours: Function, eager: Function
) -> Case:
    differentiable = x.is_floating_point() and "arg" not in name
    case = Case(
        family,
        describe(name, x, f"dim={dim}"),
        [x],
        lambda x: ours(x, dim=dim),
        lambda x: eager(x, dim=dim),
        {},
        differentiable,
    )
    if name in ("sum", "argmax") and x.is_cpu and x.dtype not in (F16, BF16):
        case.others["numpy"] = lambda x: getattr(np, name)(x.numpy(), dim)
    return case


def max_cases(draw: Draw) -> Iterator[Case]:
    for i, (shape, dim) in enumerate(REDUCE_REGIMES):
        for j, name in enumerate(["max", "min"]):
            x = draw.tensor(draw.shape(shape, dim), draw.dtype(i + j, F64, *INTEGERS))
            yield reduce_case("max", name, x, dim, getattr(mx, name), getattr(torch, f"a{name}"))


def reduce_cases(draw: Draw) -> Iterator[Case]:
    for i, (shape, dim) in enumerate(REDUCE_REGIMES):
        name = draw.rng.choice(["sum", "mean"]) if draw.varied else "sum"
        x = draw.tensor(
            draw.shape(shape, dim), draw.dtype(i, F64, *(INTEGERS if name == "sum" else ()))
        )
        yield reduce_case("sum", name, x, dim, getattr(mx, name), getattr(torch, name))
        x = draw.tensor(draw.shape(shape, dim), draw.dtype(i + 1, F64))
        yield reduce_case("norm", "norm", x, dim, mx.norm, torch.linalg.vector_norm)
        if not isinstance(dim, tuple):
            x = draw.tensor(draw.shape(shape, dim), draw.dtype(i + 2, F64, *INTEGERS))
            yield reduce_case("argmax", "argmax", x, dim, mx.argmax, torch.argmax)


def token_case(name: str, x: Tensor, index: Tensor) -> Case:
    def wide(x: Tensor) -> Tensor:
        return x.to(torch.promote_types(x.dtype, F32))

    def entropy(x: Tensor, index: Tensor) -> Tensor:
        log_p = wide(x).log_softmax(-1)
        return -(log_p.exp() * log_p).sum(-1)

    pairs: dict[str, tuple[Function, Function]] = {
        "log_prob": (
            lambda x, index: mx.log_prob(x, index, temperature=0.7),
            lambda x, index: (wide(x) / 0.7).log_softmax(-1).gather(-1, index[:, None])[:, 0],
        ),
        "cross_entropy": (mx.cross_entropy, lambda x, index: F.cross_entropy(wide(x), index)),
        "entropy": (lambda x, index: mx.entropy(x), entropy),
        "logsumexp": (
            lambda x, index: mx.logsumexp(x, dtype=F32),
            lambda x, index: wide(x).logsumexp(-1),
        ),
    }
    case = Case("token", describe(name, x), [x, index], *pairs[name])
    if name == "cross_entropy" and x.is_cuda and installed("liger_kernel"):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        # Liger overwrites logits that need a gradient, so it is timed with the copy that takes.
        case.others["liger"] = lambda x, index: LigerCrossEntropyLoss()(
            x.clone() if x.requires_grad else x, index
        )
    return case


def token_cases(draw: Draw) -> Iterator[Case]:
    shapes = [(1, 151936), (2048, 5000), (64, 32000), (512, 50257), (8, 128256), (128, 262144)]
    for i, shape in enumerate(shapes):
        for j, name in enumerate(["log_prob", "cross_entropy", ("entropy", "logsumexp")[i % 2]]):
            x = draw.tensor(draw.shape(shape, 1), draw.dtype(i + j))
            yield token_case(name, x, torch.randint(x.shape[1], x.shape[:1], device=x.device))


def dot_case(a: Tensor, b: Tensor, flags: tuple[bool, bool]) -> Case:
    def eager(a: Tensor, b: Tensor) -> Tensor:
        return (a.mT if flags[0] else a) @ (b.mT if flags[1] else b)

    ours = mx.dot if a.dim() == 2 else mx.batch_dot
    marks = "".join("T" if flag else "N" for flag in flags)
    label = describe(ours.__name__, a, "by", "x".join(map(str, b.shape)), marks)
    family = "dot" if a.dtype == F16 else "dot, other dtypes"
    flops = 2 * a.numel() * b.shape[-2 if flags[1] else -1]
    case = Case(
        family, label, [a, b], lambda a, b: ours(a, b, *flags), eager, compiles=False, flops=flops
    )
    if a.is_cpu and a.dtype == F16:
        case.others["via float32"] = lambda a, b: eager(a.float(), b.float()).half()
        if flops > 2e9:
            left, right = (
                x.float().numpy() for x in (a.mT if flags[0] else a, b.mT if flags[1] else b)
            )
            case.others["numpy"] = lambda a, b: left @ right
    return case


def dot_cases(draw: Draw) -> Iterator[Case]:
    sizes = [
        (1, 4096, 4096),
        (1, 768, 3072),
        (4, 2048, 2048),
        (16, 1024, 4096),
        (32, 768, 768),
        (128, 128, 128),
        (512, 768, 768),
        (1024, 1024, 1024),
        (48, 128, 64, 128),
    ]
    for i, size in enumerate(sizes):
        *batch, m, k, n = (
            draw.shape(size) if draw.device == "cpu" else [4 * n if n > 1 else 1 for n in size]
        )
        for j, dtype in enumerate([F16, F16, (BF16, F32)[i % 2]]):
            flags = (size[-3] > 100 and (i + j) % 3 == 0, (j + i // 2 * (j == 2)) % 2 == 1)
            a = draw.tensor((*batch, *((k, m) if flags[0] else (m, k))), dtype)
            yield dot_case(
                a, draw.tensor((*batch, *((n, k) if flags[1] else (k, n))), dtype), flags
            )


def csr_case(x: Tensor, name: str, dim: int) -> Case:
    import scipy.sparse
    import scipy.sparse.linalg

    matrix = scipy.sparse.csr_array(
        (x.values().numpy(), x.col_indices().numpy(), x.crow_indices().numpy()), x.shape
    )
    theirs = partial(scipy.sparse.linalg.norm, matrix) if name == "norm" else getattr(matrix, name)
    label = describe(name, x, f"{x._nnz()} entries", f"dim={dim}")
    return Case(
        "csr",
        label,
        [x],
        lambda x: getattr(mx, name)(x, dim=dim),
        lambda x: torch.from_numpy(theirs(axis=dim)),
        {},
        False,
        False,
    )


def csr_cases(draw: Draw) -> Iterator[Case]:
    if draw.device != "cpu" or not installed("scipy"):
        return
    for shape in [(1_000_000, 10, 100_000), (20_000, 200, 100)]:
        rows, per_row, gap = draw.shape(shape)
        columns = (
            (torch.arange(per_row) * gap + torch.randint(gap, (rows, per_row))).flatten().int()
        )
        starts = torch.arange(rows + 1, dtype=torch.int32) * per_row
        x = torch.sparse_csr_tensor(
            starts, columns, torch.rand(len(columns)), (rows, per_row * gap), check_invariants=True
        )
        for name, dim in [("sum", 0), ("sum", 1), ("mean", 0), ("norm", 0), ("norm", 1)]:
            yield csr_case(x, name, dim)


def interface_cases(draw: Draw) -> Iterator[Case]:
    """The same kernels, reached in each other way that users call them."""

    def accelerated(function: Function) -> Function:
        return mx.accelerate()(function)

    for i, (shape, dim) in enumerate(AXIS_REGIMES[1:4] + AXIS_REGIMES[6:8]):
        x = draw.tensor(draw.shape(shape, dim), draw.dtype(i))
        torch.compiler.reset()
        softmax, amax = partial(torch.softmax, dim=dim), partial(torch.amax, dim=dim)
        routes: list[tuple[str, Function, Function]] = [
            ("nd.softmax", partial(mx.nd.softmax, axis=dim), softmax),
            ("nd.max", partial(mx.nd.max, axis=dim), amax),
            ("nn.Softmax", mx.nn.Softmax(dim), softmax),
            ("accelerate softmax", accelerated(softmax), softmax),
            ("accelerate amax", accelerated(amax), amax),
            (
                "compiled softmax",
                torch.compile(partial(mx.softmax, dim=dim), dynamic=False),
                softmax,
            ),
        ]
        for name, ours, eager in routes:
            yield Case(
                "interfaces", describe(name, x, f"dim={dim}"), [x], ours, eager, compiles=False
            )
    for size in [(1, 768, 3072), (64, 768, 768)]:
        m, k, n = draw.shape(size) if draw.device == "cpu" else size
        layer = mx.nn.Linear(k, n, device=draw.device, dtype=F16).requires_grad_(False)
        x = draw.tensor((m, k), F16)

        def linear(x: Tensor, layer: torch.nn.Linear = layer) -> Tensor:
            return F.linear(x, layer.weight.to(x.dtype), layer.bias.to(x.dtype))

        layers: dict[str, Function] = {"nn.Linear": layer, "accelerate linear": accelerated(linear)}
        for name, ours in layers.items():
            yield Case(
                "interfaces", describe(name, x, f"to {n}"), [x], ours, linear, compiles=False
            )


def tiny_cases(draw: Draw) -> Iterator[Case]:
    x, index = torch.randn(8, 16, device=draw.device), torch.randint(16, (8,), device=draw.device)
    pairs: list[tuple[str, list[Tensor], Function, Function]] = [
        ("softmax", [x], lambda x: mx.softmax(x, 1), lambda x: torch.softmax(x, 1)),
        ("max", [x], lambda x: mx.max(x, 1), lambda x: torch.amax(x, 1)),
        ("sum", [x], lambda x: mx.sum(x, 1), lambda x: torch.sum(x, 1)),
        ("dot", [x.half(), x.T.contiguous().half()], mx.dot, torch.matmul),
        ("cross_entropy", [x, index], mx.cross_entropy, F.cross_entropy),
    ]
    for name, inputs, ours, eager in pairs:
        yield Case("tiny", describe(name, inputs[0]), inputs, ours, eager, compiles=False)


GROUPS = {
    "softmax": softmax_cases,
    "max": max_cases,
    "reduce": reduce_cases,
    "token": token_cases,
    "dot": dot_cases,
    "csr": csr_cases,
    "interfaces": interface_cases,
    "tiny": tiny_cases,
}
