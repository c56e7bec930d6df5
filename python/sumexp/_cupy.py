"""Device memory as CuPy holds it, for binding/cupy_kind.cpp."""

from typing import Any

from cupy import cuda


def borrow(address: int, device: int, owner: object) -> Any:
    return cuda.MemoryPointer(cuda.UnownedMemory(address, 0, owner, device), 0)
