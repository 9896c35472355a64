"""Which statements become a region, and which variables pass into it and out of it."""

import ast
import textwrap

import pytest

from checks import run_source
from loopgrad.compiler.lifting.rewriting import rewritten

pytestmark = pytest.mark.usefixtures("no_xla")


def regions(body):
    """Each outermost region as its inputs, the first line of each statement, and its outputs."""
    source = "def f(self, x):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    found = rewritten(run_source(source, {})["f"], lifts=True).regions
    inner = {y for r in found for x in r.statements for y in ast.walk(x) if y is not x}
    return [
        (r.inputs, [ast.unparse(x).splitlines()[0] for x in r.statements], r.outputs)
        for r in found
        if inner.isdisjoint(r.statements)
    ]


def test_a_region_takes_in_its_buffers_and_its_join_and_leaves_the_layers_out():
    assert regions("""
        x = self.embed(x)
        states, h = [], x.new_zeros(8)
        for row in x:
            h = h * row
            states.append(h)
        return self.head(torch.stack(states))
    """) == [
        (
            ("x",),
            [
                "states, h = ([], x.new_zeros(8))",
                "for row in x:",
                "the result of line 8, column 21, = (torch.stack(states),)",
            ],
            ("the result of line 8, column 21",),
        )
    ]


def test_only_the_variables_that_are_used_later_come_out():
    assert regions("""
        total, count = 0, 0
        for row in x:
            scaled = 2 * row
            total, count = total + scaled, count + 1
        print(total)
    """) == [(("x",), ["total, count = (0, 0)", "for row in x:"], ("total",))]


def test_an_empty_list_sinks_past_what_stays_outside():
    ((_, statements, outputs),) = regions("""
        out = []
        print("start")
        for row in x:
            out.append(2 * row)
        return torch.stack(out)
    """)
    assert (statements, outputs) == (["out = []", "for row in x:", "return torch.stack(out)"], None)


def test_the_terms_of_all_steps_sink_into_the_branch_that_loops():
    ((inputs, statements, _),) = regions("""
        print("start")
        decay = x.exp()
        if self.is_fast:
            return self.kernel(decay)
        else:
            h = 0
            for row in decay:
                h = h * row + 1
            return h
    """)[-1:]
    assert "decay = x.exp()" in statements and "decay" not in inputs


def test_a_comprehension_is_a_loop():
    assert regions("""
        y = torch.stack([row.sin() for row in x])
        print(y)
    """) == [(("x",), ["y = torch.stack([row.sin() for row in x])"], ("y",))]


def test_a_variable_that_an_outer_closure_reads_makes_the_whole_body_one_region():
    ((_, statements, outputs),) = regions("""
        show = lambda: print(h)
        print("start")
        h = 0
        for row in x:
            h = h + row
        show()
    """)
    assert (len(statements), outputs) == (5, None)


def test_a_function_that_looks_at_its_variables_is_not_rewritten():
    source = "def f(x):\n    for row in x:\n        x = x + row\n    return locals()\n"
    assert rewritten(run_source(source, {})["f"], lifts=True) is None


def test_a_view_is_made_inside_if_the_loop_writes_to_it_and_reads_its_base():
    statements = regions("""
        flat = x.view(-1)
        self.check(flat)
        for i in range(1, 8):
            flat[i] = x[0, i - 1]
    """)[-1][1]
    assert statements[0] == "flat = x.view(-1)"
