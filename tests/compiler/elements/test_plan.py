"""What a plan keeps of a trace."""

import pytest
import torch

from loopgrad.compiler.elements.lower.emit import Family
from loopgrad.compiler.elements.plan import Alias, Fresh, Part, make_plan
from loopgrad.compiler.elements.schedule.stages import Sizes
from passes import trace_of

pytestmark = pytest.mark.usefixtures("no_xla")


def plan_of(fn, *args):
    return make_plan(trace_of(fn, *args), Family(Sizes(padded=False)), False)


def test_results_that_share_memory_are_rebuilt_as_views():
    def fn(x):
        y = x.exp()
        return y, y[1:], x[::2]

    fresh, part, alias = plan_of(fn, torch.ones(4)).results
    assert type(fresh) is Fresh
    assert (type(part), part) == (Part, (0, ((3,), (1,), 1), False))
    assert (type(alias), alias) == (Alias, (0, ((2,), (2,), 0), False))


def test_an_argument_that_is_overwritten_unread_is_no_input():
    def fn(x, out):
        out[:] = x.exp()

    plan = plan_of(fn, torch.ones(2), torch.ones(2))
    assert ([write.position for write in plan.writes], plan.emitted.inputs) == ([1], [0])


def test_an_error_that_depends_on_data_becomes_an_output():
    ((output, error),) = plan_of(lambda x: x * (1 / x[0].item()), torch.ones(2)).checks
    assert (output, type(error)) == (1, ZeroDivisionError)
