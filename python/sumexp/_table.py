"""The table of operations, as the C++ library defines it."""

import enum
from typing import Any, NamedTuple

from sumexp import _core


class Role(enum.Enum):
    """What a parameter takes."""

    ARRAY = "an array with the leading dimensions of the input"
    BROADCAST = "an array that broadcasts to the input"
    PER_ROW = "a number, or an array with one for each row"
    SHARED = "an array that serves all rows"
    AXES = "one axis, several, or None"
    AXIS = "one axis"
    INT = "an integer"
    INTS = "one integer or several"
    FLOAT = "a number"
    BOOL = "a flag"
    STR = "a name"
    DTYPE = "a dtype"
    WINDOW = "a pair of integers or None"


class Parameter(NamedTuple):
    """See src/table/parameter.hpp."""

    name: str
    revision: int
    is_scores: bool
    is_upstream: bool
    picks_second: bool
    role: Role
    default: Any


class Definition(NamedTuple):
    """See src/table/operation.hpp."""

    parameters: list[Parameter]
    backward: str | None
    differentiates: list[str]
    has_several_results: bool


class Description(NamedTuple):
    """Stands for an array in a call that is only checked."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    gpu: int  # -1 for the CPU


TABLE: dict[str, Definition] = _core.describe_table(Definition, Parameter, Role)
NAMES = {name: tuple(parameter.name for parameter in definition.parameters) for name, definition in TABLE.items()}
