"""The exchange with JAX, for binding/jax_kind.cpp. Both sides wait for their work first, so no stream is passed."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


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
    if len(array.devices()) > 1:
        array = jax.device_put(array, min(array.devices(), key=lambda device: device.id))
    return array.block_until_ready().__dlpack__()


def from_capsule(capsule: object, device_type: int, device: int) -> jax.Array:
    array: jax.Array = jax.dlpack.from_dlpack(_Finished(capsule, (device_type, device)))
    return array


def place(result: Any, arguments: tuple[Any, ...]) -> Any:
    """Where the first committed array among the arguments is, as in JAX, or else where the first array is."""
    arrays = [argument for argument in arguments if isinstance(argument, jax.Array)]
    like: Any = next((array for array in arrays if array.committed), arrays[0])
    sharding = like.sharding
    if isinstance(sharding, NamedSharding) and result.shape != like.shape:
        sharding = NamedSharding(sharding.mesh, PartitionSpec(), memory_kind=sharding.memory_kind)
    if result.sharding != sharding:
        result = jax.device_put(result, sharding)
    if like.committed or len(sharding.device_set) > 1:
        return result
    return type(result)(result.aval, sharding, [result], committed=False)  # no function of JAX does this without a copy
