import itertools
import random

import numpy as np
import oracle
import pytest
import torch
from oracle import BF16, F16, F32, F64, FLOATS, REGIMES, along, exact, name

import torch_mxops as mx

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
NARROW = [F16, BF16, torch.bool, torch.uint8, torch.int8, torch.int16]  # compared in packed lanes
pytestmark = pytest.mark.usefixtures("device")
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=name)


def rows_of(array, axes):
    kept = [axis for axis in range(array.ndim) if axis not in axes]
    moved = array.transpose(kept + sorted(axes))
    return np.ascontiguousarray(moved).reshape(*moved.shape[: len(kept)], -1)


def check_gradient(y, x, axes, slope, units=(2, 32)):
    g = oracle.incoming_like(y)
    (dx,) = torch.autograd.grad(y, x, g)
    assert dx.dtype == x.dtype
    g = g.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    want = oracle.Gradient(np.broadcast_to(exact(g) * slope, x.shape))
    oracle.assert_gradient_or_zero(dx, want, g, axes, units=units)


def check_sums(x, axes, dtype=None, gradients=True):
    x = x.detach().requires_grad_()
    array = exact(x, dtype)
    rows = rows_of(array, axes)
    sums, count, norm = rows.sum(-1), rows.shape[-1], np.sqrt((rows**2).sum(-1))
    divisor = np.expand_dims(np.where(norm == 0, 1, norm), axes)
    cases = [
        (mx.sum(x, axes, dtype=dtype), sums, lambda: 1),
        (mx.mean(x, axes, dtype=dtype), sums / count, lambda: 1 / array.dtype.type(count)),
        (mx.norm(x, 1, axes, dtype=dtype), abs(rows).sum(-1), lambda: np.sign(array)),
        (mx.norm(x, 2, axes, dtype=dtype), norm, lambda: array / divisor),
    ]
    for y, want, slope in cases:
        assert y.dtype == (dtype or x.dtype)
        oracle.assert_relative(y, want, 2)
        if gradients:
            check_gradient(y, x, axes, slope())


def check_nansum(x, axes):
    x = x.detach().masked_fill(torch.rand(x.shape) < 0.2, torch.nan).requires_grad_()
    y = mx.nd.nansum(x, axes, True).squeeze(axes)
    oracle.assert_relative(y, rows_of(exact(x.nan_to_num(0)), axes).sum(-1), 2)
    check_gradient(y, x, axes, ~x.isnan().cpu().numpy())


def plain(x):
    """Comparisons need no more than float64."""
    return (x.double() if x.is_floating_point() else x).detach().cpu().numpy()


def check_extremes(x, axes, ties="all", dtype=None):
    x = x.detach().requires_grad_()
    array = plain(x)
    for function, extreme in [(mx.max, np.max), (mx.min, np.min)]:
        y, want = function(x, axes, ties=ties, dtype=dtype), extreme(array, axes, keepdims=True)
        rounded = torch.tensor(want.squeeze(axes)).to(dtype or x.dtype)
        torch.testing.assert_close(y, rounded, rtol=0, atol=0, equal_nan=True)
        slope = array == want
        if ties == "split":
            slope = slope / slope.sum(axes, keepdims=True).astype(exact(y).dtype)
        elif ties == "first":
            shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
            first = np.expand_dims(rows_of(slope, axes).argmax(-1), axes)
            slope = np.arange(np.prod(shape, dtype=int)).reshape(shape) == first
        check_gradient(y, x, axes, slope, units=(2, 2))


def check_search(x, dim):
    array = plain(x)
    assert mx.argmax(x, dim).tolist() == array.argmax(dim).tolist()
    assert mx.argmin(x, dim).tolist() == array.argmin(dim).tolist()


@each_dtype
@pytest.mark.parametrize(("shape", "dim"), REGIMES, ids=name)
def test_every_regime(shape, dim, dtype):
    x = torch.rand(shape, dtype=dtype) / 4
    check_sums(x, (dim,))
    check_nansum(x, (dim,))
    tied = (torch.randn(shape) * 2).round().to(dtype)
    check_extremes(
        tied, (dim,), random.Random(str((shape, dtype))).choice(["all", "split", "first"])
    )
    check_search(tied, dim)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=name)
