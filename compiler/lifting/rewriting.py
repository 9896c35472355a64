"""Compile a function again, so that it follows calls and asks before each region how to run it.

With `run` for the `following.Run` of the call, a region `for ...: y = f(x)` becomes:

    with run.enter(home, 0, locals()) as entry:
        if entry.is_done:
            (y,) = entry.result()
        elif entry.descends:
            for ...: y = run.callee(f)(x)  # with the regions inside it rewritten likewise
        else:
            for ...: y = f(x)

So whatever is not compiled runs in the function's own frame, at its own lines.
"""

import ast
import copy
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from loopgrad.compiler.lifting import kinds
from loopgrad.compiler.lifting import variables as v
from loopgrad.compiler.lifting.outlining import Region
from loopgrad.compiler.lifting.regions import Block, spans
from loopgrad.compiler.lifting.sinking import sunk
from loopgrad.compiler.lifting.variables import Live
from loopgrad.compiler.source import Definition, definition_of, recompiled

RUN, HOME = "_loopgrad_run", "_loopgrad_home"  # the cells that the new code needs

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SITE = f"""
with {RUN}.enter({HOME}, {{number}}, {RUN}.locals()) as {{entry}}:
    if {{entry}}.is_done:
        pass
    elif {{entry}}.descends:
        pass
    else:
        pass
"""


class Rewritten(NamedTuple):
    code: CodeType
    regions: list[Region]


def rewritten(fn: FunctionType, lifts: bool) -> Rewritten | None:
    """None if it has no source, or must keep its own code. Unless it `lifts`, it has no regions."""
    code = fn.__code__
    if code.co_flags & _SUSPENDS or (home := definition_of(fn)) is None:
        return None
    if any(map(_sees_variables, v.own_nodes(*home.body))):
        return None
    try:
        rewriter = _Rewriter(home, code)
        definition = Definition(rewriter.function(lifts), home.owner)
        return Rewritten(recompiled(definition, code, (RUN, HOME)), rewriter.regions)
    except (SyntaxError, RecursionError):  # Its blocks or its expressions nest too deeply.
        return None


def _sees_variables(x: ast.AST) -> bool:
    if not (isinstance(x, ast.Call) and isinstance(x.func, ast.Name)):
        return False
    return x.func.id in ("eval", "exec") or (x.func.id in ("locals", "vars", "dir") and not x.args)


class _Entangled(Exception):
    """A region shares a variable with a closure outside it, so the whole body has to be one."""


class _Where(NamedTuple):
    """What lies around a block."""

    live: Live = Live()
    is_body: bool = False
    is_in_try: bool = False
    is_in_loop: bool = False

    def inside(self, x: ast.stmt) -> "_Where":
        is_in_try = self.is_in_try or isinstance(x, ast.Try | ast.TryStar)
        is_in_loop = self.is_in_loop or isinstance(x, ast.For | ast.While)
        return _Where(self.live.inside(x), False, is_in_try, is_in_loop)


