"""Turns results into table rows, a summary and the README's chart."""

import statistics
from pathlib import Path

from benchmarks.timing import Result

SMALLEST_SUMMARISED = 50_000
TORCH_PEERS = ("eager", "compiled", "via float32", "liger", "flag_gems")


def speedup(result: Result, peers: tuple[str, ...]) -> float:
    seconds = result.seconds
    return min(seconds[name] for name in peers if name in seconds) / seconds["ours"]


def row(result: Result) -> str:
    ours = result.seconds["ours"]
    ratios = "  ".join(
        f"{name} {time / ours:.2f}" for name, time in result.seconds.items() if name != "ours"
    )
    rate = (
        f"  {result.flops / ours / 1e9:.0f} GFLOP/s"
        if result.flops and result.mode == "forward"
        else ""
    )
    return f"{result.label:72} {result.mode:9} {ours * 1e6:9.1f} us  {ratios}{rate}"


def families(results: list[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        if max(result.elements, result.flops // 60) >= SMALLEST_SUMMARISED:
            groups.setdefault(result.family, []).append(result)
    return groups


def mean_speedup(results: list[Result], peers: tuple[str, ...]) -> float | None:
    """Over the results in which one of the peers took part."""
    ratios = [speedup(result, peers) for result in results if result.seconds.keys() & set(peers)]
    return statistics.geometric_mean(ratios) if ratios else None


def _is_behind(result: Result) -> bool:
    return speedup(result, TORCH_PEERS) < 0.95


def summary(results: list[Result]) -> str:
    lines = [
        "| family | timings | over eager | over torch.compile | over the fastest | worst case "
        "| over 5% behind |",
        "|---|---|---|---|---|---|---|",
    ]
    losses = []
    for family, group in sorted(families(results).items()):
        means = (mean_speedup(group, peers) for peers in [("eager",), ("compiled",), TORCH_PEERS])
        worst = min(speedup(result, TORCH_PEERS) for result in group)
        behind = list(filter(_is_behind, group))
        cells = [len(group), *(f"{mean:.1f}x" if mean else "" for mean in means), f"{worst:.2f}x"]
        lines.append(f"| {family} | {' | '.join(map(str, cells))} | {len(behind)} |")
        losses += behind
    losses.sort(key=lambda result: speedup(result, TORCH_PEERS))
    return "\n".join([*lines, "", f"{len(losses)} timings are behind:", *map(row, losses)])


def draw_chart(results: list[Result], path: Path, machine: str) -> None:
    from matplotlib.figure import Figure

    titles = {
        "softmax": "softmax family",
        "max": "max, min",
        "token": "per-token losses",
        "norm": "norm",
        "argmax": "argmax",
        "sum": "sum",
        "dot": "float16 dot",
    }
    groups = {titles[name]: group for name, group in families(results).items() if name in titles}
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for shift, label, peers, colour in [
        (-0.2, "over torch eager", ("eager",), "#9db8d9"),
        (0.2, "over the fastest way in torch", TORCH_PEERS, "#24527f"),
    ]:
        means = [mean_speedup(group, peers) or 0 for group in groups.values()]
        bars = axes.barh(
            [i + shift for i in range(len(means))], means, 0.4, label=label, color=colour
        )
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.set_xlabel(f"speed-up, geometric mean ({machine})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=130)
