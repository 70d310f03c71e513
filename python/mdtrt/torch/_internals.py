"""Every private name of torch's that this package uses, so that a new torch is checked here."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.eval_frame import skip_code
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import REDUCE_OP_TO_STR, AsyncCollectiveTensor
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import FloorDiv

__all__ = [
    "AsyncCollectiveTensor",
    "CustomGraphPass",
    "FakeTensor",
    "OpOverload",
    "get_hash_for_files",
    "inductor_config",
    "is_contiguous_or_false",
    "pytree",
]

_NEWEST_TESTED = (2, 16)
if tuple(map(int, torch.__version__.split(".")[:2])) > _NEWEST_TESTED:
    logging.getLogger("mdtrt").warning(
        "mdtrt.torch uses torch's private names, and has been tested up to torch %d.%d, not on %s",
        *_NEWEST_TESTED,
        torch.__version__,
    )

# ---- Graphs ----

to_copy = torch.ops.aten._to_copy.default


def schema_of(op: Any) -> Any:
    return op._schema


def is_erased(node: Node) -> bool:
    return bool(node._erased)


def expression_of(length: torch.SymInt) -> sympy.Expr:
    """In sympy's own terms, which it can cancel."""
    expression: Any = length.node.expr
    return expression.replace(
        lambda it: isinstance(it, FloorDiv), lambda it: sympy.floor(it.args[0] / it.args[1])
    )


def codegen_of(graph: Graph) -> Any:
    return graph._codegen


def following_signature(program: Any) -> Any:
    """A context in which a node that replaces an output takes its place in the signature."""
    return program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook())


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Computes with real tensors, even in the middle of a trace."""
    with _disable_current_modes(), unset_fake_temporarily():
        yield


# ---- Dynamo and Inductor ----


def is_in_torch_compile() -> bool:
    """Whether a backend of torch.compile is at work on this thread."""
    return torch._guards.CompileContext.try_get() is not None


def is_in_aot_inductor() -> bool:
    from torch._inductor.virtualized import V

    return V.aot_compilation is True


def dynamic_floats() -> dict[Any, torch.SymFloat]:
    """Those of the frame that is being compiled, by where each comes from."""
    context = torch._guards.TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    tracked = (shapes and shapes.tracked_fakes) or []
    return {it.source: it.fake for it in tracked if isinstance(it.fake, torch.SymFloat)}


def dynamic_float_of(placeholder: Node) -> torch.SymFloat | None:
    """torch.compile(dynamic=True) passes Python's floats as tensors."""
    from torch._dynamo.symbolic_convert import tls
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput

    origin, frame = placeholder.meta.get("desc"), getattr(tls, "current_tx", None)
    if frame is None or not isinstance(origin, PlainAOTInput):
        return None
    return dynamic_floats().get(frame.output.graphargs[origin.idx].source)


def treat_as_collectives(ops: set[Any]) -> None:
    """Makes Inductor keep `ops` apart and in order, among themselves and its own collectives."""
    from torch._functorch import compile_utils
    from torch._inductor import comms
    from torch._inductor.fx_passes import post_grad

    compile_utils.rand_ops.extend(op.overloadpacket for op in ops)  # Equal calls are not merged.
    is_theirs, reorder = comms.contains_collective, post_grad.reorder_for_locality

    def contains_collective(node: Any, *filters: Any, **options: Any) -> bool:
        op = getattr(node.node, "op_overload", None)
        # It overlooks its own too, where `fallback_by_default` makes them ordinary calls.
        is_functional = str(op).startswith("_c10d_functional.") and "wait" not in str(op)
        return op in ops or is_functional or bool(is_theirs(node, *filters, **options))

    def decide_order(*arguments: Any, decide: Any = comms.decide_global_ordering_of_comms) -> Any:
        # Only here: the passes that overlap collectives with other work expect a wait for each.
        with _replaced(comms, "contains_collective", contains_collective):
            return decide(*arguments)

    def reorder_for_locality(graph: Graph) -> None:
        # It moves each call down to its first reader, and spares only those that a wait reads.
        if not any(node.target in ops for node in graph.nodes):
            reorder(graph)

    comms.decide_global_ordering_of_comms = decide_order
    post_grad.reorder_for_locality = reorder_for_locality


@contextlib.contextmanager
def _replaced(owner: object, name: str, content: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, content)
    try:
        yield
    finally:
        setattr(owner, name, before)


# ---- Process groups ----


def live_groups() -> dict[str, dist.ProcessGroup]:
    return {name: group for group, name in list(c10d._world.pg_names.items())}


