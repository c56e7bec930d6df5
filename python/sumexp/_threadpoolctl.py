"""Lets threadpoolctl see and limit sumexp's threads. Importing this registers them."""

from threadpoolctl import LibController, register

from sumexp import _core


class Controller(LibController):  # type: ignore[misc]
    user_api = internal_api = "sumexp"
    filename_prefixes = ("_core.",)
    check_symbols = ("sumexp_version",)

    def get_num_threads(self) -> int:
        return _core.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        _core.set_num_threads(num_threads)

    def get_version(self) -> str:
        return _core.version


register(Controller)
