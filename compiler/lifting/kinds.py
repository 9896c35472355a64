"""Guess from its syntax alone what kind of work a statement does.

A guess decides only how much is compiled with a loop, and never what the code means.
"""

import ast
import builtins
from collections.abc import Iterator, Sequence

from loopgrad.compiler.lifting.variables import COMPREHENSIONS, changed, own_nodes, root_of, writes
from loopgrad.compiler.lowering.rules import RULES

JOINS = frozenset(("stack", "cat", "concat", "concatenate", "hstack", "vstack", "tensor", "sum"))
# They take a tensor's values to Python, where the guards would compare them on each call.
LEAVING = frozenset(("item", "tolist", "numpy"))

_MAKERS = frozenset((
    *(form.format(fill) for fill in ("zeros", "ones", "empty", "full")
      for form in ("{}", "{}_like", "new_{}")),
    "arange", "linspace", "eye", "tensor", "as_tensor", "new_tensor", "from_numpy", "clone",
    "fill_", "zero_", "FloatTensor", "LongTensor",
))  # fmt: skip
_QUESTIONS = frozenset(("size", "dim", "numel", "len", "device", "finfo", "isinstance"))
_VIEWS = frozenset((
    "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t",
    "movedim", "expand", "expand_as", "contiguous", "unbind", "chunk", "split", "detach",
))  # fmt: skip
_LIGHT = frozenset((
    *(name for name, rule in RULES.items() if rule.promotes), *_MAKERS, *_QUESTIONS, *JOINS,
    *LEAVING, *_VIEWS, "flip", "repeat", "to", "type", "type_as", "cpu",
    "float", "double", "half", "long",
    "int", "bool", "where", "masked_fill", "square", "mean", "max", "min", "amax", "amin",
    "logsumexp", "pad", "einsum", "append", "reverse", "range", "list",
    "tuple", "dict", "set", "zip", "enumerate", "reversed", "sorted", "iter", "divmod", "slice",
))  # fmt: skip
_PURE_MODULES = "np", "numpy", "math", "itertools"
_LOOPING = frozenset(("map", "starmap", "reduce", "accumulate"))
_CONSUMING = frozenset(("list", "tuple", "sum"))
_CONTAINERS = frozenset(("list", "dict", "set", "deque", "defaultdict", "OrderedDict"))
_ITERATORS = frozenset(("iter", "zip", "enumerate", "reversed", "map"))


def called(node: ast.AST) -> str | None:
    """The last name of what a call calls."""
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def is_light_call(call: ast.Call) -> bool:
    """Whether it only makes, views or joins tensors, or does arithmetic."""
    name, owner = called(call) or "", getattr(call.func, "value", None)
    if owner is not None and root_of(owner) in _PURE_MODULES:
        return "random" not in ast.unparse(call.func) and name not in ("load", "save", "loadtxt")
    is_method = isinstance(owner, ast.Name) and owner.id == "self"
    return not is_method and (name in _LIGHT or name.startswith("is_"))


def may_lead_to_loop(call: ast.Call) -> bool:
    """False for a call of a built-in, or of a function in one of the modules that everyone uses."""
    if isinstance(call.func, ast.Name):
        return not hasattr(builtins, call.func.id)
    return root_of(call.func) not in ("torch", *_PURE_MODULES) or "checkpoint" in (
        called(call) or ""
    )


def uses_up(call: ast.Call) -> bool:
    """Whether a generator that is its first argument has run to its end when it returns."""
    return bool(call.args) and called(call) in (
        *_CONSUMING,
        *_CONTAINERS,
        *JOINS,
        "all",
        "any",
        "max",
        "min",
        "sorted",
        "join",
        "extend",
    )


def is_light(x: ast.AST) -> bool:
    """Whether a statement or a test has only light calls, and sets only variables and items."""
    if isinstance(x, ast.FunctionDef):
        return not x.decorator_list
    kinds = ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Assert, ast.Return, ast.Expr, ast.If
    for node in own_nodes(x):
        if isinstance(node, ast.stmt) and not isinstance(node, kinds):
            return False
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            return False
        if isinstance(node, ast.Call) and not is_light_call(node):
            return False
    return True


def computes(x: ast.stmt) -> bool:
    """Whether a light statement may give a tensor that has a gradient."""
    names = {called(node) for node in own_nodes(x)} - {None}
    return bool(names - _QUESTIONS - _MAKERS - {"int", "range", "list", "tuple", "max", "min"})


