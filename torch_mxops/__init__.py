"""MXNet's mixed-precision operators as fast, accurate PyTorch functions."""

from torch_mxops import _native  # noqa: F401  (first, as it checks torch's version)
from torch_mxops._dot import batch_dot, dot, linear
from torch_mxops._index import broadcast_axis, broadcast_like, broadcast_to, pick
from torch_mxops._reduce import argmax, argmin, max, mean, min, norm, sum
from torch_mxops._softmax import log_softmax, softmax, softmin
from torch_mxops._token import cross_entropy, entropy, log_prob, logsumexp

# These are written in terms of the functions above.
from torch_mxops import nd, nn  # isort: skip
from torch_mxops._accelerate import accelerate  # isort: skip

__version__ = "0.1.0"
__all__ = [
    "accelerate",
    "argmax",
    "argmin",
    "batch_dot",
    "broadcast_axis",
    "broadcast_like",
    "broadcast_to",
    "cross_entropy",
    "dot",
    "entropy",
    "linear",
    "log_prob",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "min",
    "nd",
    "nn",
    "norm",
    "pick",
    "softmax",
    "softmin",
    "sum",
]
