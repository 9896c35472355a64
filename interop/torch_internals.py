"""Every private torch name that loopgrad uses outside Dynamo, each with its reason."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._functorch import pyfunctorch
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# An autograd Function that `torch.func` accepts is slower to apply, so it is used only there.
in_func_transform = torch._C._are_functorch_transforms_active

# One call in place of a Python loop, on the path of every op.
any_requires_grad = torch._C._any_requires_grad

# `torch.jit.is_tracing`, without the Python around it.
jit_is_tracing = torch._C._is_tracing

# One call says whether a name is wanted, and the range costs little if it is.
is_profiling = torch._C._autograd._profiler_enabled
profiled = torch._C._profiler._RecordFunctionFast

# Set inside `torch.compile`, also where it runs a frame without tracing it.
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback

# Fake tensors, `make_fx` and FLOP counters see dispatched ops only.
dispatch_modes = torch._C._len_torch_dispatch_stack

# Keeps our operator's autograd kernel from running again inside itself.
below_autograd = torch._C._AutoDispatchBelowAutograd

# Dynamo can trace torch's pytrees, but not JAX's.
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map

# `torch.from_dlpack` spends most of its time finding out that it was given a capsule.
capsule_to_tensor = torch._C._from_dlpack

# A storage that does not own its memory, so that we can free that after the storage has gone.
storage_at = torch._C._construct_storage_from_data_pointer

# `torch.cuda.current_stream` builds an object on each call. A CPU build has no such function.
raw_cuda_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

# `is_grads_batched` and `jacobian(vectorize=True)` use an older vmap that ignores vmap rules.
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor

# Each autograd node takes the next number on its thread, before it saves anything.
next_node_number = torch.autograd._get_sequence_nr

# A number for the backward pass that is running, or -1.
backward_pass = torch._C._current_graph_task_id

# Whether the running backward pass was given `retain_graph`.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph

# Tensors that stand in for others, and have no values to read.
is_func_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
is_fake = fake_tensor.is_fake

# A view's history cannot be dropped in place.
is_view = Tensor._is_view

# The compiler's own torch calls must not be intercepted as the user's are.
without_torch_function = torch._C.DisableTorchFunction

# Where torch's ops say that they come from: the classes that own them, and the modules in C.
OP_OWNERS = "_VariableFunctionsClass.", "TensorBase."
OP_MODULES = "torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"
TRANSFORMS = (
    "torch._functorch.apis", "torch._functorch.vmap", "torch._functorch.eager_transforms",
)  # fmt: skip

# The names of torch's C functions that only ask about its state, and of those that are harmless
# for another reason, such as the switches that a `with` block sets and sets back.
QUESTIONS = re.compile("_?(cuda_)?(is|get|has|are|len|will)[_A-Z]")
HARMLESS = re.compile(
    "_?set_(grad_enabled|autocast|eval_frame)|autocast_..crement_nesting|clear_autocast_cache|"
    "_log_api_usage_once|unwrap_if_dead|_(push|pop)_.*torch_function_stack|_infer_size|_parse_to|"
    "_jit_get_operation|_cuda_(synchronize|emptyCache|exchangeDevice|maybeExchangeDevice)|"
    "_autocast_supported_devices"
)

# A tensor's private attributes, which a function mode is asked for by these names.
OF_AUTOGRAD, OF_MEMORY = ("_grad", "_grad_fn", "_version", "_base"), ("_typed_storage",)

# The dicts in which a layer keeps its members, and its hooks.
LAYER_PARTS = "_parameters", "_buffers", "_modules"
LAYER_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"

# The modules of torch's whose functions call a layer's `forward`, or the function that they wrap.
CALLING_MODULES = (
    "torch.nn.modules", "torch.nn.parallel", "torch.utils._contextlib", "torch.amp.autocast_mode",
)  # fmt: skip

# Where `parametrize.cached()` counts its open blocks, and keeps the weights.
PARAMETRIZATION_CACHE = vars(torch.nn.utils.parametrize), ("_cache_enabled", "_cache")

# Its library is linked to the OpenMP runtime whose threads torch uses.
EXTENSION_FILE = torch._C.__file__


class DispatchMode(TorchDispatchMode):
    """It sees each ATen call, below autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.


def schema_of(overload: Any) -> Any:
    """The names and types of an ATen op's arguments, and which of them it writes to or views."""
    return overload._schema


def decomposition_of(overload: Any) -> Callable[..., Any] | None:
    """What torch defines an ATen op by, in simpler ops. It may give `NotImplemented`."""
    if overload.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
        return overload.decompose
    return decomposition_table.get(overload)


def numpy_in_torch(fn: Callable[..., Any]) -> Callable[..., Any] | None:
    """One of NumPy's functions as torch has written it again, from tensors to tensors."""
    from torch import _numpy

    home = _numpy.linalg if "linalg" in (getattr(fn, "__module__", None) or "") else _numpy
    if (twin := getattr(home, fn.__name__, None)) is None:
        return None

    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _pytree.tree_map_only(Tensor, _numpy.ndarray, (args, kwargs))
        return _pytree.tree_map_only(_numpy.ndarray, lambda x: x.tensor, twin(*args, **kwargs))

    return on_tensors


