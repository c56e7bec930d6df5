"""Conversions that the binding asks for when it cannot read an argument as it is."""

import functools
import sys
from typing import Any

import numpy as np


def as_array(value: Any, operation: str, role: str) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return value.resolve_neg()
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.core.Tracer):
        raise TypeError(f"{operation}: {role} is traced by JAX: call sumexp outside jit, grad and vmap")
    if isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{operation}: {role} is a masked array: pass its data, and mask=~{role}.mask")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{operation}: {role} is not an array: {error}") from None
    if array.dtype.isnative and array.flags.aligned:
        return array
    copy = array.astype(array.dtype.newbyteorder("="))
    copy.flags.writeable = array.flags.writeable
    return copy


@functools.lru_cache(maxsize=64)
def dtype_name(dtype: Any) -> str:
    """NumPy's name for a dtype of any library, or for a name."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return dtype
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)


@functools.cache
def numpy_bfloat16() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype
