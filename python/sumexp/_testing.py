"""Controls for tests and parameter sweeps."""

import contextlib
from collections.abc import Iterator

from sumexp import _core

STRATEGIES = ("automatic", "block", "cluster", "split")


@contextlib.contextmanager
def forced_plan(
    strategy: str = "automatic",
    threads: int = 0,
    lanes: int = 0,
    rows: int = 0,
    parts: int = 0,
    portable: bool = False,
    as_large: bool = False,
) -> Iterator[None]:
    """Overrides the GPU planner in all threads, as sumexp::PlanHints does. Zero leaves a choice to the planner."""
    _core.set_hints(STRATEGIES.index(strategy), threads, lanes, rows, parts, portable, as_large)
    try:
        yield
    finally:
        _core.set_hints(0, 0, 0, 0, 0, False, False)
