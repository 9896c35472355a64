"""Choose the *regions* of a block: the runs of statements that are compiled, each around a loop.

A region takes in the statements that make the loop's buffers and join its lists. So here it has the
three lines in the middle, once `torch.stack(states)` has been given a statement of its own:

    x = self.embed(x)
    states, h = [], x.new_zeros(8)
    for row in x: ...
    return self.head(torch.stack(states))
"""

import ast
import copy
from collections.abc import Iterator, Sequence

from loopgrad.compiler.lifting import kinds
from loopgrad.compiler.lifting import variables as v
from loopgrad.compiler.lifting.variables import Live

Block = list[ast.stmt]


def spans(block: Block, live: Live, is_body: bool, is_narrow: bool) -> Iterator[range]:
    """The positions of each region. The block may be changed, in ways that keep its meaning.

    `is_body` says that the function ends with it. A region that `is_narrow` takes in only light
    statements, even if a list then has to pass out of it.
    """
    done = i = 0
    while i < len(block):
        if not _is_seed(block, done, i, is_narrow):
            i += 1
            continue
        start = _start(block, done, i, live, is_narrow)
        stop = _stop(block, start, i, is_narrow)
        if _returns(block[start : stop - 1]) or (
            _returns(block[start:stop]) and not isinstance(block[stop - 1], ast.Return)
        ):
            stop = len(block) if is_body or isinstance(block[-1], ast.Return) else i
        if stop > i and not _jumps_out(block[start:stop]):
            yield range(start, stop)
            done = stop
        i = max(done, i + 1)


def _is_seed(block: Block, floor: int, i: int, is_narrow: bool) -> bool:
    """Whether a region starts from this statement.

    One does from a loop, from an `if` or a `with` around one that returns or fills an outer list,
    and from a call whose result is stacked, since a helper's loop may have filled that list.
    """
    x = block[i]
    if kinds.is_loop(x):
        return True
    if is_narrow or not isinstance(x, ast.If | ast.With):
        return not is_narrow and kinds.joined_call(x, block[i + 1 :]) is not None
    loops = [y for y in v.own_nodes(x) if isinstance(y, ast.For | ast.While)]
    passes_list = _lists_of([x]) & v.changed(*loops) & v.reads(*block[i + 1 :])
    return bool(passes_list) or _returns(loops) or _first_needed(block, floor, i, loops) < i


def _first_needed(block: Block, floor: int, i: int, loops: Sequence[ast.stmt]) -> int:
    """The earliest statement whose results could not be passed into these loops as they are."""
    read, changed, first = v.reads(*loops), v.changed(*loops), i
    for j in reversed(range(floor, i)):
        x, made = block[j], v.writes(block[j])
        bases = kinds.viewed(x) - made & read
        is_lazy = kinds.makes_function(x) and not isinstance(x, ast.FunctionDef)
        is_overlap = bool(bases and (bases | made) & changed)
        if made & read and (kinds.leaves_torch(x) or is_lazy or is_overlap):
            first = j
        if made & changed and kinds.makes_container(x):
            first = j
        read, changed = read - made, changed - made
    return first


def _start(block: Block, floor: int, seed: int, live: Live, is_narrow: bool) -> int:
    """A light statement stays out if it computes what later code reads too."""
    start = seed if is_narrow else _first_needed(block, floor, seed, block[seed : seed + 1])
    later = live.before(block[seed + 1 :]).after - v.writes(block[seed]) - v.changed(block[seed])
    while start > floor and kinds.is_light(x := block[start - 1]):
        is_shared = v.writes(x) & (later | live.always)
        if _returns([x]) or (is_shared and (kinds.computes(x) or kinds.makes_function(x))):
            break
        start -= 1
    return start