def backward_of(kind: Any) -> Callable[..., Any]:
    """The rule of an `autograd.Function`, which may be named `vjp` in place of `backward`."""
    return kind.backward if kind.vjp is torch.autograd.Function.vjp else kind.vjp


def same_generator(a: torch.Generator, b: torch.Generator) -> bool:
    """A dispatch mode is handed a new Python object for the user's generator."""
    return a._cdata == b._cdata  # type: ignore[attr-defined]


_interceptors = threading.local()
_intercepting: list[object] = []  # an entry for each block that is open, on any thread
_intercepting_lock = threading.Lock()
_APPLY = vars(torch.autograd.Function)["apply"]


def _intercepted_apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    apply = super(torch.autograd.function._SingleLevelFunction, cls).apply  # type: ignore[attr-defined]
    handler = getattr(_interceptors, "handler", None)
    return apply(*args, **kwargs) if handler is None else handler(cls, apply, args, kwargs)


@contextlib.contextmanager
def intercepting_functions(handler: Callable[..., Any]) -> Iterator[None]:
    """Send each `autograd.Function` on this thread to `handler(cls, apply, args, kwargs)`.

    No mode sees one. `Function.apply` may have been bound long ago, but while it is written in
    Python it ends in `super().apply`. For the one in C, see `is_unseen_apply`.
    """
    is_in_python = isinstance(_APPLY, classmethod)
    functions = torch.autograd.function
    base: Any = functions._SingleLevelFunction if is_in_python else functions.Function
    before, _interceptors.handler = getattr(_interceptors, "handler", None), handler
    with _intercepting_lock:
        _intercepting.append(handler)
        base.apply = classmethod(_intercepted_apply)
    try:
        yield
    finally:
        _interceptors.handler = before
        with _intercepting_lock:
            _intercepting.pop()
            if not _intercepting:
                delattr(base, "apply") if is_in_python else setattr(base, "apply", _APPLY)


def is_unseen_apply(owner: Any) -> bool:
    """Whether a C method of this owner is a Function's `apply`, bound before it was intercepted."""
    return isinstance(owner, torch.autograd.function.FunctionMeta)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Make ordinary tensors, even inside `torch.func` or `torch.export`."""
    with pyfunctorch.temporarily_clear_interpreter_stack(), _disable_current_modes():
        yield


@contextlib.contextmanager
def outside_saved_hooks() -> Iterator[None]:
    """Save tensors for backward as they are, even inside a checkpoint or `saved_activations`."""
    with contextlib.ExitStack() as stack:
        while hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


uses_cudnn = torch._C._get_cudnn_enabled
_VENDOR_SWITCHES = [
    (uses_cudnn, torch._C._set_cudnn_enabled),
    (torch._C._get_flash_sdp_enabled, torch._C._set_sdp_use_flash),
    (torch._C._get_mem_efficient_sdp_enabled, torch._C._set_sdp_use_mem_efficient),
    (torch._C._get_cudnn_sdp_enabled, torch._C._set_sdp_use_cudnn),
]


def without_vendor_kernels(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call with cuDNN and fused attention off. A watch would refuse the public switches."""
    switches = [switch for is_on, switch in _VENDOR_SWITCHES if is_on()]
    had_math = torch._C._get_math_sdp_enabled()
    try:
        torch._C._set_sdp_use_math(True)
        for switch in switches:
            switch(False)
        return fn(*args, **kwargs)
    finally:
        for switch in switches:
            switch(True)
        torch._C._set_sdp_use_math(had_math)


def pack_hook() -> Any:
    """The hook that packs saved tensors, if there is one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def checkpoint_hook() -> Any:
    """Inside `torch.utils.checkpoint`, an object that lives as long as what is saved there."""
    hook = pack_hook()
    return hook if getattr(hook, "__module__", "") == "torch.utils.checkpoint" else None


def is_leaving_python() -> bool:
    """Whether a graph is being made that may run in another process."""
    return jit_is_tracing() or torch.compiler.is_exporting()


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    """There a size is a tensor, and each use of it as a number gets a warning."""
    if not jit_is_tracing():
        yield
        return
    state, set_state = torch._C._get_tracing_state(), torch._C._set_tracing_state  # type: ignore[attr-defined]
    set_state(None)
    try:
        yield
    finally:
        set_state(state)


def in_backward() -> bool:
    return backward_pass() != -1


def one_sample(tensor: Tensor) -> Tensor:
    """The values under `torch.func`'s wrappers. Of a `vmap`'s batch, it is the first."""
    if not is_func_wrapper(tensor):
        return tensor
    inner = one_sample(torch._C._functorch.get_unwrapped(tensor))
    if not torch._C._functorch.is_batchedtensor(tensor):
        return inner
    return inner.select(torch._C._functorch.maybe_get_bdim(tensor), 0)


def every_sample(tensor: Tensor) -> Tensor:
    """The values under `torch.func`'s wrappers, with the batch of each `vmap` in front."""
    if not is_func_wrapper(tensor):
        return tensor
    wrapped = torch._C._functorch.get_unwrapped(tensor)
    inner = every_sample(wrapped)
    if not torch._C._functorch.is_batchedtensor(tensor):
        return inner
    return inner.movedim(inner.ndim - wrapped.ndim + torch._C._functorch.maybe_get_bdim(tensor), 0)


