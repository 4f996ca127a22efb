"""Argument checks that several function families share."""

import enum
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
NUMBERS = (*FLOATS, *INTEGERS, torch.bool)
INDICES = (*INTEGERS, torch.uint16, torch.uint32, torch.uint64)
_HUGE = 2**62
Dims = int | Sequence[int] | None


class Default(enum.Enum):
    """Tells an argument that was left out from one that was given its default value."""

    LAST = -1
    ALL = None
    NO = False

    def __repr__(self) -> str:
        return repr(self.value)


LAST: Any = Default.LAST
ALL: Any = Default.ALL
NO: Any = Default.NO


def either(value: Any, alias: Any, default: Any, names: str) -> Any:
    """The value of an argument that has two spellings."""
    if alias is default:
        return default._value_ if value is default else value
    if value is not default:
        raise TypeError(f"give only one of {names}")
    return alias


def _listed(dtypes: Sequence[torch.dtype]) -> str:
    return ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def tensor(
    name: str,
    value: Any,
    dtypes: Sequence[torch.dtype] | None,
    beside: Tensor | None = None,
    sparse: bool = False,
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if (value.layout is not torch.strided and not sparse) or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, not a {kind} one")
    if dtypes is not None and value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be one of {_listed(dtypes)}")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} is on {value.device}; it must be on {beside.device}")


def dtype(value: Any, allowed: Sequence[torch.dtype] = FLOATS) -> None:
    if value is not None and not (isinstance(value, torch.dtype) and value in allowed):
        raise TypeError(f"dtype is {value!r}; it must be None or one of torch's {_listed(allowed)}")


def integer(name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {value!r}")


def is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) == 1


def integers(name: str, value: Any) -> list[int]:
    """One integer, or a sequence of them."""
    items = value if type(value) is not int and is_sequence(value) else [value]
    return [item if type(item) is int else integer(name, item) for item in items]


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, (np.bool_, numbers.Integral)) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def choice(name: str, value: Any, options: tuple[str, ...]) -> int:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, options))}")
    return options.index(value)


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(
        value, (numbers.Real, torch.SymFloat, torch.SymInt)
    ):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def dim(value: Any, rank: int, name: str = "dim") -> int:
    """As in torch, a 0-d tensor has the one dim 0."""
    if type(value) is not int:
        value = int(integer(name, value))
    rank = rank or 1
    if not -rank <= value < rank:
        raise IndexError(f"{name} is {value}; it must be in [{-rank}, {rank - 1}]")
    return value % rank


def distinct_dims(value: Any, rank: int, name: str = "dim") -> list[int]:
    axes = [dim(item, rank, name) for item in integers(name, value)]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name} is {value!r}; it must not name an axis twice")
    return axes


def _per_row(name: str, value: Tensor, x: Tensor, axis: int) -> None:
    rows = x.shape[:axis] + x.shape[axis + 1 :]
    if value.dim() == len(rows):
        if all(size == 1 or size == full for size, full in zip(value.shape, rows, strict=True)):
            return
    elif not rows and value.shape == (1,):
        return
    raise ValueError(
        f"{name} has shape {tuple(value.shape)}; it must have one value a row, in shape "
        f"{tuple(rows)}, where any size may be 1"
    )


def as_index(value: Tensor) -> Tensor:
    """In a signed dtype or uint8. Floats truncate, NaN is -1, and huge values stay huge."""
    if value.dtype in INTEGERS:
        return value
    if value.is_floating_point():
        wide = value.detach().to(torch.promote_types(value.dtype, torch.float32))
        return wide.nan_to_num(-1).clamp(-_HUGE, _HUGE).long()
    signed = value.long()
    return signed.masked_fill(signed < 0, _HUGE)


def require_all(holds: Tensor, message: str) -> None:
    """Raises IndexError where that needs no waiting, and trips a device assertion elsewhere."""
    if not holds.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise IndexError(message)


def logit_options(
    x: Tensor, axis: int, temperature: Any, length: Any, mask: Any
) -> tuple[float, Tensor | None, Tensor | None, Tensor | None]:
    """The ops' temperature, temperatures, length and mask."""
    temperatures = None
    if isinstance(temperature, Tensor):
        if temperature.dim() == 0 and temperature.is_cpu and not x.is_cpu:
            # A copy from the host would wait for the device, so only a gradient justifies one.
            temperature = (
                temperature.to(x.device)
                if temperature.requires_grad
                else x.new_full((), temperature.item(), dtype=temperature.dtype)
            )
        tensor("temperature", temperature, (*FLOATS, *INTEGERS), x)
        if temperature.dim():
            _per_row("temperature", temperature, x, axis)
        temperature, temperatures = 1.0, temperature
    elif temperature is None:
        temperature = 1.0
    else:
        temperature = real("temperature", temperature)
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature is {temperature}; it must be positive and finite")
    if length is not None:
        tensor("length", length, INDICES, x)
        _per_row("length", length, x, axis)
        length = as_index(length)
    if mask is not None:
        tensor("mask", mask, (torch.bool,), x)
        sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
        if mask.dim() > x.dim() or not all(size == 1 or size == full for size, full in sizes):
            raise ValueError(
                f"mask has shape {tuple(mask.shape)}; it must broadcast to {tuple(x.shape)}"
            )
    return temperature, temperatures, length, mask


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Off the CPU, autocast runs torch's softmax, logsumexp, sum and norm in float32."""
    kind = x.device.type
    widens = x.dtype in FLOATS[1:3] and kind not in ("cpu", "meta")
    return torch.float32 if widens and torch.is_autocast_enabled(kind) else None
