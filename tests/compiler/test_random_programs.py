import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import checks
import loopgrad as lg
from checks import strict
from loopgrad.compiler.elements.control import loops
from programs import SIZE, programs

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*has been compiled", "ignore:The gradient is cut"),
    pytest.mark.usefixtures("traced_only"),
]


def compare(source, compile, seed):
    """On ordinary values, which the first call's check sees, and then on zeros and ties."""
    note(source)
    known = {"torch": torch, "functools": functools, "math": math, "__name__": "cell"}
    program = checks.run_source(source, known | {"TABLE": np.array([3, 0, 4, 4, 1])})["program"]
    op = compile(program)
    torch.manual_seed(seed)
    for is_awkward in (False, True, False):
        order = torch.randint(SIZE, (SIZE,), device=checks.DEVICE)
        x, w = checks.doubles((SIZE, SIZE), (SIZE,))
        if is_awkward:
            x, w = (y.detach().round().requires_grad_() for y in (x, w))
        try:
            checks.assert_like_loop(program, x, w, order, op=op)
        except (RuntimeError, lg.CompileError) as error:
            # Eager torch can mistake a view of `b` for a leaf.
            assume("leaf Variable" not in str(error))
            # Where its backward raises, the plain function is nothing to fall back on.
            assume(compile is strict or not eager_backward_raises(program, x, w, order))
            raise


def eager_backward_raises(program, *args):
    results = [y.sum() for y in program(*args) if torch.is_tensor(y) and y.requires_grad]
    try:
        sum(results).backward()
    except RuntimeError:
        return True
    return False


@pytest.mark.slow
@pytest.mark.usefixtures("unvectorised")
@settings(max_examples=4 * settings().max_examples)
@given(programs(), st.sampled_from([2, 16]), st.integers(0, 9))
def test_values_and_gradients_are_the_eager_loops(source, fewest_lanes, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loops, "FEWEST_CARRYING", fewest_lanes)  # Short loops then take every path.
        compare(source, strict, seed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::loopgrad.CompileWarning", "error:(?s).*bug in loopgrad")
@given(programs(may_fall_back=True), st.sampled_from(["auto", "compiled"]), st.integers(0, 9))
def test_so_are_they_whichever_way_is_taken(source, mode, seed):
    with lg.mode(mode):
        compare(source, lg.compile, seed)
