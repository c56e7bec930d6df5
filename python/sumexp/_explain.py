from collections.abc import Callable
from typing import Any

from sumexp import _arrays, _core, _distillation, _linear_head, _losses, _softmax

__all__ = ["explain"]

_MODULES = _softmax, _losses, _distillation, _linear_head, _arrays
_FUNCTIONS = {name: vars(each)[name] for each in _MODULES for name in each.__all__}


def explain(op: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The plan that `op(*args, **kwargs)` would use, as text. `op` is a function of sumexp or its name.

    The arguments are checked as in the call itself, but nothing is computed or written.
    """
    function = _FUNCTIONS.get(op) if isinstance(op, str) else op
    if not callable(function):
        raise ValueError(f"explain: {op!r} is not a function of sumexp")
    return _core.explain(lambda: function(*args, **kwargs)).rstrip() or "nothing to compute"
