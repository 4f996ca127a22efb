"""Builds one library for each CPU instruction set, and one for CUDA where that is possible.

docs/install.md describes the environment variables read here.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from setuptools import Extension, setup

try:
    import torch
except ImportError:
    sys.exit("torch_mxops needs torch to build: run `pip install 'torch>=2.11'` first.")
if torch.__version__ < "2.11.0a0":
    sys.exit(f"torch_mxops needs torch 2.11 or later, not {torch.__version__}: upgrade torch.")

from torch.utils import cpp_extension

ROOT = Path(__file__).parent.resolve()
COMMON_FLAGS = ["-std=c++20"]
HOST_FLAGS = [
    "-O2",  # the hot loops are unrolled by hand, so -O3 would only lengthen the build
    "-ftree-vectorize",
    "-g0",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-ffp-contract=off",  # fused operations are explicit, so every path rounds alike
    "-Wno-psabi",
    "-Wno-unknown-pragmas",
]
# Keep structs of vectors in registers, and interleave independent chains of arithmetic.
GCC_FLAGS = [
    "--param=sra-max-scalarization-size-Ospeed=2048",
    "-fschedule-insns",
    "-fsched-pressure",
    "-Wno-maybe-uninitialized",  # GCC 12 says so of its own AVX-512 intrinsics, thousands of times
]
CLANG_FLAGS = ["-Wno-bitwise-conditional-parentheses", "-Wno-unused-lambda-capture"]
# The generic tuning copies structs 16 bytes at a time, which stalls the wide loads that follow.
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mtune=skylake-avx512"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mprefer-vector-width=512"]
# Keyed as torch.backends.cpu.get_cpu_capability() names them. "default" is NEON on Arm.
CPU_FLAGS: dict[str, list[str]] = {"default": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    CPU_FLAGS |= {"avx2": AVX2, "avx512": AVX512}
CPU_BINDINGS = "binding*/*.cpp"  # they have no vector code, so every instruction set shares them
# 8.0 also runs on 8.6 and 8.9, and the PTX on any later GPU that is not listed.
CUDA_ARCHITECTURES = "8.0;9.0+PTX;10.0;12.0"


def files(*patterns: str) -> list[str]:
    found = (path for pattern in patterns for path in sorted(ROOT.glob(f"csrc/{pattern}")))
    return [str(path.relative_to(ROOT)) for path in found]


def compiler_flags() -> list[str]:
    compiler = cpp_extension.get_cxx_compiler().split()
    if shutil.which(compiler[0]) is None:
        sys.exit(
            f"torch_mxops needs a C++20 compiler, and `{compiler[0]}` was not found. Install "
            "g++ 11 or later (`apt install g++`), or set CXX to a compiler."
        )
    version = subprocess.run([*compiler, "--version"], capture_output=True, text=True).stdout
    return COMMON_FLAGS + HOST_FLAGS + (CLANG_FLAGS if "clang" in version else GCC_FLAGS)


def cpu_extensions() -> list[Extension]:
    chosen = os.environ.get("TORCH_MXOPS_ISAS", ",".join(CPU_FLAGS)).split(",")
    if unknown := set(chosen) - set(CPU_FLAGS):
        sys.exit(f"TORCH_MXOPS_ISAS names {sorted(unknown)}; this machine has {list(CPU_FLAGS)}.")
    return [
        cpp_extension.CppExtension(
            f"torch_mxops._cpu_{isa}",
            files("cpu/*.cpp"),
            include_dirs=[str(ROOT / "csrc")],
            depends=files("*/*.h", CPU_BINDINGS),
            define_macros=[
                ("CPU_CAPABILITY", isa.upper()),
                (f"CPU_CAPABILITY_{isa.upper()}", None),
            ],
            extra_compile_args=compiler_flags() + CPU_FLAGS[isa],
            py_limited_api=True,
        )
        for isa in chosen
    ]


def find_toolkit() -> tuple[Path, str] | None:
    """The CUDA toolkit's root and release. nvcc is asked, since it may be a wrapper script."""
    home = cpp_extension.CUDA_HOME
    nvcc = shutil.which("nvcc", path=f"{home}/bin") or shutil.which("nvcc")
    if nvcc is None:
        return None
    steps = subprocess.run([nvcc, "--dryrun", "probe.cu"], capture_output=True, text=True).stderr
    version = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    here, release = re.search(r"_HERE_=(.*)", steps), re.search(r"release ([\d.]+)", version)
    return (Path(here[1]).parent, release[1]) if here and release else None


