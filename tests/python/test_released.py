"""What users stored with each release opens, and gives the same results."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import sumexp.torch

RELEASES = sorted((Path(__file__).parent / "released").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release):
    return torch.load(release / "objects.pt", weights_only=False)


def test_an_exported_program(release, stored):
    program = torch.export.load(release / "program.pt2").module()
    assert_close(program(*stored["inputs"]), stored["outputs"])
    x, *others = stored["inputs"]

    def smooth_outputs(x):
        return tuple(each for each in program(x, *others) if each.is_floating_point())

    assert torch.autograd.gradcheck(
        lambda x: smooth_outputs(x)[:4], x.detach().double().requires_grad_(), check_forward_ad=True
    )


def test_pickled_modules_and_tensors(stored):
    x, _, target, _ = stored["inputs"]
    *rows, loss = stored["modules"]
    assert all(type(module).__module__.startswith("sumexp.") for module in stored["modules"])
    assert_close([*(module(x) for module in rows), loss(x, target)], stored["module_outputs"])
    assert isinstance(stored["tensor"], sumexp.Tensor)
    assert stored["tensor"].tolist() == x.tolist()


def test_every_operator_takes_its_released_arguments_by_position(release):
    for line in (release / "schemas.txt").read_text().splitlines():
        released = torch._C.parse_schema(line)
        schema = getattr(torch.ops.sumexp, released.name.removeprefix("sumexp::")).default._schema
        kept, added = schema.arguments[: len(released.arguments)], schema.arguments[len(released.arguments) :]
        assert [(each.name, each.type) for each in kept] == [(each.name, each.type) for each in released.arguments]
        assert all(each.has_default_value() for each in added)
        assert [each.type for each in schema.returns] == [each.type for each in released.returns]
