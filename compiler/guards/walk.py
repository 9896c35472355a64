"""Find everything outside itself that a function can read.

The walk follows arguments, globals, closure cells and attributes. Of the globals and attributes
it takes only those that the reachable code names. Two calls with equal keys compile alike.

A front end knows which code it has read or run, and gives a `Reach`. Then only that code's names
count. A graph of `torch.compile` does not, and gives a set of names, to which all code adds.
"""

import collections
import copy
import dataclasses
import dis
import enum
import functools
import inspect
import io
import itertools
import logging
import operator
import pickle
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.errors import Site, refusal, start_of
from loopgrad.compiler.guards.containers import SEQUENCES, entries_of, items_of
from loopgrad.compiler.guards.names import (
    REFLECTION,
    built_in_repr,
    cached_by_class,
    inherited_names,
    is_extension,
    is_library,
    names_in,
    slots_of,
    wraps_function,
)
from loopgrad.compiler.guards.reach import Reach, changeable_answers, is_cache
from loopgrad.compiler.guards.state import Arrays, Described, Globals, State, cell_value
from loopgrad.interop.python_internals import ANNOTATES, FOREIGN_CALLERS, LOCKS
from loopgrad.interop.specs import TORCH_DTYPES
from loopgrad.interop.torch_internals import (
    LAYER_HOOKS,
    LAYER_PARTS,
    PARAMETRIZATION_CACHE,
    has_global_hooks,
)

# Among the names, this has the walk follow layers' hooks, as it does with a `Reach`.
WITH_HOOKS = "the hooks of layers"

_ATOMS = frozenset({int, str, bytes, type(None), range, type(...), torch.dtype, torch.device})
_MODULE_MACHINERY = frozenset(vars(torch.nn.Module())) - {"training"}
_LISTINGS = frozenset((
    "parameters", "children", "buffers", "modules", "named_parameters", "named_children",
    "named_buffers", "named_modules", "state_dict", "get_submodule", "apply", *LAYER_PARTS,
))  # fmt: skip
_CONTAINERS = np.ndarray, tuple, list, collections.deque, dict, set, frozenset, functools.partial
_BARE = frozenset(_CONTAINERS) - {functools.partial}  # These can have no attributes.
_METHODS = FunctionType, staticmethod, classmethod
_BY_IDENTITY = object.__hash__, Tensor.__hash__
# These read every attribute of an object, and name none.
_COPIERS = copy, copy.copy, copy.deepcopy, dataclasses.replace
_DATA = frozenset({int, float, bool, str, Tensor})
# A profile function is not told of calls into these.
_UNWATCHED = ("numpy.random", "random", "ctypes", "numba", *FOREIGN_CALLERS)
_IN_PYTHON = ("torch.distributions", "torch.nn.utils")  # Their objects hold tensors.
_layout = operator.attrgetter("shape", "dtype", "strides")

_Walker = Callable[[State, Any, str], None]


def capture(
    fn: Callable[..., Any],
    arguments: dict[str, Any],
    seen: set[str] | Reach,
    more: Iterable[Any] = (),
) -> State:
    """Walk from a function and its named arguments, and last from `more` objects."""
    names, reach = (seen.names, seen) if isinstance(seen, Reach) else (seen, None)
    names.add("forward")  # Calling a layer reads it, from the instance if it was replaced there.
    while True:
        known, state = len(names), State(names, fn, reach, arguments)
        for name, value in arguments.items():
            _part(state, name, name)
            state.argument_parts.append(len(state.key))
            _walk(state, value, name)
        state.arguments_end = len(state.key)
        _walk(state, fn, getattr(fn, "__name__", "the function"))
        if reach is not None:
            _walk_reach(state, reach, more)
        if len(names) == known:
            return state


def _walk_reach(state: State, reach: Reach, more: Iterable[Any]) -> None:
    """Code may be found by roads that the walk does not take, such as an import."""
    for module in reach.modules():
        _walk(state, module, module.__name__)
    walked = set(map(id, state.codes))
    for key, (code, namespace) in reach.codes.items():
        if key not in walked:
            _walk_globals(state, code, namespace)
    for holder in [x for x in more if not isinstance(x, Globals | Arrays | dict)]:
        _walk(state, holder, "an object")
    if reach.reads_identities or reach.pinned:
        known = (key for key in state.seen if reach.reads_identities or key in reach.pinned)
        _part(state, tuple(known), "the identity of an object")


