"""Every private name of PyTorch that sumexp relies on. A new release of PyTorch should need changes only here.

The binding reads it too. It lies outside sumexp._torch, whose operators a plain call need not register.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C

below_autograd = _C._AutoDispatchBelowAutograd
count_dispatch_modes = _C._len_torch_dispatch_stack
count_function_modes = _C._len_torch_function_stack
function_mode_at = _C._get_function_stack_at
has_names = getattr(Tensor, "has_names", lambda _: False)  # a prototype, which PyTorch may drop
has_storage = _C._has_storage
is_functorch_active = _C._are_functorch_transforms_active
is_graph_retained = _C._autograd._get_current_graph_task_keep_graph
is_jit_tracing = _C._is_tracing
is_legacy_batched = _C._functorch.is_legacy_batchedtensor
implicit_softmax_dim = torch.nn.functional._get_softmax_dim  # type: ignore[attr-defined]
legacy_reduction = torch.nn._reduction.legacy_get_string
unwrap_if_dead = _C._functorch.unwrap_if_dead
without_innermost_function_mode: Any = torch.overrides._pop_mode_temporarily

# For the binding.
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu
empty_on_current_gpu = _C._dynamo.guards._empty_strided_cuda
increment_versions = _C._increment_version
forward_level = functools.partial(getattr, forward_ad, "_current_level")
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_batched = _C._functorch.is_batchedtensor
is_zero_tensor = _C.TensorBase._is_zerotensor


def current_gpu() -> int:
    index: int = _C._cuda_getDevice()
    return index


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def _is_in_custom_forward() -> bool:
    """Whether the forward method of a torch.autograd.Function is running. Only inference mode looks the same."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _is_under(kind: str) -> bool:
    wanted = getattr(_C._functorch.TransformType, kind)
    return any(each.key() == wanted for each in _C._functorch.get_interpreter_stack() or ())


def is_forward_mode() -> bool:
    """A compiled graph enters a level without telling Python."""
    return forward_ad._current_level >= 0 or (is_functorch_active() and _is_under("Jvp"))


def is_functionalizing() -> bool:
    return _is_under("Functionalize")


def is_differentiating_or_batching() -> bool:
    """Whether the innermost transform of torch.func is any but functionalize."""
    transform = _C._functorch.peek_interpreter_stack()
    return transform is not None and transform.key() != _C._functorch.TransformType.Functionalize


def __getattr__(name: str) -> bool:
    """As a module's attributes, unlike as functions, torch.compile evaluates these before each compiled call.

    `may_run_twice` says whether this code may be a checkpointed block, in its first run or its second.
    `is_exporting` is torch.compiler's function, which the compiler itself takes to be always true.
    """
    if name == "is_exporting":
        return torch.compiler.is_exporting()
    if name != "may_run_twice":
        raise AttributeError(name)
    return has_saved_tensor_hooks() or _is_in_custom_forward() or _C._current_graph_task_id() != -1


def base_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """The cheapest way into autograd. What Function.apply adds to its base's is for torch.func alone."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def example_of(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """The value in the call that is being traced, with no guard on it. None if it depends on data."""
    return number.node.hint


def made_up(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """Its value if every symbol were the same large size."""
    return number.node.pytype(number.node.expr.subs(dict.fromkeys(number.node.expr.free_symbols, 64)))


def is_tracing() -> bool:
    """Whether a compiler is running this code on fake tensors."""
    return torch._guards.TracingContext.try_get() is not None


def refuses_scalar_reads() -> bool:
    """Whether the graph that is being traced cannot take a number out of a tensor. With `fullgraph=True` it can."""
    return is_tracing() and not torch._guards.TracingContext.get().fake_mode.shape_env.allow_scalar_outputs  # type: ignore[union-attr]


def as_graph_break(error: Exception) -> Exception:
    """torch.compile would wrap the error in one of its own. After a graph break, the plain call raises it instead.

    With `fullgraph=True` the break itself is raised, so it is of the error's class too.
    """
    broken = type(type(error).__name__, (torch._dynamo.exc.Unsupported, type(error)), {"__str__": Exception.__str__})
    result: Exception = broken(str(error))
    return result


def is_float_input(number: torch.SymFloat) -> bool:
    """Whether it depends on a float that the compiled function is given, rather than on sizes alone."""
    return not all(symbol.is_integer for symbol in number.node.expr.free_symbols)


class FullyShardedParameter(NamedTuple):
    parameter: Any  # a DTensor
    mesh: Any  # of the ranks that have different batches
    dtype: torch.dtype | None  # that the forward pass computes in
    gradient_divisor: float | None  # None for the number of those ranks


def fully_sharded_parameters() -> Iterator[FullyShardedParameter]:
    """All that fully_shard manages in this process."""
    from torch.distributed._composable_state import _module_state_mapping

    for state in list(_module_state_mapping.values()):
        only_group = getattr(state(), "_fsdp_param_group", None)
        for group in getattr(state(), "_fsdp_param_groups", [only_group] if only_group else []):
            for each in group.fsdp_params:
                yield FullyShardedParameter(
                    each.sharded_param, each.mesh_info.mesh, each.mp_policy.param_dtype, group.gradient_divide_factor
                )


REPLICATE_METHOD = "_replicate_for_data_parallel"


def input_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def remove_input_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> None:
    """For where there is no handle, as in a copy of the module."""
    for key, each in list(module._forward_pre_hooks.items()):
        if each is hook:
            module._forward_pre_hooks.pop(key, None)


def output_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Those that see the module's output or its gradient."""
    return [*module._forward_hooks.values(), *module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def as_parameter_of_type(kind: type, data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Without that type's constructor, which may quantise. A type that wraps other tensors is `data`'s already."""
    if type(data) is not torch.Tensor:
        return data.requires_grad_(requires_grad)
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def expose_tensors_of(dataclass: type) -> None:
    """Lets PyTorch's walks over nested values look inside it."""
    torch.utils._pytree.register_dataclass(dataclass)


def fake_tensor_mode() -> Any:
    """A context in which every new tensor has a shape and no values."""
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