def test_every_axis_subset_of_every_permutation(order):
    x = (torch.rand(5, 34, 18) * 9).round().permute(order)
    for count in range(4):
        for axes in itertools.combinations(range(3), count):
            check_sums(x, axes)
            check_extremes(x, axes, "first")
    for dim in (None, 0, 1, 2):
        check_search(x, dim)


@pytest.mark.parametrize("seed", range(100))
def test_random_layouts(seed):
    rng = random.Random(seed)
    shape = oracle.random_shape(rng)
    axes = tuple(rng.sample(range(len(shape)), rng.randint(0, len(shape))))
    x = oracle.scrambled(torch.rand(shape, dtype=rng.choice(FLOATS)), rng)
    if rng.random() < 0.2:
        x = x[..., :1].expand(shape)
    dtype = rng.choice([None, None, *FLOATS])
    check_sums(x, axes, dtype)
    check_extremes(x, axes, rng.choice(["all", "split", "first"]), dtype)
    check_search(x, rng.choice([None, *range(len(shape))]))


@pytest.mark.parametrize("dtype", INTEGERS, ids=name)
@pytest.mark.parametrize("shape", [(7, 3), (40, 70), (2, 70000), (3000, 130)], ids=name)
def test_integers(dtype, shape):
    low, high = (0, 2) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    x = torch.randint(low, high, shape, dtype=dtype)
    array = x.cpu().numpy()
    for dim in (None, 0, 1):
        assert mx.max(x, dim).dtype == dtype and mx.sum(x, dim).dtype == torch.int64
        assert mx.max(x, dim).tolist() == array.max(dim).tolist()
        assert mx.min(x, dim).tolist() == array.min(dim).tolist()
        assert mx.sum(x, dim).tolist() == array.sum(dim, dtype=np.int64).tolist()
        check_search(x, dim)
    oracle.assert_relative(
        mx.mean(x // 2 if dtype == torch.uint8 else x > 0, dtype=F32),
        (array // 2 if dtype == torch.uint8 else array > 0).mean(),
        2,
    )


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=name)
@pytest.mark.parametrize(
    ("shape", "dim"), [((5, 3), 1), ((3, 40000), 1), ((3000, 20), 0)], ids=name
)
def test_the_whole_range(dtype, shape, dim):
    info = torch.finfo(dtype)
    for size in (
        info.max,
        info.max / shape[dim],
        info.max**0.55,
        info.tiny**0.55,
        info.tiny,
        info.tiny / 16,
    ):
        x = (torch.rand(shape, dtype=F64) * size).to(dtype)
        x.select(1 - dim, 0).uniform_()
        check_sums(x, (dim,))
    rising = torch.logspace(np.log10(info.tiny), np.log10(info.max) - 1, shape[dim], dtype=F64)
    check_sums(rising.unsqueeze(1 - dim).expand(shape).to(dtype).contiguous(), (dim,))


@each_dtype
@pytest.mark.parametrize("shape", [(3_000_000, 1), (100_000, 20)], ids=name)
def test_long_constant_sums_do_not_drift(dtype, shape):
    check_sums(
        torch.full(shape, 0.1, dtype=dtype), (0,), F32 if dtype == F16 else None, gradients=False
    )


@pytest.mark.parametrize("dtype", [F32, F64], ids=name)
@pytest.mark.parametrize("step", [4, 8, 16, 32, 64])
@pytest.mark.parametrize("power", [1, 2])
def test_sums_in_which_every_addition_rounds_the_same_way(dtype, step, power):
    """One term of half a unit meets the large one at each level of any likely summation order."""
    eps = torch.finfo(dtype).eps
    for size, nudge in itertools.product([7, 30, 40, 200, 700], [0.9995, 1.0005]):
        x = torch.zeros(size, 20, dtype=dtype)
        x[[i for i in range(size) if i % step == 0 or i & (i - 1) == 0]] = (eps / 2) ** (
            1 / power
        ) * nudge
        x[0] = 1 + (eps**-0.5 / 2**0.5 // 1 + 1) * eps * (power - 1)
        check_sums(x, (0,), gradients=False)
        check_sums(x.T.contiguous(), (1,), gradients=False)


@each_dtype
@pytest.mark.parametrize("size", [3, 50, 40000])
@pytest.mark.parametrize("dim", [0, 1])
def test_nan_and_infinity(dtype, size, dim):
    x = torch.rand(20 if size < 1000 or not dim else 6, size, dtype=dtype)
    x[0, 1:], x[1, -1], x[2], x[3, 1], x[4, 0] = (
        torch.nan,
        torch.nan,
        -torch.inf,
        torch.inf,
        torch.nan,
    )
    x = along(x, dim).requires_grad_()
    check_search(x, dim)
    check_sums(x.abs(), (dim,), gradients=False)
    y = mx.max(x, dim)
    oracle.assert_within(y, exact(x).max(dim), 0)
    y.sum().backward()
    assert torch.equal(x.grad, (x == y.unsqueeze(dim)).to(dtype))


def awkward_rows(size, dtype, rng):
    """Bit patterns that are ordered one way as integers, and another as floats. None is NaN."""
    sign, infinity, smallest_normal = bit_fields(dtype)
    signs = sign * rng.integers(2, size=size)
    finite = rng.integers(infinity, size=size)
    zeros_among_others = np.where(rng.random(size) < 0.7, finite, 0)
    rows = [
        sign | finite,
        signs | finite,
        signs,
        np.where(zeros_among_others, sign | finite, signs),
        np.where(zeros_among_others, finite, signs),
        signs | rng.integers(smallest_normal, size=size),
        sign | rng.integers(1, 4, size=size),
        signs | rng.integers(infinity - 2, infinity + 1, size=size),
        np.full(size, sign | infinity),
    ]
    # Enough short rows to fill the widest vector, when they lie side by side.
    return rng.permuted(np.stack(rows * (8 if size < 1000 else 1)), axis=1)


def bit_fields(dtype):
    """The bits of -0, of infinity and of the smallest normal number."""
    sign, smallest_normal = 1 << (8 * dtype.itemsize - 1), int(1 / oracle.eps(dtype))
    return sign, sign - smallest_normal, smallest_normal


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=name)
@pytest.mark.parametrize("size", [16, 17, 33, 64, 127, 300, 4099, 33001])
@pytest.mark.parametrize("dim", [0, 1])
def test_extremes_of_any_bit_pattern(dtype, size, dim):
    rng = np.random.default_rng(size)
    sign, infinity, smallest_normal = bit_fields(dtype)
    payloads = [1, smallest_normal // 2 - 1, smallest_normal // 2, smallest_normal - 1]
    # Each sign of NaN on its own, so that one cannot hide the other by forcing a slower path.
    for nan_signs in ([], [0, 0], [sign, sign]) if size < 5000 else ([], [0, sign]):
        bits = awkward_rows(size, dtype, rng)
        rows = np.arange(len(bits) - 2)
        for nan_sign in nan_signs:
            at = np.where(rows % 3, rng.integers(size, size=len(rows)), size - 1)
            bits[rows, at] = nan_sign | infinity | rng.choice(payloads, len(rows))
        x = along(oracle.from_bits(bits, dtype), dim)
        check_search(x, dim)
        if nan_signs:
            oracle.assert_within(mx.max(x, dim), plain(x).max(dim), 0)
            oracle.assert_within(mx.min(x, dim), plain(x).min(dim), 0)
        else:
            check_extremes(x, (dim,), ("all", "split", "first")[size % 3])


def contests(dtype):
    """Bit patterns (winner, loser) for max. Swapped they serve for min, unless one is NaN."""
    sign = 1 << (8 * dtype.itemsize - 1)
    if dtype == torch.bool:
        return [(1, 0), (0, 0), (1, 1)]
    if not dtype.is_floating_point:
        lowest = sign if dtype.is_signed else 0
        # By rank above the lowest: both ends of the range, and across the change of the top bit.
        ranks = [(1, 0), (0, 0), (sign, sign - 1), (2 * sign - 1, 2 * sign - 2), (2 * sign - 1, 0)]
        return [(winner ^ lowest, loser ^ lowest) for winner, loser in ranks]
    _, infinity, smallest_normal = bit_fields(dtype)
    return [
        (sign | infinity - 1, sign | infinity),
        (sign | 1, sign | 2),
        (0, sign),  # a tie, which the first must win
        (sign, 0),
        (infinity, infinity - 1),
        (infinity | 1, infinity),
        (sign | infinity | 1, sign | infinity),
        (sign | infinity | smallest_normal - 1, 1),
    ]


def check_winners(size, winners, dtype, dim):
    """Rows of one losing value, each with its winner at a given position, and again at the end.

    The rows start at every alignment, and between them lie values that would win if they were read.
    """
    pairs = np.array(contests(dtype))
    # Each contest meets each position as the size varies.
    pairs = oracle.from_bits(pairs[(np.arange(len(winners)) + size // 2) % len(pairs)], dtype)
    position, winners = torch.arange(size), torch.as_tensor(winners).unsqueeze(1)
    wins = (position == winners) | ((position == size - 1) & (winners % 3 == 0))
    for extreme, search, is_max in [(mx.max, mx.argmax, True), (mx.min, mx.argmin, False)]:
        keeps_order = pairs[:, :1].isnan() | is_max
        winner, loser = torch.where(keeps_order, pairs, pairs.flip(1)).split(1, 1)
        rows = along(torch.where(wins, winner, loser), dim)
        if dtype.is_floating_point:
            gap = torch.nan
        else:
            info = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
            gap = info.max if is_max else info.min
        x = rows.new_full((len(rows), rows.shape[1] + 1 | 1), gap)[:, 1 : rows.shape[1] + 1]
        array = plain(x.copy_(rows))
        at = array.argmax(dim) if is_max else array.argmin(dim)
        np.testing.assert_array_equal(plain(search(x, dim)), at)
        want = np.take_along_axis(array, np.expand_dims(at, dim), dim).squeeze(dim)
        np.testing.assert_array_equal(plain(extreme(x, dim)), want)


@pytest.mark.parametrize("dtype", NARROW, ids=name)
def test_packed_rows_of_every_length_and_alignment(dtype):
    lanes = 64 // dtype.itemsize  # in the widest vector
    from_the_end = np.arange(lanes + 1)
    for size in [*range(1, 2 * lanes + 2), *range(9 * lanes, 10 * lanes)]:
        check_winners(size, np.append((size - 1 - from_the_end) % size, [0] * 8), dtype, 1)


@pytest.mark.parametrize("dtype", NARROW, ids=name)
def test_packed_columns_of_every_count(dtype):
    for count in range(1, 2 * 64 // dtype.itemsize + 2):
        size = 2 + count % 19
        check_winners(size, np.arange(count) % size, dtype, 0)


@pytest.mark.parametrize("dtype", NARROW, ids=name)
@pytest.mark.parametrize("dim", [0, 1])
def test_positions_that_a_narrow_lane_cannot_count(dtype, dim):
    check_winners(66000, [127, 128, 256, 8200, 16400, 32767, 32768, 65536, 65999], dtype, dim)
    check_winners(300, np.arange(230, 300), dtype, dim)


@pytest.mark.parametrize(("size", "dtype"), oracle.ODD_ROWS, ids=name)
def test_rows_at_every_alignment(size, dtype):
    x = torch.rand(2, 1 if size > 5000 else 3, size, dtype=dtype)
    x[0, 0, 0], x[0, 0, -1], x[1, 0, 0], x[1, 0, -1] = 2, 0, 0, 2
    for offset, view in enumerate(oracle.at_every_alignment(x)):
        check_sums(view, (2,), gradients=offset % 3 == 1)
        check_extremes(view, (2,))
        check_search(view, 2)


@pytest.mark.parametrize(
    ("ties", "initial", "want"),
    [("all", None, [1, 1, 0]), ("split", None, [0.5, 0.5, 0]), ("first", None, [1, 0, 0]),
     ("all", 5, [1, 1, 0]), ("split", 5, [1 / 3, 1 / 3, 0]), ("first", 5, [1, 0, 0]),
     ("all", 6, [0, 0, 0]), ("split", 6, [0, 0, 0]), ("first", 6, [0, 0, 0])],
)  # fmt: skip
def test_ties_and_initial(ties, initial, want):
    x = torch.tensor([5.0, 5, 1], requires_grad=True)
    y = mx.max(x, ties=ties, initial=initial)
    y.backward()
    assert y == (initial or 5)
    assert x.grad.tolist() == pytest.approx(want)


def test_ties_are_found_in_the_inputs_dtype():
    x = torch.tensor([1, 1.0001], requires_grad=True)
    mx.max(x, dtype=F16).backward()
    assert x.grad.tolist() == [0, 1]


def test_axis_spellings():
    x = torch.rand(2, 3, 4)
    want = mx.sum(x, (0, 2), True)
    assert want.shape == (1, 3, 1)
    for got in [
        mx.sum(x, axis=[-1, 0], keepdims=True),
        mx.sum(x, np.int64(1), np.True_, exclude=True),
        mx.sum(x, np.array([2, 0]), 1),
    ]:
        assert torch.equal(got, want)
    assert torch.equal(mx.sum(x, ()), x) and mx.sum(x, (), exclude=True) == mx.sum(x)
    assert mx.argmax(x, keepdim=True).shape == (1, 1, 1)


def test_empty_and_scalar():
    x = torch.empty(0, 4, requires_grad=True)
    assert mx.sum(x, 0).tolist() == mx.norm(x, dim=0).tolist() == [0] * 4
    assert mx.mean(x, 0).isnan().all() and mx.min(x, 0, initial=2).tolist() == [2] * 4
    assert mx.argmax(x, 1).shape == mx.sum(x, 1).shape == (0,)
    (mx.norm(x) + mx.mean(x) + mx.max(x, initial=0, ties="split")).backward()
    assert x.grad.shape == (0, 4)
    scalar = torch.tensor(-3.0)
    assert [mx.max(scalar), mx.sum(scalar, 0), mx.norm(scalar), mx.argmax(scalar, -1)] == [
        -3,
        -3,
        3,
        0,
    ]


def test_many_axes():
    x = torch.rand([2] * 14).permute(*range(0, 14, 2), *range(1, 14, 2))
    check_sums(x, tuple(range(0, 14, 3)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [4, 256, 4096])
@pytest.mark.parametrize("dim", [0, 1])
def test_norms_gradient_where_its_slope_leaves_the_range(dtype, size, dim):
    """dy / norm overflows in the first row, and underflows in the second."""
    values = torch.tensor([2.0**-36, 2.0**32, 1.0] * 6)
    dy = torch.tensor([2.0**120, 2.0**-118, 3.0] * 6, dtype=dtype)
    x = oracle.along(values[:, None].repeat(1, size).to(dtype), dim).requires_grad_()
    mx.norm(x, dim=dim).backward(dy)
    assert torch.equal(x.grad, (dy / size**0.5).unsqueeze(dim).expand_as(x))


@pytest.mark.parametrize(
    "shape", [(3, 50, 3, 16), (3, 50, 8, 21), (3, 40, 36, 2), (2, 5, 64, 5), (2, 300, 3, 7)]
)
def test_many_small_tiles_between_gaps(shape):
    """The walk from tile to tile must stop at the end of each axis."""
    x = torch.randint(-99, 99, [size + 1 for size in shape])[:-1, :-1, :-1, :-1]
    assert torch.equal(mx.sum(x, 2), x.sum(2))
    x = torch.randn([size + 1 for size in shape])[:-1, :-1, :-1, :-1]
    assert torch.equal(mx.argmax(x, 2), x.argmax(2))
    torch.testing.assert_close(mx.softmax(x, 2), x.double().softmax(2).float())
