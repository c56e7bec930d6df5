"""The array libraries that the program has imported. sumexp imports none of them first."""

import sys
from typing import Any


class _Modules:
    """sys.modules as attributes. torch.compile would go through the whole dictionary, which changes meanwhile."""

    torch: Any = None
    jax: Any = None


loaded = _Modules()
loaded.__dict__ = sys.modules