def _part(state: State, part: object, path: str) -> None:
    state.key.append(part)
    state.labels.append(path)


def _walk(state: State, value: Any, path: str) -> None:
    if type(value) in _ATOMS:
        state.key.append(value)
        return state.labels.append(path)
    walker, has_identity, has_extras = _rule_for(type(value))
    if walker is _walk_object and value.__class__ is not type(value):  # a proxy, to `isinstance`
        walker, has_identity, has_extras = _rule_for(value.__class__)
    if has_identity:
        if id(value) in state.seen:
            return _part(state, (State, state.seen[id(value)]), path)
        state.seen[id(value)] = len(state.objects)
        state.objects.append(value)
    walker(state, value, path)
    if has_extras:
        _walk_extras(state, value, path)


@cached_by_class
def _rule_for(kind: type) -> tuple[_Walker, bool, bool]:
    """How to walk an instance, whether its identity counts, and whether a subclass adds to it."""
    if kind in (float, bool, complex, slice) or issubclass(kind, np.generic | np.dtype):
        return _walk_scalar, False, False
    walker = next((walker for kinds, walker in _WALKERS if issubclass(kind, kinds)), _walk_object)
    has_identity = not issubclass(kind, tuple | MethodType)
    return walker, has_identity, issubclass(kind, _CONTAINERS) and kind not in _BARE


def _walk_scalar(state: State, value: object, path: str) -> None:
    _part(state, (type(value), repr(value)), path)


def _walk_array(state: State, array: Any, path: str) -> None:
    if isinstance(array, Tensor):
        if array.layout is not torch.strided or array.is_nested:
            raise _unguardable(state, path, "is not a dense tensor", "Pass .to_dense().")
        wanted = array.requires_grad and torch.is_grad_enabled()
        differentiable = wanted or (state.is_transformed and array.is_floating_point())
        is_dense = array.is_contiguous()
        overlaps = not is_dense and _overlaps(array)
        strides = None if is_dense or overlaps else array.stride()
        leaf = wanted and array.is_leaf and not state.is_transformed
        about = Described(
            tuple(array.shape),
            strides,
            array.dtype,
            array.device,
            differentiable,
            leaf,
            False,
            overlaps,
            array.requires_grad,
        )
    else:
        dtype, state.has_jax_arrays = TORCH_DTYPES[array.dtype], True
        about = Described(
            array.shape, None, dtype, torch.device("cpu"), dtype.is_floating_point, False, True
        )
    state.positions[id(array)] = len(state.arrays)
    state.arrays.append(array)
    state.described.append(about)
    state.paths.append(path)
    state.array_parts.append(len(state.key))
    _part(state, (type(array) if isinstance(array, Tensor) else None, about), path)
    if type(array) in (Tensor, torch.nn.Parameter) and (vars(array) or state.reach is not None):
        _walk_added(state, array, path)


