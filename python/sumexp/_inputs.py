"""Conversions that the binding asks for when it cannot read an argument as it is."""

import contextlib
import functools
import numbers
import sys
from typing import Any

import numpy as np

from sumexp._loaded import loaded


def as_array(value: Any, operation: str, name: str) -> Any:
    torch = loaded.torch
    if torch is not None and isinstance(value, torch.Tensor):
        from sumexp._torch_private import is_zero_tensor

        return torch.zeros_like(value) if is_zero_tensor(value) else value.detach().clone().resolve_neg()
    jax = loaded.jax
    if jax is not None and isinstance(value, jax.core.Tracer):
        raise TypeError(f"{operation}: {name} is traced by JAX: call sumexp outside jit, grad and vmap")
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, getattr(masked, "MaskedArray", ())):
        raise TypeError(f"{operation}: {name} is a masked array: pass its data, and mask=~{name}.mask")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
            raise  # from Python code, such as a signal handler
        raise type(error)(f"{operation}: {name} is not an array: {error}") from None
    if array.ndim == 0 and array.dtype.char in "Og":  # an object or a long double
        if _is_number(array.item()):
            with contextlib.suppress(OverflowError):
                return np.asarray(float(array.item()))
        raise TypeError(f"{operation}: cannot take {name}: {array.dtype} is not supported")
    if array.dtype.isnative and array.flags.aligned:
        return array
    copy = array.astype(array.dtype.newbyteorder("="))
    copy.flags.writeable = array.flags.writeable
    return copy


def _is_number(value: object) -> bool:
    """A Decimal is a Number, but neither Real nor Complex."""
    return isinstance(value, numbers.Real) or (
        isinstance(value, numbers.Number) and not isinstance(value, numbers.Complex)
    )


@functools.lru_cache(maxsize=64)
def dtype_name(dtype: Any) -> str:
    """NumPy's name for a dtype of any library, or for a name."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return dtype
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)
