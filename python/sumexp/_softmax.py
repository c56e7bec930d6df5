"""The softmax family."""

from sumexp._call import operation
from sumexp._types import Array, Axes, DType, Window

__all__ = [
    "log_softmax", "log_softmax_backward", "logsumexp", "logsumexp_backward", "softmax", "softmax_backward", "softmin",
    "softmin_backward", "topk_softmax",
]  # fmt: skip


@operation()
def softmax(
    x: Array,
    axis: Axes = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    lengths: int | Array | None = None,
    causal: bool = False,
    window: Window = None,
    sink: float | Array | None = None,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """exp(scores), scaled to sum to 1 along `axis`.

    An element's score is `softcap * tanh(x / softcap)` if capped, divided by `temperature`, plus `bias`.

    Args:
        axis: One axis, several, or None for all.
        temperature: A number, or an array with one dimension fewer than `x`.
        bias: Broadcasts to `x`. A bias of -inf hides its place.
        mask: Bool or integer, and broadcasts to `x`. Non-zero keeps a place.
        lengths: Keeps the first n places of a row. A number, or an array with one dimension fewer than `x`.
        causal: Keeps key j for query i where `j <= i + keys - queries`, over the last two axes.
        window: `(left, right)` keeps key j for query i where `-left <= j - (i + keys - queries) <= right`.
            None leaves a side open.
        sink: One more score in each row's sum, neither capped nor divided. Shaped as `temperature`.
        dtype: Of the result; that of `x` by default, and float64 for NumPy's integers.
        out: Receives the result. It may be `x` itself.

    Returns:
        An array of the kind, device and memory order of `x`. Hidden places are 0, and so is a wholly hidden row.
    """


@operation()
def log_softmax(
    x: Array,
    axis: Axes = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    lengths: int | Array | None = None,
    causal: bool = False,
    window: Window = None,
    sink: float | Array | None = None,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """The logarithm of `softmax`, accurate near 0. Hidden places are -inf."""


@operation()
def softmin(
    x: Array,
    axis: Axes = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    lengths: int | Array | None = None,
    causal: bool = False,
    window: Window = None,
    sink: float | Array | None = None,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """`softmax` of `-x`. The bias keeps its sign."""


@operation()
def softmax_backward(
    grad: Array,
    y: Array,
    axis: Axes = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    lengths: int | Array | None = None,
    causal: bool = False,
    window: Window = None,
    sink: float | Array | None = None,
    x: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient in `x` of `y = softmax(x, ...)`, from the gradient in `y`. `x` is needed only with `softcap`."""


@operation()
def log_softmax_backward(
    grad: Array,
    y: Array,
    axis: Axes = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    lengths: int | Array | None = None,
    causal: bool = False,
    window: Window = None,
    sink: float | Array | None = None,
    x: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient in `x` of `y = log_softmax(x, ...)`, from the gradient in `y`. `x` is needed only with `softcap`."""


@operation()
def softmin_backward(
    grad: Array,
    y: Array,
    axis: Axes = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    lengths: int | Array | None = None,
    causal: bool = False,
    window: Window = None,
    sink: float | Array | None = None,
    x: Array | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient in `x` of `y = softmin(x, ...)`, from the gradient in `y`. `x` is needed only with `softcap`."""


@operation()
def logsumexp(
    x: Array,
    axis: Axes = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    lengths: int | Array | None = None,
    causal: bool = False,
    window: Window = None,
    sink: float | Array | None = None,
    keepdims: bool = False,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """log(sum(exp(scores))) along `axis`, with scores as in `softmax`. An empty or wholly hidden row gives -inf."""


@operation()
def logsumexp_backward(
    grad: Array,
    x: Array,
    axis: Axes = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    lengths: int | Array | None = None,
    causal: bool = False,
    window: Window = None,
    sink: float | Array | None = None,
    keepdims: bool = False,
    out: Array | None = None,
) -> Array:
    """The gradient in `x` of `logsumexp(x, ...)`, from the gradient in its result."""


@operation()
def topk_softmax(  # type: ignore[empty-body]
    x: Array,
    k: int,
    axis: int = -1,
    *,
    temperature: float | Array = 1.0,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    lengths: int | Array | None = None,
    causal: bool = False,
    window: Window = None,
    sink: float | Array | None = None,
    renormalize: bool = False,
    log: bool = False,
    dtype: DType | None = None,
) -> tuple[Array, Array]:
    """The `k` largest values of `softmax` in each row, and their int64 indices.

    They come by falling score and then rising index, with hidden places last. `renormalize` makes the `k` values sum
    to 1, and `log` gives their logarithms.
    """
