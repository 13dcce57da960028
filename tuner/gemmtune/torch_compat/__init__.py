"""Every private torch name that gemmtune uses. Those that load slowly are in the submodules."""

import contextlib
import functools
import importlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad, profiler
from torch.utils import _pytree

from gemmtune.torch_compat.overrides import replaced_kernels

F = TypeVar("F", bound=Callable[..., Any])


# These are on the call path, so they are not wrapped. Builds without CUDA lack the first two.
# The current GPU's index. CUDA must have started.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# The handle of a GPU's current stream, without building a `torch.cuda.Stream`.
current_raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
# `empty_strided` without the dispatcher, as Inductor calls it. Sizes and strides are plain tuples.
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = (
    torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
)
# `as_strided` without the dispatcher, from the tensor's own offset. Autograd sees no view.
reinterpreted: Callable[[torch.Tensor, tuple[int, ...], tuple[int, ...]], torch.Tensor] = (
    torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
)
# How many multiprocessors the process wants persistent kernels to leave to a collective.
sm_carveout: Callable[[], int | None] = torch._C._get_sm_carveout_experimental


def aten_grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor | None) -> torch.Tensor:
    """ATen's own kernel on plain tensors, even where `gemmtune.enable` has replaced it."""
    return replaced_kernels.get(a.device.type, torch._grouped_mm)(a, b, offs)


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def aten_fp8_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The unscaled product, in bfloat16."""
    one = torch.ones((), dtype=torch.float32, device=a.device)
    return torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)


def aten_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    offs: torch.Tensor | None,
    *,
    fast: bool = False,
) -> torch.Tensor:
    """The dense or grouped product in bfloat16, with a scale for each tensor, row or column.

    With `fast`, the whole sum stays in the tensor cores, which keep about 14 bits.
    """
    options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": fast}
    if offs is None and a.dim() == 2:
        return torch._scaled_mm(a, b, a_scale, b_scale, **options)
    return torch._scaled_grouped_mm(a, b, a_scale, b_scale, offs, **options)


def surely(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes is known to hold. It adds no guard to a compiled graph."""
    if not torch.compiler.is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def require(condition: bool | torch.SymBool) -> None:
    """Have a compiled graph check a condition on sizes that is not known to be false."""
    if not surely(condition):
        torch._check(condition)


def is_static(number: Any) -> bool:
    """Whether a number, which Dynamo may have made symbolic, has one known value."""
    if not torch.compiler.is_dynamo_compiling() and isinstance(number, int | float):
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(number)


def specialized(number: Any) -> Any:
    """A number's plain value. If it is symbolic, the compiled graph is guarded on it."""
    if not torch.compiler.is_dynamo_compiling() and isinstance(number, int | float):
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def import_gradient_checks() -> None:
    """Import what the first backward pass that is given a gradient would, which is SymPy above all.

    That can take seconds, so a process that is about to wait anyway does well to call this.
    """
    importlib.import_module("torch.fx.experimental.symbolic_shapes")


def example_size(size: int | torch.SymInt, unknown: int) -> int:
    """A size's value in the call that is being traced, or `unknown`. It adds no guard."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return unknown if hint is None else int(hint)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """A context whose ops no tracer, fake tensor mode or user's mode sees."""
    from torch.utils._python_dispatch import _disable_current_modes

    # The first of these imports SymPy.
    unseen = _disable_current_modes() if _dispatch_mode_count() else contextlib.nullcontext()
    with unseen, torch._C.DisableTorchFunction():
        yield


def constant_under_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def cached_constant(function: F) -> F:
    """Remember a pure function's results. Dynamo calls it, and does not trace the cache."""
    cached = functools.lru_cache(maxsize=1024)(function)

    def call(*args: Any) -> Any:
        return cached(*args)

    return constant_under_dynamo(call)  # type: ignore[return-value]


@constant_under_dynamo
def origin_of(definition: Any) -> tuple[str, str]:
    """A class's or function's module and name. Traced by torch 2.11, they match no constant."""
    return getattr(definition, "__module__", ""), getattr(definition, "__qualname__", "")


