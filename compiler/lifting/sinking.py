"""Move statements down to the loop that uses them, so that its region can take them in."""

import ast
import copy

from loopgrad.compiler.lifting import kinds
from loopgrad.compiler.lifting import variables as v
from loopgrad.compiler.lifting.regions import Block


def sunk(block: Block, captured: v.Names) -> Block:
    """A block that does the same. No statement that mentions a `captured` variable is moved."""
    done: Block = []
    for x in block:
        if kinds.holds_loop(x):
            done = _with_empty_lists_last(done, x, captured)
            x = _with_feeders(done, x, captured)
        done.append(x)
    return done


def _with_empty_lists_last(block: Block, loop: ast.stmt, captured: v.Names) -> Block:
    """`out = []` may stand anywhere before the first mention of `out`."""
    wanted, stay, moved = v.reads(loop) - captured, list[ast.stmt](), list[ast.stmt]()
    for x in reversed(block):
        is_empty = kinds.makes_container(x) and not v.reads(*filter(None, [getattr(x, "value", x)]))
        is_plain = not v.changed(x) and not any(isinstance(y, ast.Attribute) for y in ast.walk(x))
        if is_empty and is_plain and v.writes(x) <= wanted:
            moved.append(x)
        else:
            stay.append(x)
            leaves = any(
                isinstance(y, ast.Break | ast.Continue | ast.Raise) for y in v.own_nodes(x)
            )
            wanted = v.NOTHING if leaves else wanted - v.mentions(x)
    return [*stay[::-1], *moved[::-1]]


def _with_feeders(block: Block, x: ast.stmt, captured: v.Names) -> ast.stmt:
    """Move the light assignments at a block's end into each side of an `if` that follows.

    A model often computes the terms of all steps, and then picks between a loop and another way.
    With the loop, those terms need never be written out.
    """
    if not isinstance(x, ast.If) or not kinds.is_light(x.test):
        return x
    barred, moved = v.mentions(x.test) | captured, list[ast.stmt]()
    while block and isinstance(last := block[-1], ast.Assign) and kinds.is_light(last):
        is_pure = not any((kinds.called(y) or "").endswith("_") for y in v.own_nodes(last))
        if (
            v.changed(last)
            or v.writes(last) & barred
            or not is_pure
            or kinds.is_loop(last)
            or kinds.makes_container(last)
        ):
            break
        moved.insert(0, block.pop())
    if not moved:
        return x
    x = copy.copy(x)
    x.body, x.orelse = [*moved, *x.body], [*moved, *x.orelse]
    return x
