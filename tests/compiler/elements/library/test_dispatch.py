"""How a call of torch or NumPy reaches the traced operations."""

import numpy as np
import pytest
import torch

import loopgrad as lg
from passes import log_lines, results_of, shown, trace_of

pytestmark = pytest.mark.usefixtures("no_xla")


def vector():
    return torch.ones(2, requires_grad=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * x,
        lambda x: x.mul(x),
        lambda x: torch.multiply(x, x),
        lambda x: x.clone().mul_(x),
        lambda x: np.multiply(x.numpy(), x.numpy()),
    ],
)
def test_every_spelling_gives_one_event(fn):
    traced = trace_of(fn, vector(), through_numpy=True)
    assert log_lines(traced)[1:] == ["multiply [4 5] <- [2 3] <- [2 3]"]
    assert shown(results_of(traced)) == "4 5"


@pytest.mark.parametrize(("through_numpy", "ids"), [(False, "2* 3*"), (True, "2 3")])
def test_numpy_cuts_the_gradient_unless_told_not_to(through_numpy, ids):
    traced = trace_of(lambda x: x.detach().numpy(), vector(), through_numpy=through_numpy)
    assert shown(results_of(traced)) == ids
    assert bool(traced.tracer.findings.cuts) != through_numpy


def test_a_function_with_no_handler_runs_on_the_host_and_its_input_steers():
    traced = trace_of(lambda x, keys: x[torch.unique(keys)], vector(), torch.tensor([1, 1]))
    assert list(traced.tracer.inputs.steering) == [1]
    assert shown(results_of(traced)) == str(traced.tracer.inputs.ids[0][1])


def test_but_not_if_a_gradient_would_pass_through_it():
    with pytest.raises(lg.CompileError, match="`digamma` cannot be traced"):
        trace_of(lambda x: x.digamma(), vector())