def _overlaps(tensor: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _walk_numpy(state: State, array: np.ndarray, path: str) -> None:
    if array.dtype == object:
        return _walk_items(state, (array.shape, *array.flat), path)
    _part(state, (type(array), _layout(array), array.tobytes()), path)
    # Arrays on one memory see each other's writes.
    owner = id(array if array.base is None else array.base)
    number, first = state.owners.setdefault(owner, (len(state.owners), array))
    if first is not array:
        _part(state, (number, array.ctypes.data - first.ctypes.data), path)


def _walk_items(state: State, items: Any, path: str, keys: Any = None) -> None:
    kind = type(items)
    items = items if kind is tuple or kind is list else items_of(items)
    kinds = set(map(type, items))
    if kinds <= _ATOMS:
        return _part(state, (kind, *items), path)
    # A table of thousands of small arrays or lists is compared without a Python call for each.
    if len(items) > 64 and kinds <= {np.ndarray, np.matrix} and items[0].dtype != object:
        data = b"".join(map(np.ndarray.tobytes, items))
        state.objects.append(Arrays(items))
        each: list[list[Any]] = [[*map(type, items)], [*map(_layout, items)]]
        # A key is hashed and compared, so what all items share is given once.
        shared = (tuple(x[:1] if x.count(x[0]) == len(x) else x) for x in each)
        return _part(state, (kind, len(items), *shared, data), path)
    if len(items) > 64 and kinds == {list} and {*map(type, itertools.chain(*items))} <= _ATOMS:
        places = dict(zip(map(id, items), itertools.count(len(state.objects))))
        if len(places) == len(items) and state.seen.keys().isdisjoint(places):
            state.seen.update(places)
            state.objects += items
            return _part(state, (kind, list, *map(tuple, items)), path)
    _part(state, (kind, len(items)), path)
    for key, item in zip(range(len(items)) if keys is None else keys, items, strict=True):
        _walk(state, item, path if len(items) > 64 else f"{path}[{key!r}]")


def _walk_dict(state: State, mapping: dict[Any, Any], path: str) -> None:
    entries = mapping if type(mapping) is dict else entries_of(mapping)
    keys = tuple(entries)
    # Pickled, because 1, 1.0 and True are equal keys. An object is found by its identity.
    if len(keys) > 64 and not any(kind.__hash__ in _BY_IDENTITY for kind in {*map(type, keys)}):
        _part(state, (type(mapping), _pickled(state, keys, path)), path)
    else:
        _walk_items(state, (type(mapping), *keys), path)
    _walk_items(state, list(entries.values()), path, keys)
    if isinstance(mapping, collections.defaultdict):
        _walk(state, mapping.default_factory, path)


def _walk_named(state: State, namespace: Any, names: Iterable[str], prefix: str) -> None:
    for name in names:
        state.key.append(name)
        state.labels.append(path := prefix + name)
        _walk(state, namespace[name], path)


def _named(state: State, namespace: Any, inherited: frozenset[str] = frozenset()) -> list[str]:
    names, everything = state.names, not REFLECTION.isdisjoint(state.names)
    return sorted(
        [n for n in namespace if n in names or ((everything or n in inherited) and n[:2] != "__")]
    )


def _walk_attributes(state: State, value: Any, path: str) -> None:
    kind: type = type(value)
    _walk(state, kind, path)
    slots = {name: getattr(value, name, ...) for name in slots_of(kind)}
    for attributes in (getattr(value, "__dict__", {}), slots):
        _walk_named(state, attributes, _named(state, attributes, inherited_names(kind)), f"{path}.")


def _walk_extras(state: State, container: Any, path: str) -> None:
    """What a subclass adds to a built-in container."""
    if hasattr(container, "__dict__"):
        state.objects.append(vars(container))
    _walk_attributes(state, container, path)


def _walk_added(state: State, holder: Any, path: str) -> None:
    """The attributes that someone has set on a function or a tensor."""
    attributes = vars(holder)
    state.objects.append(attributes)  # so that a change to one is undone, and repeated
    if attributes:
        _walk_named(state, attributes, _named(state, attributes), f"{path}.")


def _walk_function(state: State, fn: FunctionType, path: str) -> None:
    ours = not is_library(fn.__globals__.get("__name__"))
    _part(state, fn.__code__, path)
    if fn in _COPIERS:
        state.names.add("vars")
    if ours and state.reach is not None and id(fn.__code__) not in state.reach.codes:
        return _walk_added(state, fn, path)
    if ours:
        _walk_globals(state, fn.__code__, fn.__globals__)
        _walk(state, (fn.__defaults__, *(fn.__kwdefaults__ or {}).values()), f"{path}'s defaults")
        _walk_added(state, fn, path)
    # A library's wrapper, such as `torch.no_grad()`, may hold a function of the user's.
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        if ours or isinstance(cell_value(cell), FunctionType):
            _walk(state, cell, name)


def _walk_globals(state: State, code: CodeType, namespace: dict[str, Any]) -> None:
    state.codes.append(code)
    attributes, globals_ = names_in(code)
    state.names |= attributes
    if globals_:
        state.objects.append(Globals(namespace, globals_))
        _walk_named(state, namespace, [n for n in globals_ if n in namespace], "")


def _members(state: State, namespace: Mapping[str, Any]) -> list[str]:
    """Those of a module or a class that the code names, or may ask for by a computed name."""
    is_open = state.reach is not None and not REFLECTION.isdisjoint(state.names)
    names = state.names
    return [
        name
        for name, member in namespace.items()
        if (name in names or (is_open and type(member) in _DATA)) and name[:2] != "__"
    ]


def _walk_module(state: State, module: ModuleType, path: str) -> None:
    _part(state, module, path)
    if module in _COPIERS or (module is dataclasses and "replace" in state.names):
        state.names.add("vars")
    if not is_library(module.__name__):
        _walk_named(state, vars(module), _members(state, vars(module)), f"{path}.")


def _walk_class(state: State, cls: type, path: str) -> None:
    _part(state, cls, path)
    for base in cls.__mro__:
        if not is_library(base.__module__):
            members = vars(base)
            special = [
                n for n, m in members.items() if isinstance(m, FunctionType) and n[:2] == "__"
            ]
            plain = _members(state, members)
            if (reach := state.reach) is not None:
                plain += [
                    n
                    for n, m in members.items()
                    if isinstance(m, _METHODS) and n not in plain and _has_run(reach, m)
                ]
            # A constructor runs only if the code names the class, and most names are its own.
            is_made = base.__name__ in state.names or state.reach is not None
            special = [n for n in special if n != ANNOTATES and (n != "__init__" or is_made)]
            special += [n for n in ("__new__",) if n in members and n in state.names]
            _walk_named(state, members, special + plain, f"{base.__name__}.")


def _has_run(reach: Reach, member: Any) -> bool:
    """A library may call a method that the user never names, as autograd calls `backward`."""
    fn = inspect.unwrap(member) if hasattr(member, "__wrapped__") else member
    return id(getattr(fn, "__code__", None)) in reach.codes


def _walk_wrapper(state: State, wrapper: Any, path: str) -> None:
    parts = ("func", "args", "keywords", "fget", "fset", "__func__")
    _walk_items(state, tuple(getattr(wrapper, part, None) for part in parts), path)


def _walk_layer(state: State, layer: torch.nn.Module, path: str) -> None:
    kind: Any = type(layer)
    attributes = vars(layer)
    _walk(state, kind, path)
    # Torch's own layers read settings that the user's code never names.
    forward = getattr(kind, "forward", None)  # A scripted layer's class has none.
    given = is_library(getattr(forward, "__module__", "torch"))
    is_hooked = has_hooks(layer)
    if is_hooked and (state.reach is not None or WITH_HOOKS in state.names):
        if has_global_hooks():
            raise _unguardable(state, path, "is under a global hook", "Remove the hook.")
        hooks = tuple(tuple(attributes[part].values()) for part in LAYER_HOOKS)
        _walk(state, hooks, f"{path}'s hooks")
        given = True
    if "parametrizations" in attributes[LAYER_PARTS[-1]]:
        _walk_parametrized(state, layer)
        given = True
    settings = [n for n in attributes if n not in _MODULE_MACHINERY]
    inherited = inherited_names(kind)
    read = settings if given else _named(state, settings, inherited)
    _walk_named(state, attributes, read, f"{path}.")
    lists_all = given or not (_LISTINGS.isdisjoint(state.names) and _LISTINGS.isdisjoint(inherited))
    for part in LAYER_PARTS:
        members = attributes[part]
        state.objects.append(members)
        read = members if lists_all or not members else _named(state, members, inherited)
        _walk_named(state, members, read, f"{path}.")
    _part(state, is_hooked, f"{path}'s hooks")
    _walk(state, forward, f"{path}.forward")  # The user may have put it on torch's class.


def _walk_parametrized(state: State, layer: torch.nn.Module) -> None:
    """Under `parametrize.cached()`, torch keeps its weight in a global, by the layer's `id`."""
    namespace, names = PARAMETRIZATION_CACHE
    state.objects.append(Globals(namespace, names))
    _walk_named(state, namespace, names, "parametrize.")
    _part(state, namespace[names[0]] and id(layer), "parametrize.cached()")


def has_hooks(layer: torch.nn.Module) -> bool:
    return any(map(vars(layer).get, LAYER_HOOKS)) or has_global_hooks()


def _walk_object(state: State, value: Any, path: str) -> None:
    kind: type = type(value)
    if wraps_function(value):
        _walk(state, value.py_func, path)
        if kind.__module__.startswith("loopgrad"):
            _walk_added(state, value, path)
    elif state.reach is not None and _walk_by_own_rule(state, value, path):
        return
    elif isinstance(value, Iterator):
        raise _unguardable(state, path, "is an iterator, which a call uses up", "Pass a list.")
    elif is_extension(kind) and not callable(value):
        _part(state, _pickled(state, value, path), path)
    elif kind is SimpleNamespace or not is_library(kind.__module__):
        if show := built_in_repr(kind):
            _part(state, show(value), path)
        _walk_attributes(state, value, path)
    elif isinstance(value, enum.Enum) or (callable(value) and type(value).__hash__ is not None):
        _part(state, value, path)
        if kind in (operator.attrgetter, operator.methodcaller):
            state.names.add(kind.__name__)
        behind = getattr(value, "__wrapped__", None), getattr(value, "__self__", None)
        if kind.__module__ in ("builtins", "functools") and not isinstance(behind[1], ModuleType):
            _walk(state, behind, path)  # as for `table.get`, or a cached function
    else:
        _part(state, _pickled(state, value, path), path)


def _walk_by_own_rule(state: State, value: Any, path: str) -> bool:
    """Walk an object whose use a `Watch` keeps in bounds, or say that this is none."""
    kind: type = type(value)
    module = kind.__module__
    if is_cache(value):
        _part(state, value, path)
        _walk_items(state, changeable_answers(value), f"what {path} has cached")
    elif isinstance(value, logging.Logger):  # What it would log is asked of it directly.
        _part(state, value, path)
        added = (vars(base).get(name) for base in kind.__mro__ for name in state.names)
        _walk_items(state, sorted(filter(is_cache, added), key=id), path)
    elif isinstance(value, torch.Generator) or module == LOCKS or _is_output(value):
        _part(state, value, path)
    elif module.startswith(_UNWATCHED) or is_extension(kind):
        cause = f"is a {kind.__name__}, whose calls cannot be followed"
        raise _unguardable(state, path, cause, "Use it outside the loop.")
    elif module.startswith(_IN_PYTHON) and hasattr(value, "__dict__"):
        _part(state, kind, path)
        _walk_named(state, vars(value), list(vars(value)), f"{path}.")
    else:
        return False
    return True


def _is_output(value: Any) -> bool:
    """As a logger's stream. A recording is stopped before it writes to one."""
    return isinstance(value, io.IOBase) and (value.closed or not value.readable())


def _current(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ...


class _Pickler(pickle.Pickler):
    """It also lists the containers inside an object, so that a change to one can be undone."""

    def __init__(self, file: io.BytesIO, state: State) -> None:
        super().__init__(file)
        self._objects = state.objects

    def persistent_id(self, part: Any) -> None:
        if isinstance(part, (dict, np.ndarray, *SEQUENCES)):
            self._objects.append(part)


def _pickled(state: State, value: Any, path: str) -> bytes:
    file = io.BytesIO()
    try:
        # A dict's keys hold no containers, and may be too many for a Python call on each.
        (pickle.Pickler(file) if type(value) is tuple else _Pickler(file, state)).dump(value)
        return file.getvalue()
    except Exception:
        cause = f"is a {type(value).__name__}, whose changes cannot be seen"
        raise _unguardable(state, path, cause, "Use it outside the loop.") from None


def _unguardable(state: State, path: str, cause: str, cure: str) -> Exception:
    uses = (
        Site(code, i.offset)
        for name in reversed(re.findall(r"\w+", path))
        for code in state.codes
        for i in dis.get_instructions(code)
        if i.argval == name
    )
    return refusal(f"`{path}` {cause}", next(uses, None) or start_of(state.fn), cure)


_WALKERS: list[tuple[Any, _Walker]] = [
    ((Tensor, jax.Array, jax.core.Tracer), _walk_array),
    (FunctionType, _walk_function),
    (MethodType, lambda state, x, path: _walk_items(state, (x.__func__, x.__self__), path)),
    (ModuleType, _walk_module),
    (np.ndarray, _walk_numpy),
    ((tuple, list), _walk_items),
    (
        collections.deque,
        lambda state, items, path: _walk_items(state, (items.maxlen, *items_of(items)), path),
    ),
    ((dict, MappingProxyType), _walk_dict),
    (CellType, lambda state, cell, path: _walk(state, cell_value(cell), path)),
    (torch.nn.Module, _walk_layer),
    (type, _walk_class),
    (threading.local, _walk_attributes),
    (ContextVar, lambda state, variable, path: _walk(state, _current(variable), path)),
    ((set, frozenset), lambda state, items, path: _walk_items(state, items, path)),
    (
        (functools.partial, functools.cached_property, property, staticmethod, classmethod),
        _walk_wrapper,
    ),
]