def _stop(block: Block, start: int, seed: int, is_narrow: bool) -> int:
    stop = seed + 1
    while stop < len(block) and not isinstance(block[stop - 1], ast.Return):
        region, x = block[start:stop], block[stop]
        lists = v.NOTHING if is_narrow else _lists_of(region)
        lists |= v.NOTHING if kinds.holds_loop(block[seed]) else v.writes(block[seed])
        last = _last_use(block, stop, lists, v.changed(*region))
        if last is not None:
            stop = last + 1
            block[last:stop] = _with_joins_first(block[last], lists)
        elif (
            kinds.is_light(x)
            and not (kinds.makes_function(x) or isinstance(x, ast.If) or kinds.is_loop(x))
            and v.reads(x) & (v.writes(*region) | v.changed(*region))
        ):
            stop += 1
        else:
            break
    return stop


def _lists_of(region: Block) -> v.Names:
    """The variables that hold a container or a function of the region's at its end."""
    names = v.NOTHING
    for x in region:
        if kinds.makes_container(x) or kinds.makes_function(x):
            names |= v.writes(x)
        elif isinstance(x, ast.If | ast.With):
            names |= _lists_of(x.body) | _lists_of(getattr(x, "orelse", []))
        elif isinstance(x, ast.Assign):
            names -= v.writes(*x.targets)
    return names


def _last_use(block: Block, start: int, lists: v.Names, filled: v.Names) -> int | None:
    """The last statement that uses a list which a loop has filled, or joins or loops over any."""
    last = None
    for j, x in enumerate(block[start:], start):
        used = v.reads(x) & lists
        is_joined = any(
            kinds.called(node) in kinds.JOINS and v.reads(node) & used for node in v.own_nodes(x)
        )
        if used & filled or is_joined or (used and kinds.holds_loop(x)):
            last = j
        lists -= v.surely_set([x]) if not kinds.holds_loop(x) else v.NOTHING
    return last


def _with_joins_first(x: ast.stmt, lists: v.Names) -> Block:
    """Split `y = f(torch.stack(items))`, so that `f` stays out of the region."""
    if (
        kinds.is_light(x)
        or kinds.is_loop(x)
        or not isinstance(x, ast.Assign | ast.Return | ast.Expr)
    ):
        return [x]
    x = copy.deepcopy(x)
    nodes = [*v.own_nodes(x)]
    calls = sorted((y for y in nodes if isinstance(y, ast.Call)), key=_end)
    joins = [y for y in calls if kinds.called(y) in kinds.JOINS and v.reads(y) & lists]
    may_skip = any(isinstance(y, ast.IfExp | ast.BoolOp | ast.NamedExpr) for y in nodes)
    if (
        not joins
        or may_skip
        or not all(
            kinds.is_light_call(y) and not (kinds.called(y) or "").endswith("_")
            for y in calls
            if _end(y) <= _end(joins[-1])
        )
    ):
        return [x]
    joins = [y for y in joins if not any(y is not z and y in ast.walk(z) for z in joins)]
    names = {y: f"the result of line {y.lineno}, column {y.col_offset}" for y in joins}
    targets = ast.Tuple([ast.Name(name, ast.Store()) for name in names.values()], ast.Store())
    first = ast.copy_location(ast.Assign([targets], ast.Tuple([*joins], ast.Load())), x)

    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if isinstance(node, ast.Call) and node in names:
                return ast.copy_location(ast.Name(names[node], ast.Load()), node)
            return self.generic_visit(node)

    rest = Replacer().visit(x)
    assert isinstance(rest, ast.stmt)
    return [first, rest]


def _end(node: ast.expr) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _returns(block: Sequence[ast.stmt]) -> bool:
    return any(isinstance(x, ast.Return) for x in v.own_nodes(*block))


def _jumps_out(block: Sequence[ast.AST]) -> bool:
    """Whether it has a `break` or a `continue` of a loop around it."""
    for x in block:
        parts = x.orelse if isinstance(x, ast.For | ast.While) else [*ast.iter_child_nodes(x)]
        if isinstance(x, ast.Break | ast.Continue) or _jumps_out(parts):
            return True
    return False
