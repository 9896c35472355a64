"""Where a library's function is from, and which parts of the libraries are known to be harmless."""

from types import FunctionType, MethodType

from loopgrad.interop.python_internals import PRIVATE_PURE

PURE = PRIVATE_PURE | {
    "builtins", "math", "cmath", "itertools", "functools", "operator", "collections", "bisect",
    "heapq", "typing", "enum", "copy", "contextlib", "dataclasses", "types", "statistics",
    "fractions", "numpy", "scipy", "array", "abc",
}  # fmt: skip
_IMPURE = frozenset((
    "open", "print", "input", "exec", "eval", "breakpoint", "globals", "locals", "id", "__import__",
    "load", "save", "savez", "savez_compressed", "savetxt", "loadtxt", "genfromtxt", "fromfile",
    "tofile", "dump", "memmap", "seed", "rvs", "samples", "seterr", "set_printoptions", "help",
    "redirect_stdout", "redirect_stderr", "chdir", "methodcaller", "frompyfunc", "hash",
))  # fmt: skip
_IN_PYTHON = (FunctionType, staticmethod, classmethod)  # overrides that `super()` has gone past


def module_of(fn: object, owner: object) -> str:
    """Where a function, or a method of `owner`, is from."""
    if isinstance(fn, MethodType | FunctionType):
        return fn.__module__ or "builtins"
    if isinstance(vars(type(fn)).get("__call__"), FunctionType) and not isinstance(fn, type):
        return type(fn).__module__  # A wrapper may have copied the `__module__` of what it wraps.
    if owner is None:
        home = getattr(fn, "__objclass__", fn)
        return getattr(home, "__module__", None) or type(fn).__module__
    kind = owner if isinstance(owner, type) else type(owner)
    members = ((base, vars(base).get(getattr(fn, "__name__", ""))) for base in kind.__mro__)
    in_c = (base for base, member in members if member and not isinstance(member, _IN_PYTHON))
    return next(in_c, kind).__module__


def is_pure(module: str, name: str) -> bool:
    """Whether a function gives the same result each time, and changes only what it is handed."""
    is_listed = module.partition(".")[0] in PURE and name not in _IMPURE
    return is_listed and ".random" not in module and not module.startswith("scipy.io")
