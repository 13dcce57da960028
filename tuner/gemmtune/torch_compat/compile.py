"""The private torch names that the compile backend uses."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo import decorators
from torch._functorch import config as functorch_config
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor import compile_fx, config, custom_graph_pass, inductor_prims, lowering
from torch._inductor.codegen import custom_extern_kernel_codegen as custom_codegen
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from gemmtune.torch_compat.buffers import write_keeping_offsets

aten = torch.ops.aten

CustomGraphPass = custom_graph_pass.CustomGraphPass
OpOverload = torch._ops.OpOverload
GROUPED_MM = aten._grouped_mm.default
CONVERT = torch.ops.prims.convert_element_type.default
SOFTMAX_SUMS = inductor_prims.prepare_softmax_online  # each row's maximum, and its sum of exp
STORE = torch.ops._inductor_test.realize.default  # a copy, whose source Inductor never inlines
RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
POST_PASS = "post_grad_custom_post_pass"
TAKES_PASS_LISTS = hasattr(custom_graph_pass, "get_custom_graph_passes")

# From an op's node and the code for its function: an import, and the code for another function.
Wrapper = Callable[[Node, str], tuple[str, str]]

compile_inner = compile_fx.compile_fx_inner
mark_unbacked = decorators.mark_unbacked
sort_graph = stable_topological_sort
without_fake_tensors = unset_fake_temporarily

_ASSERTS = (aten._assert_scalar.default, torch._check)
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_int_mm")
_SCALED_PRODUCTS = ("_grouped_mm", "_scaled_mm", "_scaled_grouped_mm")


def inductor_patches(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings that `torch.compile` gives Inductor for these arguments, with its checks."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)  # type: ignore[arg-type]


def inductor_setting(name: str, patches: Mapping[str, Any] | None = None) -> Any:
    """One of Inductor's settings, from the patches if they have it."""
    return (patches or {}).get(name, getattr(config, name, None))


def inductor_cache_directory() -> Path | None:
    return None if config.force_disable_caches else Path(cache_dir())


def compiler_settings() -> object:
    """Inductor's and AOTAutograd's settings, as their caches' keys have them."""
    both = config.save_config_portable(), functorch_config.save_config_portable()
    return [{k: v for k, v in it.items() if isinstance(v, int | float | str)} for it in both]


def run_inductor(
    module: GraphModule,
    inputs: Sequence[Any],
    patches: dict[str, Any],
    inner: Callable[..., Any] = compile_inner,
    name: str | None = None,
) -> Any:
    """Compile with Inductor. `inner` gets each forward or backward graph that is not cached."""
    takes_name = "compile_region_name" in inspect.signature(compile_fx.compile_fx).parameters
    extra: dict[str, Any] = {"compile_region_name": name} if takes_name else {}
    return compile_fx.compile_fx(module, inputs, inner, patches, **extra)


@contextlib.contextmanager
def calling_instead(
    ops: Sequence[OpOverload], module: str, wrapper: Wrapper | None = None
) -> Iterator[None]:
    """A context in which Inductor's code calls the module's function of each op's name.

    With a `wrapper`, that code calls what it makes of these, and of their namespace's other ops.
    The hook is the whole process's. Were two compiles to overlap, one might keep to the ops.
    """

    def write(node: Any, writeline: Any) -> None:
        name, code = node.op_overload._opname, V.graph.wrapper_code
        if node.op_overload in ops:
            node.python_kernel_name = f"{node.op_overload.namespace}_{name}"
            code.add_import_once(f"from {module} import {name} as {node.python_kernel_name}")
        if wrapper:
            statement, node.python_kernel_name = wrapper(node.fx_node, node.python_kernel_name)
            code.add_import_once(statement)
        write_keeping_offsets(node, writeline)

    writers = custom_codegen.CUSTOM_EXTERN_KERNEL_CODEGEN
    names = [f"torch.ops.{op}" for op in ops]
    if wrapper:
        every = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
        names += [f"torch.ops.{ns}.{op}.default" for ns, _, op in every if ns == ops[0].namespace]
    before = {name: writers[name] for name in names if name in writers}
    writers.update(dict.fromkeys(names, custom_codegen.CustomCodegen(python=write)))
    try:
        yield
    finally:
        for name in names:
            writers.pop(name, None)
        writers.update(before)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def run_post_grad_passes(module: GraphModule, inputs: Sequence[Any], is_inference: bool) -> None:
    """Run the passes that Inductor applies to a graph before it generates code."""
    from torch._inductor.fx_passes.post_grad import view_to_reshape

    view_to_reshape(module)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(module, inputs)
    with V.set_fake_mode(fake_mode):
        compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)


@contextlib.contextmanager
def tracing_only(inputs: Sequence[Any]) -> Iterator[None]:
    """A context for `run_inductor` on fake inputs: no caches, and the backward graph at once."""
    with (
        tracing(TracingContext(detect_fake_mode(inputs))),
        config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        functorch_config.patch(
            enable_autograd_cache=False,
            enable_remote_autograd_cache=False,
            force_non_lazy_backward_lowering=True,
        ),
    ):
        yield


def all_sizes_are_dynamic() -> bool:
    """Whether this is `torch.compile(dynamic=True)`."""
    return not dynamo_config.assume_static_by_default


