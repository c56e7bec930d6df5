"""An array type for programs that have no array library on the GPU."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from sumexp import _arrays, _core
from sumexp._loaded import loaded
from sumexp._types import Array, DType

__all__ = ["Tensor", "empty", "from_dlpack", "from_numpy", "synchronize", "to_numpy", "zeros"]

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_MANAGED = 1, 2, 13
_DLPACK_DEFAULT_STREAM, _DLPACK_NO_STREAM = 1, -1


def _gpu_of(operation: str, device: object) -> int:
    """The index of a GPU, or -1 for the CPU."""
    found = re.fullmatch(r"(cpu)|cuda(?::(\d+))?", str(device))
    if found is None:
        raise ValueError(f"{operation}: device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    gpu = -1 if found[1] else int(found[2] or 0)
    if gpu >= 0 and (reason := _core.cuda_unusable_reason(gpu)):
        raise RuntimeError(f"{operation}: cannot use cuda:{gpu}: {reason}")
    return gpu


def _operators(function: _arrays.BinaryFunction) -> tuple[Callable[[Tensor, Array], Tensor], ...]:
    """The plain, reflected and in-place forms."""
    return (
        lambda self, other: function(self, other),
        lambda self, other: function(from_numpy(other) if isinstance(other, np.ndarray) else other, self),
        lambda self, other: function(self, other, out=self),
    )


class Tensor(_core.TensorBase):
    """A strided array on the CPU or a GPU. Views share its memory and keep it alive.

    Make one with from_numpy, from_dlpack, empty or zeros. On a GPU its work is queued on the default stream.
    """

    __slots__ = ("__weakref__",)
    __array_ufunc__ = None  # so that NumPy's operators leave the work to ours
    __hash__ = None  # type: ignore[assignment]

    @property
    def device(self) -> str:
        return "cpu" if self._gpu < 0 else f"cuda:{self._gpu}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-2, -1)

    def to_device(self, device: str) -> Tensor:
        """Itself if it is on that device, and otherwise a copy. `device` is "cpu", "cuda" or "cuda:N"."""
        gpu = _gpu_of("to_device", device)
        return self if gpu == self._gpu else cast(Tensor, _core.to_device(self, gpu))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """A view with the dimensions in this order, or by default reversed, as in NumPy."""
        return cast(
            Tensor, _core.transpose(self, axes[0] if len(axes) == 1 else axes or tuple(reversed(range(self.ndim))))
        )

    def swapaxes(self, first: int, second: int) -> Tensor:
        axes = list(range(self.ndim))
        if not all(-len(axes) <= axis < len(axes) for axis in (first, second)):
            raise np.exceptions.AxisError(f"swapaxes: axes {first} and {second} are not both in shape {self.shape}")
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """A view where strides can express the new shape, and otherwise a copy. One size may be -1."""
        return cast(Tensor, _core.reshape(self, shape[0] if len(shape) == 1 else shape))

    def astype(self, dtype: DType) -> Tensor:
        return cast(Tensor, _arrays.astype(self, dtype))

    def item(self) -> Any:
        return to_numpy(self).item()

    def tolist(self) -> Any:
        return to_numpy(self).tolist()

    def __getitem__(self, key: Any) -> Tensor:
        """A view, by integers, slices, None and `...`."""
        keys = key if isinstance(key, tuple) else (key,)
        skipped = self.ndim - sum(each is not None and each is not ... for each in keys)
        if skipped < 0 or sum(each is ... for each in keys) > 1:
            raise IndexError(f"index: {key!r} does not fit shape {self.shape}")
        view, axis = self, 0
        for each in keys:
            if each is ...:
                axis += skipped
            elif each is None:
                view, axis = view._unsqueeze(axis), axis + 1
            elif isinstance(each, slice):
                kept = range(view.shape[axis])[each] or range(0)
                stop = kept.stop if kept.stop >= 0 else None
                view, axis = view._slice(axis, kept.start, stop, kept.step), axis + 1
            elif isinstance(each, int | np.integer) and not isinstance(each, bool):
                view = view._select(axis, operator.index(each))
            else:
                raise TypeError(f"index: a Tensor takes integers, slices, None and ..., not {type(each).__name__}")
        return view

    def __setitem__(self, key: Any, value: Array) -> None:
        _core.assign(self[key], np.asarray(value, self.dtype) if isinstance(value, int | float) else value)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("len: a 0-d Tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(to_numpy(self))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __repr__(self) -> str:
        values = np.array2string(to_numpy(self), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (to_numpy(self), self.device)

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if self._gpu >= 0:
            raise TypeError(f"asarray: this Tensor is on {self.device}; copy it with sumexp.to_numpy")
        return np.array(to_numpy(self), dtype, copy=True) if copy else np.asarray(to_numpy(self), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CPU, 0) if self._gpu < 0 else (_DLPACK_CUDA, self._gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        shared = self
        is_versioned = max_version is not None and max_version[0] >= 1
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or dl_device[0] not in (_DLPACK_CPU, _DLPACK_CUDA):
                raise BufferError(f"__dlpack__: cannot share a Tensor on {self.device} with device {dl_device}")
            shared = self.to_device("cpu" if dl_device[0] == _DLPACK_CPU else f"cuda:{dl_device[1]}")
        elif copy:
            shared = _core.execute("contiguous", (self,))
        elif not is_versioned and not self._writable:  # such a capsule cannot say that it is read-only
            if copy is False:
                raise BufferError("__dlpack__: a read-only Tensor can be shared only with max_version=(1, 0) or later")
            shared = _core.execute("contiguous", (self,))
        consumer = None if stream == _DLPACK_NO_STREAM else stream or _DLPACK_DEFAULT_STREAM
        return shared._capsule(is_versioned, consumer)

    def __neg__(self) -> Tensor:
        return self * -1 if self.dtype.kind not in "ub" else False - self

    __add__, __radd__, __iadd__ = _operators(_arrays.add)
    __sub__, __rsub__, __isub__ = _operators(_arrays.subtract)
    __mul__, __rmul__, __imul__ = _operators(_arrays.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(_arrays.divide)
    __pow__, __rpow__, __ipow__ = _operators(_arrays.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(_arrays.matmul)
    __lt__ = _operators(_arrays.less)[0]
    __le__ = _operators(_arrays.less_equal)[0]
    __gt__ = _operators(_arrays.greater)[0]
    __ge__ = _operators(_arrays.greater_equal)[0]

    def __eq__(self, other: Array) -> Array:
        return NotImplemented if other is None or isinstance(other, str) else _arrays.equal(self, other)

    def __ne__(self, other: Array) -> Array:
        return NotImplemented if other is None or isinstance(other, str) else _arrays.not_equal(self, other)


def _restore(array: Array, device: str) -> Tensor:
    return from_numpy(array).to_device(device)


def from_numpy(array: Array) -> Tensor:
    """A Tensor on the CPU that shares the array's memory. An unaligned or byte-swapped array is copied."""
    if not isinstance(array, np.ndarray) and hasattr(array, "__dlpack__"):
        raise TypeError(f"from_numpy: use from_dlpack for a {type(array).__name__}")
    return cast(Tensor, _core.from_numpy(array))


