import pytest
import torch

import sumexp as sx

BINARY = {"add": torch.add, "subtract": torch.sub, "multiply": torch.mul, "divide": torch.div}
BINARY |= {"power": torch.pow, "maximum": torch.maximum, "minimum": torch.minimum}


def leaves(device, *shapes):
    return [(torch.rand(shape, dtype=torch.float64, device=device) + 0.5).requires_grad_() for shape in shapes]


def check_derivatives(function, inputs):
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("name", BINARY)
def test_binary_gradients_sum_over_broadcast_dimensions(device, name):
    a, b = leaves(device, (2, 1, 4), (3, 1))
    function = getattr(sx, name)
    torch.testing.assert_close(function(a, b), BINARY[name](a, b))
    check_derivatives(function, (a, b))
    check_derivatives(lambda x: function(x, 1.1) + function(0.9, x), (a,))


@pytest.mark.parametrize(
    "shapes",
    [
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((6, 2, 1, 4), (2, 4, 3)),
        ((0, 3, 4), (4, 2)),
    ],
    ids=str,
)
def test_matmul_gradients(device, shapes):
    inputs = leaves(device, *shapes)
    grad = torch.randn_like(torch.matmul(*inputs))
    torch.testing.assert_close(*(torch.autograd.grad(f(*inputs), inputs, grad) for f in (sx.matmul, torch.matmul)))
    if grad.numel():
        check_derivatives(sx.matmul, inputs)


def test_copy_gradients(device):
    def chain(x):
        return sx.sum_to(sx.broadcast_to(sx.astype(sx.contiguous(x.mT), "float64"), (5, 2, 4, 3)), (2, 1, 3))

    check_derivatives(chain, leaves(device, (2, 3, 4)))


def test_gradients_have_their_inputs_dtypes(device):
    a = torch.ones(2, 3, dtype=torch.bfloat16, device=device, requires_grad=True)
    b = torch.ones(3, dtype=torch.float64, device=device, requires_grad=True)
    (sx.multiply(a, b).sum() + sx.matmul(a, b).sum()).backward()
    torch.testing.assert_close((a.grad, b.grad), (torch.full_like(a, 2), torch.full_like(b, 4)))
    assert not sx.less(a, b).requires_grad


def test_ties_and_zero_powers(device):
    x = torch.zeros(2, device=device, requires_grad=True)
    (sx.maximum(x, 0) + sx.power(x, 0)).sum().backward()
    assert x.grad.tolist() == [0.5, 0.5]


def attention(q, k, v, bias):
    scores = sx.add(sx.divide(sx.matmul(q, sx.contiguous(k.mT)), 2), sx.broadcast_to(bias, (2, 5, 5)))
    weights = sx.softmax(scores, mask=sx.greater(bias, 0.6))
    return sx.sum_to(sx.astype(sx.matmul(weights, v), torch.float32), (5, 1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(device, dynamic):
    inputs = leaves(device, (2, 5, 4), (5, 4), (5, 3), (5,))
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    results = [f(*inputs) for f in (compiled, attention)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in results))


def test_traced_layouts_are_the_kernels():
    x, row = torch.rand(3, 4, 5).permute(2, 0, 1), torch.arange(4, dtype=torch.int32)
    for call in (
        lambda x, row: sx.greater(row, x),
        lambda x, row: sx.add(x, row),
        lambda x, row: sx.divide(row, 2),
        lambda x, row: sx.astype(x, "float16"),
        lambda x, row: sx.sum_to(x, (5, 1, 4)),
        lambda x, row: sx.matmul(x, row),
    ):
        real, fake = call(x, row), call(x.to("meta"), row.to("meta"))
        assert (real.shape, real.squeeze().stride(), real.dtype) == (fake.shape, fake.squeeze().stride(), fake.dtype)


def test_vmap():
    a, b = leaves("cpu", (3, 2, 4), (4,))
    torch.testing.assert_close(torch.vmap(lambda x: sx.matmul(sx.add(x, 1), b))(a), (a + 1) @ b)