def is_loop(x: ast.stmt) -> bool:
    """A `for`, a `while`, or a statement that loops by a comprehension, `map` or a generator."""
    if isinstance(x, ast.For | ast.While):
        return True
    if not isinstance(x, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return | ast.Expr):
        return False
    return any(map(_loops, own_nodes(x)))


def _loops(node: ast.AST) -> bool:
    if isinstance(node, COMPREHENSIONS):
        parts = node.value if isinstance(node, ast.DictComp) else node.elt
        return any(isinstance(x, ast.Call | ast.BinOp | ast.Subscript) for x in ast.walk(parts))
    if isinstance(node, ast.Call) and called(node) in _CONSUMING and node.args:
        source = getattr(node.args[0], "func", None)
        is_own = isinstance(source, ast.Attribute) and getattr(source.value, "id", "") == "self"
        return is_own or (isinstance(source, ast.Name) and not hasattr(builtins, source.id))
    return called(node) in _LOOPING


def joined_call(x: ast.stmt, later: Sequence[ast.stmt]) -> ast.Call | None:
    """The `f(...)` of `torch.stack(f(...))`, or of `ys = f(...)` before a `torch.stack(ys)`."""
    if not isinstance(x, ast.Assign | ast.Return):
        return None
    found = [*_joined(x)]
    names = {y.id for y in _joined(*later) if isinstance(y, ast.Name)}
    found += [x.value] if isinstance(x, ast.Assign) and names & writes(x) else []
    calls = (y for y in found if isinstance(y, ast.Call))
    return next((y for y in calls if may_lead_to_loop(y) and not is_light_call(y)), None)


def _joined(*block: ast.stmt) -> Iterator[ast.expr]:
    calls = (x for x in own_nodes(*block) if isinstance(x, ast.Call) and x.args)
    return (x.args[0] for x in calls if called(x) in ("stack", "cat"))


def returns_filled_list(body: Sequence[ast.stmt]) -> bool:
    """Whether a function gives back a list that its loop appends to."""
    nodes = [*own_nodes(*body)]
    made = writes(*(x for x in nodes if isinstance(x, ast.stmt) and makes_container(x)))
    filled = made & changed(*(x for x in nodes if isinstance(x, ast.For | ast.While)))
    results = (x.value for x in nodes if isinstance(x, ast.Return))
    parts = (y for x in results for y in getattr(x, "elts", [x]))
    return any(isinstance(x, ast.Name) and x.id in filled for x in parts)


def holds_loop(x: ast.stmt) -> bool:
    return any(isinstance(node, ast.stmt) and is_loop(node) for node in own_nodes(x))


def makes_container(x: ast.stmt) -> bool:
    """Whether it binds a list, a dict or a NumPy array."""
    kinds = ast.List, ast.Dict, ast.Set, *COMPREHENSIONS
    values = [getattr(x, "value", None)] if isinstance(x, ast.Assign | ast.AnnAssign) else []
    for value in values:
        values += value.elts if isinstance(value, ast.Tuple) else []
        values += [value.left, value.right] if isinstance(value, ast.BinOp) else []
        is_numpys = isinstance(value, ast.Call) and root_of(value.func) in ("np", "numpy")
        if isinstance(value, kinds) or is_numpys or (value and called(value) in _CONTAINERS):
            return True
    return False


def makes_function(x: ast.stmt) -> bool:
    """Whether it binds a function or an iterator, which cannot pass into or out of a region."""
    value = getattr(x, "value", x)
    is_lazy = isinstance(value, ast.FunctionDef | ast.Lambda | ast.GeneratorExp)
    return is_lazy or (isinstance(x, ast.Assign) and called(value) in _ITERATORS)


def viewed(x: ast.stmt) -> frozenset[str]:
    """The variables of which an assignment may bind a view, as `y = x.view(-1)[1:]` does of `x`."""
    value, names = getattr(x, "value", None), set[str]()
    for part in getattr(value, "elts", [value]) if isinstance(x, ast.Assign) else ():
        while isinstance(part, ast.Subscript | ast.Attribute) or called(part) in _VIEWS:
            part = part.func if isinstance(part, ast.Call) else part.value
        names |= {part.id} if isinstance(part, ast.Name) else set()
    return frozenset(names)


def leaves_torch(x: ast.stmt) -> bool:
    return isinstance(x, ast.Assign) and any(called(node) in LEAVING for node in own_nodes(x))
