"""What the source pass reads from a function, and the code that it writes."""

import ast
import re
import textwrap

import pytest

from checks import run_python
from loopgrad.compiler.elements.source.exits import Flattener
from loopgrad.compiler.elements.source.instrument import instrument
from loopgrad.compiler.elements.source.outline import Outline, maskable_branches, outlines

pytestmark = pytest.mark.usefixtures("no_xla")


def function(body):
    return ast.parse("def f(x):\n" + textwrap.indent(textwrap.dedent(body), " ")).body[0]


def lines(tree):
    """The body, without the prefix and the positions that keep the new names apart."""
    text = "\n".join(map(ast.unparse, ast.fix_missing_locations(tree).body))
    return re.sub(r"_loopgrad_\.?|\d+_\d+", "", text).splitlines()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("g(x)", "callee(tracer, g)(x)"),
        ("y = x[0]", "y = source(tracer, x)[0]"),
        ("x[0] = 1", "target(tracer, x)[0] = 1"),
        ("y = x.a", "y = holder(tracer, x, 'a').a"),
        ("x.a = 1", "owner(tracer, x).a = 1"),
        ("y = []", "y = made(tracer, [])"),
        ("y = x is None", "y = x is None"),
        ("y = x is z", "y = itself(tracer, x) is itself(tracer, z)"),
    ],
)
def test_each_call_lookup_and_write_gets_a_hook(before, after):
    assert lines(instrument(function(before))) == [after]


def test_a_loops_variables_are_sorted_by_how_they_cross_iterations():
    tree = function("""
        rows, total = [], 0
        parts = []
        for i, row in enumerate(x):
            scaled = 2 * row
            total = total + scaled
            parts.append(scaled)
    """)
    assert [*outlines(tree).values()] == [
        Outline(("i", "row"), ("scaled",), ("total",), ("parts",))
    ]


@pytest.mark.parametrize("body", ["return i", "break", "yield i"])
def test_a_loop_that_may_be_left_early_has_no_outline(body):
    assert outlines(function(f"for i in x: {body}")) == {}


def test_only_a_branch_that_reaches_its_end_can_be_masked():
    tree = function("""
        if x > 0: a = 1
        else: b = 2
        if x > 1: raise ValueError
    """)
    assert [*maskable_branches(tree).values()] == [("a", "b")]


def test_continue_becomes_a_branch():
    tree = function("""
        for i in x:
            if i: continue
            g(i)
    """)
    Flattener().visit(tree)
    assert lines(tree) == [
        "for i in x:",
        "    if i:",
        "        pass",
        "    else:",
        "        g(i)",
    ]


def test_a_function_from_a_timed_notebook_cell_has_its_source():
    script = r"""
        from IPython import InteractiveShell

        for step in (2, 3):
            InteractiveShell.instance().run_cell(f'''%%time

        import torch, loopgrad as lg
        @lg.compile(strict=True, through_numpy=True)
        def every(x):
            return torch.stack([x[i] for i in range(0, len(x), {step})])
        ''').raise_error()
            InteractiveShell.instance().run_cell("print(every(torch.arange(4)))").raise_error()
    """
    printed = run_python("-c", script)
    assert "tensor([0, 2])" in printed and "tensor([0, 3])" in printed
