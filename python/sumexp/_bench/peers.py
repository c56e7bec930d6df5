"""Other libraries' spellings of the call."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sumexp._tensor import Tensor, to_numpy


class Contender(NamedTuple):
    call: Callable[[], object]
    wait: Callable[[], object] = lambda: None  # for what the calls have queued


def _numpy(op: str, tensor: Tensor, axis: int) -> Contender:
    x = to_numpy(tensor)

    def call() -> Any:
        gaps = x - x.max(axis, keepdims=True)
        weights = np.exp(gaps)
        total = weights.sum(axis, keepdims=True)
        return np.divide(weights, total, out=weights) if op == "softmax" else np.subtract(gaps, np.log(total), out=gaps)

    return Contender(np.errstate(all="ignore")(call))


def _scipy(op: str, tensor: Tensor, axis: int) -> Contender:
    import scipy.special

    return Contender(functools.partial(getattr(scipy.special, op), to_numpy(tensor), axis))


def _torch(op: str, tensor: Tensor, axis: int) -> Contender:
    import torch

    x = torch.utils.dlpack.from_dlpack(tensor)
    return Contender(
        lambda: getattr(torch, op)(x, axis), lambda: torch.cuda.synchronize(x.device) if x.is_cuda else None
    )


def _cupy(op: str, tensor: Tensor, axis: int) -> Contender:
    import cupy
    import cupyx.scipy.special

    x = cupy.from_dlpack(tensor)
    return Contender(functools.partial(getattr(cupyx.scipy.special, op), x, axis), x.device.synchronize)


def _jax(op: str, tensor: Tensor, axis: int) -> Contender:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    kind, _, index = tensor.device.partition(":")
    x = jax.device_put(to_numpy(tensor), jax.devices(kind)[int(index or 0)])
    compiled, last = jax.jit(functools.partial(getattr(jax.nn, op), axis=axis)), [x]
    return Contender(lambda: last.__setitem__(0, compiled(x)), lambda: last[0].block_until_ready())


def installed_peers(op: str, tensor: Tensor, axis: int) -> dict[str, Callable[[], Contender]]:
    """Each is set up, and its library imported, only when its turn comes."""
    peers = {"numpy": _numpy, "scipy": _scipy} if tensor.device == "cpu" else {"cupy": _cupy}
    return {
        name: functools.partial(prepare, op, tensor, axis)
        for name, prepare in (peers | {"torch": _torch, "jax": _jax}).items()
        if importlib.util.find_spec(name)
    }