def has_global_hooks() -> bool:
    """Whether hooks are registered for all layers at once."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def has_overwritten_saves(node: Any) -> bool:
    """Whether a tensor that a node saved has changed since, so that its backward will raise."""
    try:
        for name in _saved_names(node.__class__):
            getattr(node, name)
    except RuntimeError as error:
        return "inplace operation" in str(error)
    return False


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in vars(kind) if name.startswith("_raw_saved_")]


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which `no_grad` does not turn off."""
    return forward_ad._current_level >= 0


def gradients_of(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, whose check of the cotangents takes half a second to import SymPy."""
    return torch.autograd.graph._engine_run_backward(  # type: ignore[return-value]
        tuple(outputs), tuple(cotangents), False, False, tuple(inputs), True, accumulate_grad=False
    )


def engine_wants(node: Any) -> bool:
    """Whether the running backward pass goes on to this node; `needs_input_grad` cannot tell."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # A leaf that `autograd.grad` asks for, or no engine at all.
        return True


def size_hint(size: int | torch.SymInt) -> int:
    """A dynamic size's present value, read without tying the compiled graph to it."""
    hint = size if isinstance(size, int) else size.node.hint
    return int(size if hint is None else hint)


def is_dynamic(size: Any) -> bool:
    """Whether a size is symbolic, and nothing has tied it to its present value."""
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


@contextlib.contextmanager
def on_fakes(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Run on fake tensors like these, and leave no node or symbol in the graph being made."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    mode = next(filter(None, map(fake_tensor.maybe_get_fake_mode, tensors)))
    with contextlib.ExitStack() as stack:
        stack.enter_context(disable_proxy_modes_tracing())
        for _ in range(torch._C._len_torch_function_stack()):
            stack.callback(torch.overrides._push_mode, torch.overrides._pop_mode())
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        had_grad = torch.is_grad_enabled()
        with mode, torch.inference_mode(False), torch.set_grad_enabled(had_grad):
            yield


def needs_values(error: BaseException) -> bool:
    """Whether this is how a fake tensor says that it has no values."""
    kinds = "GuardOnDataDependentSymNode", "DataDependentOutputException"
    return type(error).__name__ in (*kinds, "DynamicOutputShapeException")


def share_storage(a: Tensor, b: Tensor) -> bool:
    """A fake tensor's storage has no address."""
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Record history and count versions, though this is inside an operator."""
    keys: Any = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            if not torch.is_inference_mode_enabled():
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def has_legacy_batch(tensors: Sequence[Tensor | None]) -> bool:
    return any(t is not None and is_legacy_batched(t) for t in tensors)


def over_legacy_batch(
    run: Callable[[tuple[int | None, ...], list[Any]], Sequence[Tensor]], tensors: Sequence[Any]
) -> tuple[Tensor, ...]:
    """Call `run(axes, tensors)` with the older vmap's batch as a real first axis."""
    levels = [_legacy_level(t) for t in tensors]
    level = max(levels)
    axes = tuple(0 if own == level else None for own in levels)
    plain = [
        t if axis is None else torch._remove_batch_dim(t, level, 0, 0)
        for t, axis in zip(tensors, axes, strict=True)
    ]
    return tuple(torch._add_batch_dim(t, 0, level) for t in run(axes, plain))


def _legacy_level(tensor: Tensor | None) -> int:
    """Its innermost. Torch counts the open levels by thread, and a GPU's backward has its own."""
    level = 0
    while tensor is not None and is_legacy_batched(tensor):
        tensor = torch._remove_batch_dim(tensor, level := level + 1, 1, 0)
    return level


def buffers_of(layer: torch.nn.Module) -> dict[str, Any]:
    """A layer's own table of buffers. `setattr` would take nothing there but a real tensor."""
    return layer._buffers


def sublayers_of(layer: torch.nn.Module) -> dict[str, Any]:
    """They can be looked up here without running any code of the user's."""
    return vars(layer).get("_modules", {})


def version(tensor: Tensor) -> int:
    """How often a tensor, or any view of it, has been changed in place."""
    return tensor._version


def version_witness(tensor: Tensor) -> Tensor:
    """An empty tensor whose version stays that of `tensor`, and which holds none of its memory."""
    witness = tensor.detach()
    witness.data = tensor.new_empty(0)
    return witness


def node_number(node: Any) -> int:
    return node._sequence_nr()


def saves_tensors(node: Any) -> bool:
    """Whether a node is built in, and keeps a tensor for backward."""
    return bool(_saved_names(node.__class__))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold one of any layout. The public getters want it coalesced."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor]
