"""Softmax and its family at the speed of a memory copy, on the CPU and on NVIDIA GPUs.

Each function takes NumPy, PyTorch, CuPy or JAX arrays without copying them, and returns the same kind on the same
device. PyTorch tensors get autograd.
"""

import contextlib

from sumexp import _core
from sumexp._arrays import (
    add,
    astype,
    broadcast_to,
    contiguous,
    divide,
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    matmul,
    maximum,
    minimum,
    multiply,
    not_equal,
    power,
    subtract,
    sum_to,
)
from sumexp._explain import explain
from sumexp._linear_head import linear_cross_entropy, linear_token_logprobs
from sumexp._losses import cross_entropy, kl_divergence, token_logprobs
from sumexp._settings import (
    cpu_instruction_set,
    cuda_device_count,
    get_num_threads,
    release_cpu_cache,
    release_gpu_cache,
    set_num_threads,
)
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
from sumexp._tensor import Tensor, empty, from_dlpack, from_numpy, synchronize, to_numpy, zeros

with contextlib.suppress(ImportError):  # it is optional
    from sumexp import _threadpoolctl  # noqa: F401

__version__ = _core.version

__all__ = [
    "Tensor",
    "add",
    "astype",
    "broadcast_to",
    "contiguous",
    "cpu_instruction_set",
    "cross_entropy",
    "cuda_device_count",
    "divide",
    "empty",
    "equal",
    "explain",
    "from_dlpack",
    "from_numpy",
    "get_num_threads",
    "greater",
    "greater_equal",
    "kl_divergence",
    "less",
    "less_equal",
    "linear_cross_entropy",
    "linear_token_logprobs",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "matmul",
    "maximum",
    "minimum",
    "multiply",
    "not_equal",
    "power",
    "release_cpu_cache",
    "release_gpu_cache",
    "set_num_threads",
    "softmax",
    "softmax_backward",
    "softmin",
    "softmin_backward",
    "subtract",
    "sum_to",
    "synchronize",
    "to_numpy",
    "token_logprobs",
    "topk_softmax",
    "zeros",
]
