"""Names for the types in public signatures. No array library is imported for them."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

Array: TypeAlias = Any
"""A NumPy, PyTorch, CuPy or JAX array, a sumexp.Tensor, or a nested list."""

DType: TypeAlias = Any
"""A dtype of any of those libraries, or its name."""

Group: TypeAlias = Any
"""A torch.distributed process group, or None."""

Axes: TypeAlias = int | Sequence[int] | None
Window: TypeAlias = tuple[int | None, int | None] | None
Reduction: TypeAlias = Literal["mean", "sum", "none"]
