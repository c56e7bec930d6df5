"""Softmax and its family at the speed of a memory copy, on the CPU and on NVIDIA GPUs.

Each function takes NumPy, PyTorch, CuPy or JAX arrays without copying them, and returns the same kind on the same
device. PyTorch tensors get autograd.
"""

import contextlib

from sumexp import _core
from sumexp._arrays import (
    add as add,
    astype as astype,
    broadcast_to as broadcast_to,
    contiguous as contiguous,
    divide as divide,
    equal as equal,
    greater as greater,
    greater_equal as greater_equal,
    less as less,
    less_equal as less_equal,
    matmul as matmul,
    matmul_backward as matmul_backward,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    not_equal as not_equal,
    power as power,
    subtract as subtract,
    sum_to as sum_to,
)
from sumexp._explain import explain as explain
from sumexp._linear_head import (
    linear_cross_entropy as linear_cross_entropy,
    linear_cross_entropy_backward as linear_cross_entropy_backward,
    linear_token_logprobs as linear_token_logprobs,
    linear_token_logprobs_backward as linear_token_logprobs_backward,
)
from sumexp._losses import (
    cross_entropy as cross_entropy,
    cross_entropy_backward as cross_entropy_backward,
    kl_divergence as kl_divergence,
    kl_divergence_backward as kl_divergence_backward,
    token_logprobs as token_logprobs,
    token_logprobs_backward as token_logprobs_backward,
)
from sumexp._settings import (
    cpu_instruction_set as cpu_instruction_set,
    cuda_device_count as cuda_device_count,
    get_num_threads as get_num_threads,
    release_cpu_cache as release_cpu_cache,
    release_gpu_cache as release_gpu_cache,
    set_num_threads as set_num_threads,
)
from sumexp._softmax import (
    log_softmax as log_softmax,
    log_softmax_backward as log_softmax_backward,
    logsumexp as logsumexp,
    logsumexp_backward as logsumexp_backward,
    softmax as softmax,
    softmax_backward as softmax_backward,
    softmin as softmin,
    softmin_backward as softmin_backward,
    topk_softmax as topk_softmax,
)
from sumexp._tensor import (
    Tensor as Tensor,
    empty as empty,
    from_dlpack as from_dlpack,
    from_numpy as from_numpy,
    synchronize as synchronize,
    to_numpy as to_numpy,
    zeros as zeros,
)

with contextlib.suppress(ImportError):  # it is optional
    from sumexp import _threadpoolctl  # noqa: F401

__version__ = _core.version
__all__ = sorted(name for name, value in globals().items() if callable(value) and not name.startswith("_"))
