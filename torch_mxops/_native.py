"""Loads the compiled libraries, and knows which devices they serve."""

import warnings
from pathlib import Path

import torch

if torch.__version__ < "2.11.0a0":
    raise ImportError(
        f"torch_mxops needs torch 2.11 or later, and found {torch.__version__}. "
        "Run `pip install --upgrade torch`."
    )


def _library(name: str) -> Path:
    return Path(__file__).with_name(f"_{name}.abi3.so")


def _load_cpu() -> str:
    """Loads the widest variant that was built and that torch itself would use."""
    widest_first = ["avx512", "avx2", "default"]
    capability = torch.backends.cpu.get_cpu_capability().lower()
    usable = widest_first[widest_first.index(capability) :] if "avx" in capability else ["default"]
    for isa in usable:
        if _library(f"cpu_{isa}").exists():
            torch.ops.load_library(str(_library(f"cpu_{isa}")))
            return isa
    raise ImportError(
        f"{Path(__file__).parent} has no compiled kernels for this processor. Install with "
        "`pip install --no-build-isolation .`, and import the package from outside its checkout."
    )


def _load_cuda() -> str | None:
    """Returns why there are no CUDA kernels, or None once they are loaded."""
    if not _library("cuda").exists():
        return "the package was built without them"
    if torch.version.cuda is None:
        return "this torch is not a CUDA build"
    try:
        torch.ops.load_library(str(_library("cuda")))
    except OSError as error:
        return f"they were built for another CUDA release ({error.__cause__ or error})"
    return None


CPU_ISA = _load_cpu()
CUDA_ABSENCE = _load_cuda()
_serves_gpu: dict[int, bool] = {}


def _check_gpu(index: int) -> bool:
    if CUDA_ABSENCE is None and torch.ops.torch_mxops.cuda_kernels_run_on(index):
        return True
    reason = CUDA_ABSENCE or "they were built for other GPU architectures"
    warnings.warn(
        f"torch_mxops has no kernels for cuda:{index}: {reason}. It will use slower plain-torch "
        "code. To rebuild, install the CUDA toolkit that matches torch and run "
        "`TORCH_MXOPS_CUDA=1 pip install --no-build-isolation --force-reinstall --no-deps .` in "
        "the checkout, with this GPU in TORCH_CUDA_ARCH_LIST if you set that.",
        stacklevel=2,
    )
    return False


def has_kernels(x: torch.Tensor) -> bool:
    if not x.is_cuda:
        return x.is_cpu or x.is_meta
    index = x.device.index
    if index not in _serves_gpu:
        _serves_gpu[index] = _check_gpu(index)
    return _serves_gpu[index]
