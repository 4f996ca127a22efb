#!/usr/bin/env bash
# Needs nvcc but no GPU. Builds a CUDA wheel from the sdist under the oldest supported torch, checks
# its kernels' code, and runs CPU tests from it under that torch and under the one in VENV.
#
#     tools/check_cuda_wheel.sh VENV TEST_FILE...
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONPATH
newer=$(realpath "$1")
shift
work=$PWD/build/cuda-wheel
oldest=${OLDEST_VENV:-$PWD/.venv-cuda}

[ -d "$oldest" ] || "$newer/bin/python" -m venv "$oldest"
"$oldest/bin/pip" install -q torch==2.11.0 numpy 'setuptools>=77' ninja pytest
export PATH=$oldest/bin:$PATH
rm -rf "$work" && mkdir -p "$work/kept"

TORCH_MXOPS_CUDA=0 python -c "from setuptools import build_meta; build_meta.build_sdist('$work')" > "$work/log.txt" 2>&1
started=$SECONDS
TORCH_MXOPS_CUDA=1 TORCH_MXOPS_ISAS=default TORCH_CUDA_ARCH_LIST=9.0 \
  NVCC_APPEND_FLAGS="-Xptxas=-v --keep --keep-dir=$work/kept" \
  pip wheel -v --no-build-isolation --no-deps --no-cache-dir -w "$work" "$work"/*.tar.gz >> "$work/log.txt" 2>&1 ||
  { tail -n 40 "$work/log.txt"; exit 1; }
echo "built the wheel in $((SECONDS - started))s"
python tools/check_kernels.py "$work/log.txt" "$work"/kept/*.ptx

pip install -q --no-deps --target "$work/site" "$work"/*.whl
tools/audit_symbols.sh "$work"/site/torch_mxops/*.so
export PYTHONPATH=$work/site
(cd "$work" && python -m torch_mxops | grep 'CUDA kernels: present')
"$oldest/bin/pytest" -q tests/test_hard_cases.py tests/test_mxnet_vectors.py tests/test_accelerate.py
"$newer/bin/pytest" -q "$@"
