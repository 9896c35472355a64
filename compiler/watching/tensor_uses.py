"""What a torch function does with its tensors that no dispatch shows."""

from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.ir.aten import Aten
from loopgrad.compiler.trees import leaves
from loopgrad.compiler.watching.spellings import draws_in_cudnn
from loopgrad.interop import torch_internals as internals

SIZES = frozenset((
    "shape", "size", "numel", "__len__", "nbytes", "stride", "is_contiguous", "is_same_size",
))  # fmt: skip
# The guards compare these, or they follow from what the guards compare.
PROPERTIES = frozenset((
    "dim", "ndim", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_meta",
    "is_sparse", "is_nested", "is_quantized", "is_floating_point", "is_complex", "element_size",
    "itemsize", "get_device", "__hash__",
))  # fmt: skip

_OF_AUTOGRAD = frozenset((
    "grad", "grad_fn", "retain_grad", "retains_grad", "register_hook", "backward", "detach_",
    "register_post_accumulate_grad_hook", "is_leaf", *internals.OF_AUTOGRAD,
))  # fmt: skip
_OF_MEMORY = frozenset((
    "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr", "storage",
    "untyped_storage", "storage_offset", "share_memory_", "is_set_to", "apply_", "map_", "map2_",
    "__reduce_ex__", "__deepcopy__", "is_pinned", "is_inference", *internals.OF_MEMORY,
))  # fmt: skip
_READS = frozenset(("tolist", "__repr__", "__float__", "__int__", "__index__", "__complex__"))
_MAKERS = frozenset(("tensor", "as_tensor", "asarray", "new_tensor", "new"))
_INDEXING = frozenset(("__getitem__", "__setitem__"))
# These read their integer tensors on the host.
_WITH_LENGTHS = frozenset((
    "tensor_split", "lstm", "gru", "rnn_tanh", "rnn_relu", "_pad_packed_sequence", "ctc_loss",
    "_pack_padded_sequence",
))  # fmt: skip


def name_of(fn: Any) -> str:
    """A property goes by its own name, with an equals sign if it is being set."""
    name = getattr(fn, "__name__", "")
    if name not in ("__get__", "__set__", "__delete__"):
        return name
    owner = getattr(fn.__self__, "fget", fn.__self__)
    return owner.__name__ + ("" if name == "__get__" else "=")


def objection(name: str, args: Any, kwargs: dict[str, Any], is_callers: bool) -> str | None:
    """Why a call cannot be replayed. `is_callers` if its first argument is the caller's tensor."""
    if name in _OF_AUTOGRAD:
        return f"`{name}` uses autograd's own state, which a compiled call does not have"
    if name in _OF_MEMORY:
        return f"`{name}` takes a tensor's memory out of torch's sight"
    if name in ("requires_grad_", "requires_grad="):
        wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
        is_harmless = wanted == args[0].requires_grad or (wanted and not is_callers)
        return None if is_harmless else "this changes whether a tensor needs a gradient"
    if draws_in_cudnn(name, args):
        return f"`{name}` has dropout between its layers, which cuDNN draws out of torch's sight"
    if name.endswith("="):
        return f"`.{name[:-1]}` of a tensor is set"
    if any(isinstance(x, FunctionType | MethodType) for x in (*args, *kwargs.values())):
        return f"`{name}` is handed a function, which it would call unseen"
    return None


def read_unseen(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values a call may take with no dispatch."""
    if name in _READS or name == "__format__":
        return [args[0]]
    if name in _WITH_LENGTHS:
        return [x for x in leaves((args[1:], kwargs), Tensor) if not x.is_floating_point()]
    if name in _MAKERS:
        return leaves([x for x in (*args, *kwargs.values()) if not isinstance(x, Tensor)], Tensor)
    if name in _INDEXING and not isinstance(args[1], Tensor | int):
        parts = args[1] if type(args[1]) is tuple else (args[1],)
        return leaves([x for x in parts if isinstance(x, list | tuple)], Tensor)
    return []


def scalar_indices(name: str, args: Any) -> list[Tensor]:
    """The 0-d integer tensors that stand in an index on their own, and not in a slice too."""
    if name not in _INDEXING:
        return []
    parts = args[1] if type(args[1]) is tuple else (args[1],)
    scalars = [x for x in parts if isinstance(x, Tensor) and not x.ndim and x.dtype != torch.bool]
    bounds = leaves([x for x in parts if type(x) is slice], Tensor) if scalars else []
    return [x for x in scalars if not any(x is bound for bound in bounds)]


def is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


def is_selection(op: Aten, args: tuple[Any, ...]) -> bool:
    """Whether the shape of a result depends on values. That of `index` does only with a mask."""
    masks = (torch.bool, torch.uint8)
    return op.name != "index" or any(x is not None and x.meta.dtype in masks for x in args[1])
