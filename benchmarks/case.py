"""One thing to time: our call, and the best ways to write it without us."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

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
    routes: dict[str, Function] = field(default_factory=dict)  # ours, through other interfaces
    route: str = ""
    differentiable: bool = True
    compiles: bool = True  # whether torch.compile is a contender
    flops: int = 0

    def through(self, route: str) -> "Case":
        """`route` is one of `routes`, or "compile"."""
        ours = self.routes.get(route, self.ours)
        label = f"{self.label} via {route}"
        return dataclasses.replace(self, label=label, ours=ours, route=route, compiles=False)


def describe(name: str, x: Tensor, *details: object) -> str:
    is_plain = x.layout != torch.strided or x.is_contiguous()
    words = (
        name,
        str(x.dtype).removeprefix("torch."),
        "x".join(map(str, x.shape)),
        "" if is_plain else f"strides={','.join(map(str, x.stride()))}",
        *details,
    )
    return " ".join(str(word) for word in words if word != "")


def random_tensor(shape: Shape, dtype: torch.dtype, device: str) -> Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape, device=device).to(dtype)
    return torch.randint(2 if dtype == torch.bool else 100, shape, dtype=dtype, device=device)
