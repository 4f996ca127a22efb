"""A pytest plugin: CPU tensors reach the cuBLAS stand-in, so they must be treated as CUDA's."""

from torch_mxops._ops import matmul

matmul.uses_cublas = lambda x: True
