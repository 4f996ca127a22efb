"""Times torch_mxops against torch eager, torch.compile, optional peers and a plain copy.

Each row gives our time, then each other contender's time as a multiple of it.
"""

import argparse
import dataclasses
import itertools
import json
import random
import re
import warnings
from pathlib import Path

import torch

from benchmarks import report, timing
from benchmarks.cases import GROUPS, Draw
from torch_mxops._native import CPU_ISA


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument(
        "--quick", action="store_true", help="a quarter of the cases, no torch.compile"
    )
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument(
        "--random", type=int, metavar="SEED", help="draw shapes, dtypes and layouts"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiply the number of elements")
    parser.add_argument(
        "--match", default="", metavar="REGEX", help="only the cases with such a label"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, help="write every timing here")
    parser.add_argument("--chart", type=Path, help="draw the summary here (needs matplotlib)")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    return arguments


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
    compiles = not (arguments.quick or arguments.no_compile)

    results = []
    for group in arguments.groups or GROUPS:
        draw = Draw(
            random.Random(f"{arguments.random} {group}"),
            arguments.device,
            arguments.random is not None,
            arguments.scale,
        )
        print(f"\n{group}")
        for case in itertools.islice(GROUPS[group](draw), 0, None, 4 if arguments.quick else 1):
            if not re.search(arguments.match, case.label):
                continue
            timing.check(case)
            second_mode = "with grad" if group == "tiny" else "backward"
            for mode in ["forward", second_mode] if case.differentiable else ["forward"]:
                results.append(timing.measure(case, mode, 3 if arguments.quick else 7, compiles))
                print(report.row(results[-1]), flush=True)

    print(f"\n{report.summary(results)}")
    if arguments.json:
        rows = [dataclasses.asdict(result) for result in results]
        arguments.json.write_text(json.dumps({"machine": machine, "results": rows}, indent=1))
    if arguments.chart:
        report.draw_chart(results, arguments.chart, machine)


if __name__ == "__main__":
    main()
