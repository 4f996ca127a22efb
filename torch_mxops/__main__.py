"""`python -m torch_mxops` says what is installed and which kernels are in use."""

import platform

import torch

import torch_mxops
from torch_mxops import _native


def describe() -> str:
    baseline = "NEON" if platform.machine() in ("aarch64", "arm64") else "baseline"
    isa = baseline if _native.CPU_ISA == "default" else _native.CPU_ISA.upper()
    cuda = f"absent ({_native.CUDA_ABSENCE})" if _native.CUDA_ABSENCE else "present"
    lines = [
        f"torch_mxops {torch_mxops.__version__}",
        f"torch {torch.__version__}, Python {platform.python_version()}",
        f"CPU kernels: {isa}, {torch.get_num_threads()} threads",
        f"CUDA kernels: {cuda}",
    ]
    for index in range(torch.cuda.device_count()):
        served = _native.has_kernels(torch.empty(0, device=f"cuda:{index}"))
        name = torch.cuda.get_device_name(index)
        lines.append(f"cuda:{index} ({name}): {'kernels' if served else 'plain torch'}")
    return "\n".join(lines)


if __name__ == "__main__":
    print(describe())
