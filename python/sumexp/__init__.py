"""Softmax and its family at the speed of a memory copy, on the CPU and on NVIDIA GPUs.

Each function takes NumPy, PyTorch, CuPy or JAX arrays without copying them, and returns the same kind on the same
device. PyTorch tensors get autograd.
"""

import contextlib

from sumexp import _core
from sumexp._arrays import *  # noqa: F403
from sumexp._distillation import *  # noqa: F403
from sumexp._explain import *  # noqa: F403
from sumexp._linear_head import *  # noqa: F403
from sumexp._losses import *  # noqa: F403
from sumexp._settings import *  # noqa: F403
from sumexp._softmax import *  # noqa: F403
from sumexp._tensor import *  # noqa: F403

with contextlib.suppress(ImportError):  # it is optional
    from sumexp import _threadpoolctl  # noqa: F401

__version__ = _core.version
__all__ = sorted(name for name, value in globals().items() if callable(value) and not name.startswith("_"))
