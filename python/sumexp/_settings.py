"""What the process has, and how sumexp may use it. Unlike the extension's own functions, these can be pickled."""

from sumexp import _core

__all__ = [
    "cpu_instruction_set", "cuda_device_count", "get_num_threads", "release_cpu_cache", "release_gpu_cache",
    "set_num_threads",
]  # fmt: skip


def cuda_device_count() -> int:
    """The number of GPUs that sumexp finds."""
    return _core.cuda_device_count()


def cpu_instruction_set() -> str:
    """The vector instructions of the CPU back end."""
    return _core.cpu_instruction_set()


def get_num_threads() -> int:
    """The most threads that a CPU call uses."""
    return _core.get_num_threads()


def set_num_threads(count: int) -> None:
    """Sets the most threads that a CPU call uses."""
    _core.set_num_threads(count)


def release_cpu_cache() -> int:
    """Returns the memory of freed CPU results to the system, and says how many bytes it was."""
    return _core.release_cpu_cache()


def release_gpu_cache() -> None:
    """Returns the GPU memory of dropped tensors to the driver."""
    _core.release_gpu_cache()
