"""The exchange with JAX, for binding/jax_kind.cpp. Both sides wait for their work first, so no stream is passed."""

from dataclasses import dataclass
from typing import Any

import jax


@dataclass
class _Finished:
    capsule: object
    device: tuple[int, int]

    def __dlpack__(self, **_: Any) -> object:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device


def has_64_bits() -> bool:
    return jax.dtypes.canonicalize_dtype(float).itemsize == 8


def to_capsule(array: Any) -> object:
    return array.block_until_ready().__dlpack__()


def from_capsule(capsule: object, device_type: int, device: int) -> jax.Array:
    array: jax.Array = jax.dlpack.from_dlpack(_Finished(capsule, (device_type, device)))
    return array
