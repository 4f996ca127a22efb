"""Times torch_mxops against torch eager, torch.compile, optional peers and a plain copy.

Each row gives our time, then each other contender's time as a multiple of it.
"""

import argparse
import dataclasses
import itertools
import json
import re
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import growth, report, timing
from benchmarks.case import Case
from benchmarks.suite import GROUPS
from benchmarks.sweep import Draw
from torch_mxops._native import CPU_ISA


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    add("--quick", action="store_true", help="a quarter of the cases, no torch.compile")
    add("--no-compile", action="store_true", help="leave torch.compile out")
    add("--match", default="", metavar="REGEX", help="only the cases with such a label")
    add("--random", type=int, metavar="SEED", help="draw the cases instead")
    add("--cases", type=int, default=300, help="how many to draw")
    add("--largest", type=float, default=1e8, help="the most elements to draw")
    add("--growth", action="store_true", help="compare each drawn case with one ten times its size")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--json", type=Path, help="write every timing here")
    add("--chart", type=Path, help="draw the summary here (needs matplotlib)")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    if arguments.growth and arguments.random is None:
        parser.error("--growth needs --random")
    arguments.compiles = not (arguments.quick or arguments.no_compile or arguments.growth)
    return arguments


def draws(arguments: argparse.Namespace) -> Iterator[Draw]:
    for i in range(arguments.cases):
        seed = f"{arguments.random} {i}"
        yield Draw(seed, arguments.device, arguments.largest, arguments.compiles)


def cases(arguments: argparse.Namespace) -> Iterator[Case]:
    if arguments.random is not None:
        sources: list[Iterator[Case]] = [map(Draw.case, draws(arguments))]
    else:
        sources = [GROUPS[group](arguments.device) for group in arguments.groups or GROUPS]
    for source in sources:
        for case in itertools.islice(source, 0, None, 4 if arguments.quick else 1):
            if re.search(arguments.match, case.label):
                yield case


def compare_sizes(arguments: argparse.Namespace) -> None:
    factors = []
    for draw in draws(arguments):
        case = draw.case()
        factors.append(growth.measure(draw, case))
        print(f"{case.label:72} time {factors[-1][0]:5.1f}x  memory {factors[-1][1]:5.1f}x")
    for name, values in zip(["time", "memory"], zip(*factors, strict=True), strict=True):
        print(f"{name}: median {statistics.median(values):.1f}x, at most {max(values):.1f}x")


def compare_contenders(arguments: argparse.Namespace, machine: str) -> None:
    results = []
    for case in cases(arguments):
        timing.check(case)
        second_mode = "with grad" if case.family == "tiny" else "backward"
        for mode in ["forward", second_mode] if case.differentiable else ["forward"]:
            rounds = 3 if arguments.quick else 7
            results.append(timing.measure(case, mode, rounds, arguments.compiles))
            print(report.row(results[-1]), flush=True)
        if arguments.json:  # after each case, so that a run cut short keeps its results
            rows = [dataclasses.asdict(result) for result in results]
            arguments.json.write_text(json.dumps({"machine": machine, "results": rows}))

    print(f"\n{report.summary(results)}")
    if arguments.chart:
        report.draw_chart(results, arguments.chart, machine)


def main() -> None:
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", "Sparse CSR")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(arguments.random or 0)
    processor = (
        f"{torch.cpu.get_capabilities().get('cpu_name')}, {CPU_ISA}, {arguments.threads} threads"
    )
    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else processor
    machine = f"{hardware}, torch {torch.__version__}"
    print(machine)
    if arguments.growth:
        compare_sizes(arguments)
    else:
        compare_contenders(arguments, machine)


if __name__ == "__main__":
    main()
