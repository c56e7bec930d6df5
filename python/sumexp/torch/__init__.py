"""PyTorch's own signatures, default axes, result types and result layouts, on sumexp's kernels.

A call that sumexp does not take goes on to PyTorch.
"""

from sumexp.torch._accelerate import accelerate
from sumexp.torch._functions import cross_entropy, log_softmax, logsumexp, softmax, softmin
from sumexp.torch._modules import CrossEntropyLoss, LogSoftmax, LogSumExp, Softmax, Softmin

__all__ = [
    "CrossEntropyLoss",
    "LogSoftmax",
    "LogSumExp",
    "Softmax",
    "Softmin",
    "accelerate",
    "cross_entropy",
    "log_softmax",
    "logsumexp",
    "softmax",
    "softmin",
]
