"""Independent NumPy formulas, and the accuracy bounds that results must meet against them.

The formulas work in float64, or in long double for float64 inputs.
"""

import numpy as np
import torch

F16, BF16, F32, F64 = FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
np.seterr(all="ignore")


def name(value):
    return str(value).removeprefix("torch.").replace(" ", "")


def eps(*dtypes):
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def exact(x, dtype=None):
    array = x.detach().cpu().double().numpy()
    return array.astype(np.longdouble) if F64 in (x.dtype, dtype) else array


def keep_of(x, dim, length=None, mask=None):
    keep = np.ones(x.shape, bool)
    if length is not None:
        keep &= np.indices(x.shape, sparse=True)[dim] < np.expand_dims(length.cpu().numpy(), dim)
    return keep if mask is None else keep & mask.cpu().numpy()


def total(array, axis):
    """NumPy sums pairwise only along a contiguous axis."""
    return np.expand_dims(np.ascontiguousarray(np.moveaxis(array, axis, -1)).sum(-1), axis)


class Softmax:
    def __init__(self, x, dim=-1, dtype=None, temperature=None, length=None, mask=None, sign=1):
        self.dim, self.sign = dim, sign
        self.keep = keep_of(x, dim, length, mask)
        self.t = 1 if temperature is None else temperature
        if isinstance(temperature, torch.Tensor):
            self.t = (
                np.expand_dims(exact(temperature), dim) if temperature.dim() else exact(temperature)
            )
        self.x = np.where(self.keep, sign * exact(x, dtype), -np.inf)
        self.top = self.x.max(dim, keepdims=True, initial=-np.inf)
        self.z = (self.x - self.top) / self.t
        ties = (self.z == 0).sum(dim, keepdims=True)
        self.log_sum = np.log1p(total(np.where(self.z == 0, 0, np.exp(self.z)), dim) + (ties - 1))
        self.log_p = np.where(self.keep, self.z - self.log_sum, -np.inf)
        self.p = np.exp(self.log_p)
        self.p_log_p = np.where(self.p == 0, 0, self.p * self.log_p)
        self.entropy = -total(self.p_log_p, dim)

    def gradient(self, g, log):
        g = np.where(self.keep, g, 0)
        g = g if log else g * self.p
        return np.where(self.keep, self.sign * (g - self.p * total(g, self.dim)) / self.t, 0)

    def entropy_gradient(self, g):
        return -g * (self.p_log_p + self.p * self.entropy) / self.t

    def temperature_gradient(self, dx):
        """Of any function of x / T, one value a row."""
        return -total(np.where(np.isfinite(self.x), dx * self.sign * self.x, 0), self.dim) / self.t


def assert_within(got, want, tolerance):
    dtype, got = got.dtype, exact(got)
    want, largest = np.asarray(want), torch.finfo(dtype).max
    assert got.shape == want.shape
    overflows = (abs(want) + tolerance > largest) & (got == np.sign(want) * np.inf)
    same = (got == want) | (np.isnan(got) & np.isnan(want)) | overflows
    good = same | (np.isfinite(want) & (abs(got - want) <= tolerance))
    if not good.all():
        at = tuple(np.argwhere(~good)[0])
        bound = np.broadcast_to(tolerance, want.shape)[at]
        raise AssertionError(f"{(~good).sum()} wrong; at {at}: {got[at]} for {want[at]} ± {bound}")


def assert_relative(got, want, units):
    info = torch.finfo(got.dtype)
    assert_within(got, want, units * info.eps * np.maximum(abs(want), info.tiny))


def assert_softmax(got, truth, log):
    info, want = torch.finfo(got.dtype), truth.log_p if log else truth.p
    if got.dtype in (F16, BF16):
        return assert_within(
            got, want, info.eps * 2 ** np.floor(np.log2(np.maximum(abs(want), info.tiny)))
        )
    if log:
        units = np.where(truth.z == 0, 8 + 2 * np.clip(-np.log(abs(want)), 0, 800), 8)
    else:
        units = 8 + 2 * np.nan_to_num(abs(truth.z), posinf=0)
    return assert_within(
        got, want, np.where(abs(want) < info.tiny, info.tiny, units * info.eps * abs(want))
    )


def assert_per_token(got, want):
    assert_within(got, want, 32 * eps(got.dtype) * (1 + abs(want)))


def assert_gradient(got, want, incoming, units, *dtypes):
    assert got.shape == want.shape
    finite = incoming[incoming.isfinite()]
    scale = max(np.sqrt((want**2).sum()), float(finite.abs().max()) if finite.numel() else 0)
    error = np.sqrt(((exact(got) - want) ** 2).sum())
    assert error <= units * eps(got.dtype, incoming.dtype, *dtypes) * scale


def scrambled(x, rng):
    """The same values in a random layout: permuted, strided, and at an odd storage offset."""
    order = rng.sample(range(x.dim()), x.dim())
    steps = [rng.choice([1, 1, 1, 2]) for _ in order]
    strides, size = [0] * x.dim(), 1
    for axis, step in zip(order, steps, strict=True):
        strides[axis] = size * step
        size *= max(x.shape[axis], 1) * step + rng.choice([0, 0, 0, 3])
    offset = rng.choice([0, 1, 5])
    storage = x.new_full((size + offset,), float("nan") if x.is_floating_point() else 1)
    return storage.as_strided(x.shape, strides, offset).copy_(x.detach())


def random_shape(rng, most=6000):
    while True:
        sizes = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 64, 100, 129, 300, 1025]
        shape = [rng.choice(sizes) for _ in range(rng.randint(1, 4))]
        if np.prod(shape) <= most:
            return shape


# (shape, dim) on both sides of each threshold in csrc/cpu/tiling.cpp and csrc/cuda/launch_plan.h.
REGIMES = [
    *[((37, n), 1) for n in (1, 2, 3, 4, 5, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 257)],
    *[((3, n), 1) for n in (511, 1024, 1025, 4097, 8192, 8199, 8210, 16384, 16385)],
    *[((1, n), 1) for n in (32768, 32769, 65536, 65537, 131073, 262144, 262145)],
    *[((n, 2), 0) for n in (31, 32, 1000, 40001)],
    *[((n, 70), 0) for n in (2, 9, 33, 513, 1024, 1025)],
    ((3000, 10), 1),
    ((5, 4100), 0),
    ((300, 3, 2), 1),
    ((3, 70, 3), 1),
    ((2, 300, 7), 1),
    ((2, 130, 17), 1),
    ((5000, 16), 0),
    ((100, 4, 16), 1),
    ((600, 2100), 0),
]