def from_dlpack(array: Array) -> Tensor:
    """A Tensor that shares the memory of any array with `__dlpack__`, ordered after the work queued on it."""
    if isinstance(array, np.ndarray):
        return from_numpy(array)  # which also takes bfloat16
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"from_dlpack: a {type(array).__name__} has no __dlpack__")
    if loaded.torch is not None and isinstance(array, loaded.torch.Tensor):
        array = _core.with_memory(array)  # PyTorch exports even a tensor that has no memory
    stream = _DLPACK_DEFAULT_STREAM if array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED) else None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 3))
    except TypeError as error:  # the protocol's way to tell a producer from before version 1
        if "max_version" not in str(error):
            raise
        capsule = array.__dlpack__(stream=stream)
    return cast(Tensor, _core.from_capsule(capsule))


def to_numpy(tensor: Tensor) -> np.ndarray[Any, Any]:
    """An array that shares a CPU tensor's memory, or a copy of a GPU tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_numpy: expected a sumexp.Tensor, not a {type(tensor).__name__}")
    if tensor.ndim == 0:
        return to_numpy(tensor[None]).reshape(())
    return _core.to_numpy(tensor.to_device("cpu"))


def empty(shape: int | Sequence[int], dtype: DType = "float32", device: str = "cpu") -> Tensor:
    """A new Tensor in C order, with undefined values."""
    return cast(Tensor, _core.empty(shape, dtype, _gpu_of("empty", device)))


def zeros(shape: int | Sequence[int], dtype: DType = "float32", device: str = "cpu") -> Tensor:
    """A new Tensor of zeros, in C order."""
    return cast(Tensor, _core.zeros(shape, dtype, _gpu_of("zeros", device)))


def synchronize(device: str = "cuda") -> None:
    """Waits for the work that Tensors have queued on a device."""
    _core.synchronize(_gpu_of("synchronize", device))
