"""The step between a public function and its operation."""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

from sumexp._core import run
from sumexp._loaded import loaded
from sumexp._table import NAMES, TABLE

Function = TypeVar("Function", bound=Callable[..., Any])
_IS_COMPILING = "loaded.torch is not None and loaded.torch.compiler.is_dynamo_compiling()"
_COPIED = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__")


def call(name: str, arguments: tuple[Any, ...], out: Any = None) -> Any:
    """Runs an operation of the table. The binding hands over to sumexp._torch whenever PyTorch must see the call."""
    if loaded.torch is not None and loaded.torch.compiler.is_dynamo_compiling():
        from sumexp._dynamo import call_in_graph

        return call_in_graph(name, out, *arguments)
    return run(name, arguments, out)


def by_name(name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(NAMES[name], arguments, strict=True))


def call_with(name: str, arguments: tuple[Any, ...], out: Any = None, **changes: Any) -> Any:
    return call(name, tuple({**by_name(name, arguments), **changes}.values()), out)


def operation(runner: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Gives a function the body `return runner(name, arguments, **others)`, for the operation of the same name.

    `arguments` are in the table's order, with its defaults for those that the function lacks. `others` are those that
    the table lacks. Without a `runner` it does as `call`. The body is compiled, as a dataclass's is, since matching
    names would slow every call.
    """

    def complete(declared: Function) -> Function:
        name, code = declared.__name__, declared.__code__
        own = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        signature = ", ".join((*own[: code.co_argcount], "*", *own[code.co_argcount :])).removesuffix("*")
        arguments = "".join(f"{p.name if p.name in own else repr(p.default)}, " for p in TABLE[name].parameters)
        others = "".join(f", {each}={each}" if runner else f", {each}" for each in own if each not in NAMES[name])
        callee = "runner" if runner else f"(call if {_IS_COMPILING} else run)"  # which saves a frame
        scope: dict[str, Any] = {"runner": runner, "call": call, "run": run, "loaded": loaded}
        source = f"def {name}({signature}): return {callee}({name!r}, ({arguments}){others})"
        exec(compile(source, f"<sumexp.{name}>", "exec"), scope)
        return cast("Function", functools.update_wrapper(scope[name], declared, _COPIED))

    return complete


def wanted_among(name: str, operands: tuple[str, ...], wanted: Collection[str]) -> list[str]:
    """For a backward function with a gradient for each of several operands."""
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    if not all(each in operands for each in names):
        raise ValueError(f"{name}: wanted must name some of {operands}, not {wanted!r}")
    return names


def is_distributed(array: Any) -> bool:
    return type(array).__name__ == "DTensor"