@constant_under_dynamo
def dynamo_function_depth() -> int:
    """How many `autograd.Function`s Dynamo is inside. It may inline one with grad mode still on."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return sum(code.co_name == "call_apply" and "_dynamo" in code.co_filename for code in codes)


def hidden_from_dynamo(function: F) -> F:
    """`torch.compiler.disable`, importing Dynamo only when the function is first called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def traced_whole_or_not_at_all(function: F) -> F:
    """Wrap a function so that a graph break in it makes Dynamo compile none of its callees."""
    hidden = hidden_from_dynamo(function)

    def call(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            for _ in range(1):  # Dynamo gives up a frame that breaks in a loop
                result = function(*args)
            return result
        return (hidden if _frame_callback() else function)(*args)

    return call  # type: ignore[return-value]


_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def register_tree_node(
    kind: type, name: str, fields: Sequence[str], build: Callable[..., Any]
) -> None:
    """Make a class a pytree node whose children are these attributes, which `build` takes."""
    keys = [_pytree.GetAttrKey(field) for field in fields]
    _pytree.register_pytree_node(
        kind,
        lambda node: ([getattr(node, field) for field in fields], None),
        lambda children, _: build(*children),
        serialized_type_name=name,
        flatten_with_keys_fn=lambda node: ([(key, key.get(node)) for key in keys], None),
    )


def is_library_op(function: Any) -> bool:
    """Whether the function is in `torch.ops`, and so may do things that its name hides."""
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def runs_on_fake_tensor(
    function: Callable[..., Any], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> bool:
    """Whether torch takes the function's ops on a tensor like this. Nothing is computed."""
    from torch._subclasses.fake_tensor import FakeTensorMode, log

    def quiet(record: object) -> bool:  # torch logs a traceback for the error that is caught here
        return False

    log.addFilter(quiet)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            function(torch.empty(shape, dtype=dtype, device=device))
    except (RuntimeError, ValueError, IndexError):
        return False
    finally:
        log.removeFilter(quiet)
    return True


def version_of(tensor: torch.Tensor) -> int | None:
    """How often the tensor has been changed in place, unseen by any mode.

    An inference tensor has no count.
    """
    with torch._C.DisableTorchFunction():
        return None if tensor.is_inference() else tensor._version


def int32_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """A 1-D tensor over memory that it does not own, and that the allocator may count as free."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, 4 * size)
    return torch.empty(0, dtype=torch.int32, device=device).set_(storage, 0, (size,), (1,))


def below_autograd() -> AbstractContextManager[None]:
    """A context in which the dispatcher skips autograd's kernels."""
    return torch._C._AutoDispatchBelowAutograd()


def dispatch_modes() -> list[Any]:
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    return _get_current_dispatch_mode_stack()


def like_tensors(
    tensors: Sequence[torch.Tensor], shapes: Sequence[Sequence[int | None]]
) -> Callable[..., bool]:
    """A native check that others are like these, as Dynamo guards its inputs.

    It compares types, dispatch keys under the thread's modes, dtypes, devices, `requires_grad`,
    strides and `shapes`, in which `None` is any size. It holds none of the tensors, and is false if
    one is given twice.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    sizes = [list(shape) for shape in shapes]
    strides = [list(tensor.stride()) for tensor in tensors]
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def any_is_lazy(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether a tensor's values are not what its memory holds, so that no kernel may read it.

    A negated view is only marked so. A zero tensor, as the gradient of `sgn` is, has no memory.
    """
    for tensor in tensors:
        if tensor is not None and (tensor.is_neg() or tensor._is_zerotensor()):
            return True
    return False


def in_memory(tensor: Any) -> Any:
    """The tensor, or a plain copy of a lazy one. `None` stays."""
    if not any_is_lazy((tensor,)):
        return tensor
    return torch.empty_like(tensor).zero_() if tensor._is_zerotensor() else tensor.resolve_neg()


def forward_ad_is_on() -> bool:
    return forward_ad._current_level >= 0


any_autocast = torch._C._is_any_autocast_enabled
# A mode's own `with` takes a microsecond more.
push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack

_dynamo_is_tracing = torch.compiler.is_dynamo_compiling
_dispatch_mode_count = torch._C._len_torch_dispatch_stack
_function_mode_is_on = torch._C._is_torch_function_mode_enabled
_functorch_is_on = torch._C._are_functorch_transforms_active
_profiles_this_thread = torch._C._autograd._profiler_enabled
_jit_is_tracing = torch._C._is_tracing


def ops_are_watched() -> bool:
    """Whether a compiler, mode or transform must see each op, so none may skip the dispatcher."""
    return bool(
        _dynamo_is_tracing()
        or _dispatch_mode_count()
        or _function_mode_is_on()
        or _functorch_is_on()
        or _jit_is_tracing()
    )


def is_exporting() -> bool:
    """Whether `torch.export` or `torch.jit.trace` is making a program that can be saved."""
    return torch.compiler.is_exporting() or _jit_is_tracing()


def is_transformed() -> bool:
    """Whether ops run under a transform of `torch.func`, or with forward-mode autograd."""
    return _functorch_is_on() or forward_ad_is_on()


def profiler_is_on() -> bool:
    """Whether torch's profiler records this thread, by itself or with all others."""
    return _profiles_this_thread() or profiler._is_profiler_enabled


def inside_autograd() -> bool:
    """Whether this is a backward pass, or the forward of an `autograd.Function`."""
    if torch._C._current_graph_task_id() != -1:
        return True
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def on_new_world(callback: Callable[[], None]) -> None:
    """Call back whenever the default process group has been made, replaced or destroyed."""
    if torch.distributed.is_available():
        c10d = torch.distributed.distributed_c10d
        update = c10d._update_default_pg

        def update_and_call_back(pg: Any) -> None:
            update(pg)
            callback()

        c10d._update_default_pg = update_and_call_back


def default_store() -> Any:
    """The key-value store that the job's ranks met through."""
    return torch.distributed.distributed_c10d._get_default_store()