def is_generated(node: Node) -> bool:
    """Whether Inductor writes the node's kernel itself, and so can fuse it with its neighbours."""
    target = node.target
    if target is operator.getitem:
        source = node.args[0]
        return isinstance(source, Node) and is_generated(source)
    if not isinstance(target, OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    if op_name(node) in _PRODUCTS + _SCALED_PRODUCTS or target in lowering.fallbacks:
        return False
    return target in lowering.lowerings or target in RESHAPES


def is_aten(node: Node) -> bool:
    """Whether the node calls one of ATen's ops. Only then does its name say what it does."""
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def op_name(node: Node) -> str:
    target = node.target
    if isinstance(target, OpOverload):
        return str(target._opname)
    return getattr(target, "__name__", str(target))


def module_of(node: Node) -> tuple[str, Any] | None:
    """The source and class of the innermost module that made a node, or made its forward node."""
    stack = node.meta.get("fwd_nn_module_stack") or node.meta.get("nn_module_stack")
    return next(reversed(stack.values())) if stack else None


def is_recomputed(node: Node) -> bool:
    """Whether a node of a backward graph belongs to the forward pass, as a checkpoint's does."""
    return node.meta.get("partitioner_tag") == "is_forward"


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target in RESHAPES or getattr(node.target, "is_view", False)


def has_side_effects(node: Node) -> bool:
    target = node.target
    return isinstance(target, OpOverload) and (
        target._schema.is_mutable or target.namespace == "streams"
    )


def is_collective(node: Node) -> bool:
    return "c10d" in getattr(node.target, "namespace", "")


def pin_strides(node: Node) -> None:
    """Have Inductor give an op that a pass added the strides that its inputs were traced with."""
    values = torch.fx.node.map_arg(node.args, lambda argument: argument.meta["val"])
    node.meta["eager_input_vals"] = tuple(values), {}


def value_of(node: Any) -> Any:
    """The fake tensor or symbolic number that a node stands for, if that is known."""
    if not isinstance(node, Node):
        return None
    return node.meta.get("val", node.meta.get("example_value"))


def all_nodes(module: GraphModule) -> Iterator[Node]:
    """The nodes of a graph and of its subgraphs."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from part.graph.nodes


def expression_of(size: Any) -> Any:
    """A number or a symbolic one, in SymPy."""
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def asserted(module: GraphModule) -> Iterator[Any]:
    """The conditions that the graph checks as it runs, in SymPy."""
    for node in all_nodes(module):
        if node.op == "call_function" and node.target in _ASSERTS and node.args:
            condition = value_of(node.args[0])
            if isinstance(condition, torch.SymBool):
                yield condition.node.expr


def backed_items(graph: Graph) -> dict[str, Any]:
    """By node of Dynamo's graph, each `item()` whose example value is known, in SymPy."""
    items = graph.find_nodes(op="call_method", target="item")
    values = {node.name: value_of(node) for node in items}
    return {
        name: value.node.expr
        for name, value in values.items()
        if isinstance(value, torch.SymInt) and not free_unbacked_symbols(value)
    }


def retraced_items(graph: Graph) -> Iterator[tuple[str, Any]]:
    """For each `item()` of Inductor's graph: the node of Dynamo's that made it, and its symbol."""
    for node in graph.find_nodes(op="call_function", target=aten._local_scalar_dense.default):
        origin, sources = None, node.meta.get("from_node")
        while sources:
            origin, sources = sources[0].name, sources[0].from_node
        if origin and isinstance(value := value_of(node), torch.SymInt):
            yield origin, value.node.expr


def shape_env_of(module: GraphModule) -> Any:
    """The `ShapeEnv` that holds a graph's symbols, or `None` if it was traced with none."""
    for node in module.graph.nodes:
        value = value_of(node)
        if isinstance(value, torch.SymInt):
            return value.node.shape_env
        if mode := getattr(value, "fake_mode", None):
            return mode.shape_env
    return getattr(detect_fake_mode(), "shape_env", None)


def backed_values(shape_env: Any) -> dict[str, int]:
    """The example value of each backed size, by its symbol's name."""
    values = shape_env.backed_var_to_val.items()
    return {str(symbol): int(value) for symbol, value in values if symbol.is_integer}


def unbacked_ranges(shape_env: Any) -> Iterator[tuple[str, int | None, int | None]]:
    """Each unbacked size that stands for no other, and its finite bounds."""
    for symbol, bounds in shape_env.var_to_range.items():
        if shape_env.is_unbacked_symint(symbol) and symbol not in shape_env.replacements:
            least, most = (
                int(b) if isinstance(b, sympy.Integer) else None
                for b in (bounds.lower, bounds.upper)
            )
            yield str(symbol), least, most


def user_hints(shape_env: Any) -> dict[str, int]:
    """What `override_optimization_hint` and `mark_unbacked` have said of unbacked sizes."""
    hints = shape_env.var_to_hint_override.items()
    return {str(symbol): int(n) for symbol, n in hints if shape_env.is_unbacked_symint(symbol)}


def give_hints(shape_env: Any, values: Mapping[str, int]) -> Callable[[], None]:
    """Size Inductor's own kernels for these unbacked values. Returns what takes that back."""
    hints = shape_env.var_to_hint_override
    added = [s for s in shape_env.var_to_range if str(s) in values and s not in hints]
    hints.update({symbol: values[str(symbol)] for symbol in added})

    def take_back() -> None:
        for symbol in added:
            hints.pop(symbol, None)

    return take_back