class _Rewriter:
    def __init__(self, home: Definition, code: CodeType) -> None:
        self._home, self._code = home, code
        self._body = [_WithoutDeclarations().visit(x) for x in copy.deepcopy(home.body)]
        self._parameters = [*code.co_varnames[: len([*_arguments(home.node)])]]
        self._shared = v.declared(*home.body)
        self._variables = v.writes(*self._body) - self._shared | {*self._parameters}
        nodes = [*v.own_nodes(*self._body)]
        self._simple = [x for x in nodes if isinstance(x, ast.Assign | ast.AugAssign | ast.Expr)]
        used_up = {x.args[0] for x in nodes if isinstance(x, ast.Call) and kinds.uses_up(x)}
        lazy = (x for x in nodes if isinstance(x, (*v.SCOPES, ast.GeneratorExp)))
        self._closures: list[Any] = [
            x for x in lazy if not (x in used_up and type(x) is ast.GeneratorExp)
        ]
        self.regions: list[Region] = []

    def function(self, lifts: bool) -> ast.FunctionDef:
        old, where = self._home.node, _Where(is_body=True)
        followed = [*map(_followed, self._body)]
        try:
            if lifts and self._is_recursive():
                raise _Entangled
            body = self._block(self._body, where) if lifts else followed
        except _Entangled:
            self.regions.clear()
            body = [self._site(self._body, where, followed, True, is_entangled=True)]
        node: Any = ast.parse(f"def {getattr(old, 'name', '_')}(): pass").body[0]
        node.args, node.body = old.args, [*v.declarations(*self._home.body), *body]
        ast.copy_location(node, old).lineno = self._code.co_firstlineno
        return node

    def _is_recursive(self) -> bool:
        name, calls = self._code.co_name, v.own_nodes(*self._body)
        own = name, *(f"{first}.{name}" for first in self._parameters[:1])
        return any(
            kinds.called(x) == name and ast.unparse(x.func) in own
            for x in calls
            if isinstance(x, ast.Call)
        )

    def _block(self, block: Block, where: _Where, is_narrow: bool = False) -> Block:
        captured = v.reads(*self._closures) | self._shared
        block = [*block] if where.is_in_try else sunk(block, captured)
        found = {x.start: x.stop for x in spans(block, where.live, where.is_body, is_narrow)}
        self._variables |= v.writes(*block) - self._shared  # A split statement has added one.
        new, i = [], 0
        while i < len(block):
            stop = found.get(i, i + 1)
            part, is_last = block[i:stop], where.is_body and stop == len(block)
            here = where._replace(live=where.live.before(block[stop:]), is_body=is_last)
            if i in found:
                self._check_unshared(part, here)
                is_whole = is_last and len(found) == 1 and all(map(kinds.is_light, block[:i]))
                new.append(self._site(part, here, self._descended(part, here, is_narrow), is_whole))
            else:
                new.append(self._statement(block[i], here))
            i = stop
        return new

    def _descended(self, part: Block, where: _Where, was_narrow: bool) -> Block:
        """A region that is refused may hold others: narrower ones, or else its inner loops."""
        if not was_narrow and not all(kinds.is_light(x) or kinds.is_loop(x) for x in part):
            return self._block(part, where, is_narrow=True)
        lives = (where.live.before(part[i + 1 :]) for i in range(len(part)))
        return [
            self._statement(x, where._replace(live=live))
            for x, live in zip(part, lives, strict=True)
        ]

    def _statement(self, x: ast.stmt, where: _Where) -> ast.stmt:
        """With its calls followed, and the regions in its blocks lifted."""
        if isinstance(x, v.SCOPES):
            return _followed(x)
        inside = where.inside(x)

        def rewrite(node: Any) -> Any:
            if isinstance(node, list):
                is_block = bool(node) and isinstance(node[0], ast.stmt)
                return self._block(node, inside) if is_block else [*map(rewrite, node)]
            if not isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case):
                return _followed(node) if isinstance(node, ast.AST) else node
            node = copy.copy(node)
            for name, part in ast.iter_fields(node):
                setattr(node, name, rewrite(part))
            return node

        return rewrite(x)

    def _check_unshared(self, part: Block, where: _Where) -> None:
        inside, end = {*v.own_nodes(*part)}, max(x.end_lineno or 0 for x in part)
        for closure in self._closures:
            if closure not in inside and (closure.lineno <= end or where.is_in_loop):
                sets = {
                    name
                    for x in ast.walk(closure)
                    if isinstance(x, ast.Nonlocal)
                    for name in x.names
                }
                if v.reads(closure) & v.writes(*part) & self._variables or sets & v.mentions(*part):
                    raise _Entangled

    def _site(
        self,
        part: Block,
        where: _Where,
        descended: Block,
        is_whole: bool,
        is_entangled: bool = False,
    ) -> ast.stmt:
        is_tail = where.is_body or isinstance(part[-1], ast.Return)
        live = v.NOTHING if is_tail else where.live.after | where.live.always
        outputs = (v.writes(*part) - self._shared) & live
        inputs = sorted(Live(outputs).before(part).after & self._variables, key=self._order)
        if "super" in v.reads(*part):  # It finds `self` as the first argument.
            inputs = [*dict.fromkeys((*self._parameters[:1], *inputs))]
        given_back = None if is_tail else tuple(sorted(outputs))
        end = 0 if where.is_in_loop else max(x.end_lineno or 0 for x in part)
        written = (v.changed(x) for x in self._simple if x.lineno > end and not is_tail)
        region = Region(
            statements=part,
            inputs=tuple(inputs),
            outputs=given_back,
            home=self._home,
            like=self._code,
            is_in_try=where.is_in_try,
            is_written_after=any(names & {*inputs, *outputs} for names in written),
            is_whole=is_whole,
            is_entangled=is_entangled,
        )
        self.regions.append(region)
        entry = f"_loopgrad_entry{len(self.regions)}"
        site: Any = ast.parse(_SITE.format(number=len(self.regions) - 1, entry=entry)).body[0]
        result: Any = ast.parse(f"{entry}.result()", mode="eval").body
        targets = ast.Tuple([ast.Name(name, ast.Store()) for name in given_back or ()], ast.Store())
        choice = site.body[0]
        choice.body = [ast.Return(result) if is_tail else ast.Assign([targets], result)]
        for name in region.doubtful:
            choice.body += ast.parse(f"if {name} is {RUN}.unbound: del {name}").body
        loop = next(filter(kinds.holds_loop, part), part[0])
        for node in ast.walk(site):
            ast.copy_location(node, loop).end_lineno = loop.lineno  # type: ignore[attr-defined]
            node.end_col_offset = loop.col_offset  # type: ignore[attr-defined]
        choice.orelse[0].body, choice.orelse[0].orelse = descended, part
        return site

    def _order(self, name: str) -> tuple[int, str]:
        """The function's own parameters come first, as they do there."""
        return [*self._parameters, name].index(name), name


def _arguments(node: ast.FunctionDef | ast.Lambda) -> Iterator[ast.arg]:
    return (x for x in ast.iter_child_nodes(node.args) if isinstance(x, ast.arg))


class _WithoutDeclarations(ast.NodeTransformer):
    """`global` and `nonlocal` go to the top, since a region's statements stand there twice."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, v.SCOPES) else self.generic_visit(node)


class _Follower(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, v.SCOPES):  # It is rewritten when it is called.
            return node
        self.generic_visit(node)
        if isinstance(node, ast.Call) and kinds.may_lead_to_loop(node):
            callee = ast.Attribute(ast.Name(RUN, ast.Load()), "callee", ast.Load())
            node.func = ast.copy_location(ast.Call(callee, [node.func], []), node.func)
        return node


def _followed(node: Any) -> Any:
    return _Follower().visit(copy.deepcopy(node))
