"""Fails if a hot CUDA kernel spills registers, or lacks 16-byte accesses or its index check.

    python tools/check_kernels.py PTXAS_LOG PTX_FILE...

The hot kernels are those that compute in float32 along contiguous rows.
"""

import re
import subprocess
import sys
from pathlib import Path

HOT = re.compile(r"(Resident|Scan|Map)Kernel<mxops::\w+<float[^>]*>, true>")
SIXTEEN_BYTES = r"\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)"


def demangle(text: str) -> str:
    return subprocess.run(
        ["c++filt"], input=text, capture_output=True, text=True, check=True
    ).stdout


def main() -> None:
    log = demangle(Path(sys.argv[1]).read_text())
    spills = re.findall(r"Function properties for (.*)\n.* (\d+) bytes spill stores", log)
    hot = {found[0]: int(size) for name, size in spills if (found := HOT.search(name))}
    faults = [f"{name} spills {size} bytes" for name, size in hot.items() if size]

    checked = set()
    for path in sys.argv[2:]:
        for entry in demangle(Path(path).read_text()).split(".entry ")[1:]:
            if not (found := HOT.search(entry.partition("\n")[0])):
                continue
            checked.add(found[0])
            if "Token" in found[0] and "__assertfail" not in entry:
                faults.append(f"{found[0]} does not assert that indices are in range")
            for access in ["ld"] if found[1] == "Scan" else ["ld", "st"]:
                if not re.search(access + SIXTEEN_BYTES, entry):
                    faults.append(f"{found[0]} has no 16-byte {access}")
    if not hot or checked != set(hot):
        faults.append(f"found {len(hot)} hot kernels in the log and {len(checked)} in the PTX")
    if faults:
        sys.exit("\n".join(faults))
    print(f"{len(hot)} hot kernels: no spills, 16-byte accesses in each")


if __name__ == "__main__":
    main()
