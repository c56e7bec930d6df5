"""Softmax and its family at the speed of a memory copy, on the CPU and on NVIDIA GPUs.

Each function takes NumPy, PyTorch, CuPy or JAX arrays without copying them, and returns the same kind on the same
device. PyTorch tensors get autograd.
"""

from sumexp import _core
from sumexp._core import cpu_instruction_set, cuda_device_count, get_num_threads, release_cpu_cache, set_num_threads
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
    "cpu_instruction_set",
    "cross_entropy",
    "cuda_device_count",
    "explain",
    "get_num_threads",
    "kl_divergence",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "release_cpu_cache",
    "set_num_threads",
    "softmax",
    "softmax_backward",
    "softmin",
    "softmin_backward",
    "token_logprobs",
    "topk_softmax",
]
