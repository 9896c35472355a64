"""The operator that stands for a kernel in the graphs of `torch.compile` and `torch.export`.

An operator takes no Python objects, so a graph names a registered recipe by a token, and lists
the sizes of the kernel's inputs and outputs. An exported graph's token holds the function as well.
"""

import functools
import json
import uuid
import warnings
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopgrad.interop import torch_internals as internals
from loopgrad.interop.kernels import portable
from loopgrad.interop.kernels.call import Call, specialise
from loopgrad.interop.kernels.derivations import Derivation, Flags, spread
from loopgrad.interop.kernels.kernel import CACHE_SIZE, Kernel
from loopgrad.interop.kernels.sketch import AnyKernel, Sketch
from loopgrad.interop.settings import Target, Width, target_for
from loopgrad.interop.specs import Spec, Specs

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_FORMAT = 1  # of an exported token


class _Recipe(NamedTuple):
    """A kernel without its sizes."""

    call: Call
    derivations: tuple[Derivation, ...]
    passed: Flags  # the inputs that the operator gets
    kinds: tuple[tuple[int, torch.dtype], ...]  # the rank and dtype of each input, then output
    width: Width


# A graph may outlive everything else that knows its function, so recipes stay. They hold no
# executables. Tokens are random, so that a graph from another process cannot hit a wrong one.
_tokens: dict[_Recipe, str] = {}
_recipes: dict[str, _Recipe] = {}


def is_observed(tensors: Sequence[Any]) -> bool:
    """Whether a tracer or a tensor subclass has to see the call as an operator."""
    return bool(internals.dispatch_modes()) or not _PLAIN.issuperset(map(type, tensors))


def launch(kernel: AnyKernel, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """Compute a kernel's outputs, outside autograd."""
    if isinstance(kernel, Kernel) and not is_observed(tensors):
        return kernel.run(tensors)
    specs = (*kernel.inputs, *kernel.outputs)
    kinds = tuple((len(shape), dtype) for shape, dtype in specs)
    passed = tuple(t is not None for t in tensors)
    recipe = _Recipe(kernel.call, kernel.derivations, passed, kinds, kernel.width)
    token = _tokens.setdefault(recipe, uuid.uuid4().hex)
    _recipes[token] = recipe
    if torch.compiler.is_exporting():
        token = _for_export(token, recipe, kernel)
    sizes = [size for spec in specs for size in spec.shape]
    given = [t for t in tensors if t is not None]
    with internals.below_autograd():
        return tuple(torch.ops.loopgrad.kernel(token, sizes, given, kernel.target.device))


def kernel_of(
    token: str, sizes: Sequence[Any], tensors: Sequence[Tensor], device: torch.device
) -> tuple[AnyKernel, Sequence[Any]]:
    """The kernel that an operator call stands for, and its inputs."""
    recipe, target = _recipe(token), target_for(device)
    if all(isinstance(size, int) for size in sizes):
        kernel: AnyKernel = _rebuild(token, tuple(sizes), target)
    else:
        kernel = Sketch(
            recipe.call, recipe.derivations, *_signature(recipe, sizes), target, recipe.width
        )
    return kernel, spread(tensors, recipe.passed)


def _for_export(token: str, recipe: _Recipe, kernel: AnyKernel) -> str:
    """The token, then what another process needs to know, and the function."""
    name = kernel.label.removeprefix("loopgrad::")
    if torch.onnx.is_in_onnx_export():
        raise RuntimeError(
            f"`{name}` runs in JAX, which an ONNX model cannot hold. Write it in torch, or export "
            "with torch.export, and import loopgrad where the program runs."
        )
    try:
        function = portable.serialised(kernel)
    except Exception as error:
        warnings.warn(
            f"The exported program will run in this process only, because jax.export cannot "
            f"store `{name}`: {error}",
            stacklevel=1,
        )
        return token
    kinds = [(rank, str(dtype).removeprefix("torch.")) for rank, dtype in recipe.kinds]
    about = {"format": _FORMAT, "name": name, "kinds": kinds}
    return f"{token} {json.dumps(about | {'function': function})}"


def _recipe(token: str) -> _Recipe:
    if token not in _recipes:
        own, _, stored = token.partition(" ")
        _recipes[token] = _recipes.get(own) or _restored(stored)
    return _recipes[token]


def _restored(stored: str) -> _Recipe:
    if not stored:
        raise RuntimeError(
            "This graph calls a JAX function that was traced in another process, and does not "
            "hold it. Save the model's state_dict and export it again here."
        )
    about = json.loads(stored)
    if about["format"] != _FORMAT:
        raise RuntimeError("A newer loopgrad has exported this program. Upgrade loopgrad.")
    kinds = tuple((rank, getattr(torch, dtype)) for rank, dtype in about["kinds"])
    call = portable.restored(about["function"], about["name"])
    passed = (True,) * len(call.leaves)
    return _Recipe(call, (), passed, kinds, Width.WIDE if call.x64 else Width.NARROW)


def _signature(recipe: _Recipe, sizes: Sequence[Any]) -> tuple[Specs, Specs]:
    rest = iter(sizes)
    specs = tuple(Spec(tuple(islice(rest, rank)), dtype) for rank, dtype in recipe.kinds)
    return specs[: len(recipe.passed)], specs[len(recipe.passed) :]


@functools.lru_cache(CACHE_SIZE)
def _rebuild(token: str, sizes: tuple[int, ...], target: Target) -> Kernel:
    recipe = _recipe(token)
    inputs, promised = _signature(recipe, sizes)
    kernel = _replay(recipe.call, recipe.derivations, inputs, target)
    if kernel.outputs != promised:
        raise RuntimeError(
            f"For inputs {list(inputs)}, the function returns {list(kernel.outputs)}, but the "
            f"compiled graph expects {list(promised)}: its result's shape or dtype depends on a "
            "test of a dynamic size. Pass dynamic=False to torch.compile."
        )
    return kernel


def _replay(
    call: Call, derivations: tuple[Derivation, ...], inputs: Specs, target: Target
) -> Kernel:
    if not derivations:
        return specialise(call, inputs, target)[0]
    parent_inputs, batch = derivations[-1].parent_inputs(inputs)
    return _replay(call, derivations[:-1], parent_inputs, target).derive(derivations[-1], batch)


def run_operator(
    token: str, sizes: list[int], tensors: list[Tensor], device: torch.device
) -> list[Tensor]:
    kernel = _rebuild(token, tuple(sizes), target_for(device))
    with internals.profiled(kernel.label):
        return list(kernel.run(spread(tensors, _recipe(token).passed)))


def fake_operator(
    token: str, sizes: list[Any], tensors: list[Tensor], device: torch.device
) -> list[Tensor]:
    _, outputs = _signature(_recipe(token), sizes)
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in outputs]
