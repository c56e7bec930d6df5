"""Softmax and its family at the speed of a memory copy, on the CPU and on NVIDIA GPUs.

Each function takes NumPy, PyTorch, CuPy or JAX arrays without copying them, and returns the same kind on the same
device. PyTorch tensors get autograd.
"""

from sumexp import _core
from sumexp._core import cuda_device_count
from sumexp._explain import explain
from sumexp._losses import cross_entropy, kl_divergence, token_logprobs
from sumexp._softmax import (
    log_softmax,
    log_softmax_backward,
    logsumexp,
    softmax,
    softmax_backward,
    softmin,
    softmin_backward,
    topk_softmax,
)

__version__ = _core.version

__all__ = [
    "cross_entropy",
    "cuda_device_count",
    "explain",
    "kl_divergence",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "softmax",
    "softmax_backward",
    "softmin",
    "softmin_backward",
    "token_logprobs",
    "topk_softmax",
]