def is_simulated(group: dist.ProcessGroup) -> bool:
    """Whether its ranks are no processes of their own."""
    return c10d._world.pg_map[group][0] in ("fake", "threaded")


def on_default_group(listener: Callable[[Any], None]) -> None:
    """Tells `listener` of each new default group. torch offers no hook for this."""
    update = c10d._update_default_pg

    def update_and_tell(group: Any) -> None:
        update(group)
        listener(group)

    c10d._update_default_pg = update_and_tell


def reduce_op_name(boxed: Any) -> str:
    names = {int(op): name for op, name in REDUCE_OP_TO_STR.items()}
    return str(names.get(boxed.op()))


def finished_work() -> Any:
    return FakeWork().boxed()


_hooks: list[Any] = []  # A kernel lasts as long as its library.


def intercept(op: Any, hook: Callable[[Callable[[], Any], Any, str, bool], Any]) -> None:
    """Hands each call of `op` on real tensors to `hook`.

    It gets a function that runs torch's kernel, the arguments, the device's type, and whether the
    caller is Python code that torch.compile was asked for but runs uncompiled.
    """
    keys = torch._C.DispatchKey
    devices = {keys.CPU: "cpu", keys.CUDA: "cuda"}

    def handle(keyset: Any, arguments: Any, is_uncompiled: bool) -> Any:
        keyset = keyset.remove(keys.BackendSelect)
        if device := devices.get(keyset.highestPriorityTypeId()):
            return hook(lambda: op.redispatch(keyset, *arguments), arguments, device, is_uncompiled)
        return op.redispatch(keyset, *arguments)

    handle_unseen = torch.compiler.disable(handle)

    def kernel(keyset: Any, *arguments: Any) -> Any:
        if get_eval_frame_callback() is None:
            return handle(keyset, arguments, False)
        return handle_unseen(keyset, arguments, True)

    skip_code(kernel.__code__)
    # Every call passes this key, which these ops leave empty, so no kernel is overridden.
    _hooks.append(library := torch.library.Library(op.namespace, "IMPL"))
    library.impl(op, kernel, "BackendSelect", with_keyset=True)


# ---- Export ----


def share_state(new: torch.nn.Module, old: torch.nn.Module) -> None:
    """Gives `new` the very parameters, buffers and children of `old`, but none of its hooks."""
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(new)[name] = vars(old)[name]


@contextlib.contextmanager
def state_replaced(model: torch.nn.Module, replace: Callable[[str, Any], Any]) -> Iterator[None]:
    """Inside the block, each parameter and buffer is `replace(its name, it)`."""
    places = [
        (tensors, key, f"{prefix}.{key}".lstrip("."), tensor)
        for prefix, module in model.named_modules()
        for tensors in (module._parameters, module._buffers)
        for key, tensor in tensors.items()
        if tensor is not None
    ]
    try:
        for tensors, key, name, tensor in places:
            tensors[key] = replace(name, tensor)
        yield
    finally:
        for tensors, key, _, tensor in places:
            tensors[key] = tensor


@contextlib.contextmanager
def below_export() -> Iterator[None]:
    """Suspends torch.export's trace, which sees a DTensor whole, but keeps its symbolic shapes."""
    from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
    from torch._export.utils import _special_op_to_preserve_cia
    from torch.export.exported_program import _override_composite_implicit_decomp
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
    from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily

    with contextlib.ExitStack() as stack:
        for _ in _get_current_function_mode_stack():
            stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(disable_proxy_modes_tracing())
        stack.enter_context(_NonStrictTorchFunctionHandler())  # Makes dist.all_reduce functional.
        # Else attention would become the kernel of the device that traces.
        whole = {torch.ops.aten.scaled_dot_product_attention.default: _special_op_to_preserve_cia}
        stack.enter_context(_override_composite_implicit_decomp(whole))
        yield


def onnx_recorder() -> Any:
    """The public way to add a node fixes the number of its outputs, which ours take from fields."""
    from torch.onnx._internal.exporter import _core

    return _core.current_tracer


def after_onnx_translation(finish: Callable[[Any, Any], None]) -> None:
    """Calls `finish(model, program)` before the exporter's optimiser deletes what nothing reads."""
    from torch.onnx._internal.exporter import _core

    translate = _core._exported_program_to_onnx_program

    def translate_and_finish(program: Any, **options: Any) -> Any:
        result = translate(program, **options)
        finish(result.model, program)
        return result

    _core._exported_program_to_onnx_program = translate_and_finish