def cublas_location(toolkit: Path, major: str) -> tuple[list[str], list[str]]:
    """Include and library folders. Small toolkits lack cuBLAS, but torch's wheels bring it."""
    if (toolkit / "include/cublas_v2.h").exists():
        return [], []
    wheels = [
        Path(entry, "nvidia", name) for entry in sys.path for name in (f"cu{major}", "cublas")
    ]
    roots = [root for root in wheels if (root / "include/cublas_v2.h").exists()][:1]
    return [f"{root}/include" for root in roots], [f"{root}/lib" for root in roots]


def cuda_extensions() -> list[Extension]:
    switch = os.environ.get("TORCH_MXOPS_CUDA", "auto")
    if switch not in ("auto", "0", "1"):
        sys.exit(f"TORCH_MXOPS_CUDA must be 1, 0 or auto, not {switch!r}.")

    def skip(reason: str) -> list[Extension]:
        if switch == "1":
            sys.exit(f"TORCH_MXOPS_CUDA=1, but {reason}.")
        print(f"torch_mxops: building without CUDA kernels, because {reason}.")
        return []

    if switch == "0":
        return skip("TORCH_MXOPS_CUDA=0")
    if torch.version.cuda is None:
        return skip(f"torch {torch.__version__} is not a CUDA build")
    if (found := find_toolkit()) is None:
        return skip("nvcc was not found (set CUDA_HOME, or add it to PATH)")
    toolkit, release = found
    major = torch.version.cuda.split(".")[0]
    if release.split(".")[0] != major:
        return skip(f"nvcc is CUDA {release} and torch was built for CUDA {torch.version.cuda}")

    cpp_extension.CUDA_HOME = str(toolkit)
    has_blackwell = tuple(map(int, release.split("."))) >= (12, 8)
    default = CUDA_ARCHITECTURES if has_blackwell else "8.0;9.0+PTX"
    architectures = os.environ.setdefault("TORCH_CUDA_ARCH_LIST", default)
    print(f"torch_mxops: building CUDA {release} kernels for {architectures}, with {toolkit}.")
    includes, libraries = cublas_location(toolkit, major)
    # Last in the search, so that the wheels' own CUDA headers never shadow the toolkit's.
    late_includes = [f"-idirafter{folder}" for folder in includes]
    extension = cpp_extension.CUDAExtension(
        "torch_mxops._cuda",
        files("cuda/*.cu", "cuda/*.cpp", "binding/*.cpp"),
        include_dirs=[str(ROOT / "csrc")],
        library_dirs=libraries,
        depends=files("*/*.h"),
        define_macros=[("USE_CUDA", None)],
        extra_compile_args={
            "cxx": COMMON_FLAGS + HOST_FLAGS + late_includes,
            "nvcc": [*COMMON_FLAGS, "-O3", "--fmad=false", "-Xcompiler=-fvisibility=hidden"],
        },
        # By full name, since a toolkit made of pip wheels has no unversioned links.
        extra_link_args=[f"-l:lib{name}.so.{major}" for name in ("cublas", "cudart")],
        py_limited_api=True,
    )
    extension.libraries.remove("cudart")
    return [extension]


def slowest_first(compile: Callable[..., list[str]]) -> Callable[..., list[str]]:
    """So that the compilers finish together. setuptools would take the sources by name."""
    return lambda sources, **options: compile(
        sorted(sources, key=lambda name: "_ops." not in name), **options
    )


class Build(cpp_extension.BuildExtension):
    def build_extension(self, extension: Extension) -> None:
        self.compiler.compile = slowest_first(self.compiler.compile)
        # The libraries share sources, so each needs its own folder of objects.
        shared: str = self.build_temp
        if extension.name.startswith("torch_mxops._cpu"):
            extension.extra_objects = self.compiler.compile(
                files(CPU_BINDINGS),
                output_dir=os.path.join(shared, "bindings"),
                include_dirs=extension.include_dirs,
                extra_postargs=compiler_flags(),
            )
        self.build_temp: str = os.path.join(shared, extension.name)
        super().build_extension(extension)
        self.build_temp = shared


setup(
    ext_modules=cpu_extensions() + cuda_extensions(),
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
