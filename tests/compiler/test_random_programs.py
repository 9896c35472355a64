import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import loopgrad as lg
from checks import strict
from later_calls import assert_same_step
from programs import later_arguments, load, programs

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*has been compiled", "ignore:The gradient is cut"),
    pytest.mark.usefixtures("idle_thread"),
]


def compare(source, compile, seed):
    program, log = load(source)
    op = compile(program)
    for args in later_arguments(seed):
        log.clear()
        try:
            assert_same_step(op, program, args, log)
        except lg.CompileError as error:
            # The vectoriser may refuse a program, but not find its own result wrong. Where backward
            # raises, the plain function is nothing to fall back on.
            is_allowed = compile is strict or eager_backward_raises(program, *args)
            assume("bug" in str(error) or not is_allowed)
            raise


def eager_backward_raises(program, *args):
    results = [y.sum() for y in program(*args) if torch.is_tensor(y) and y.requires_grad]
    try:
        sum(results).backward()
    except RuntimeError:
        return True
    return False


@pytest.mark.slow
@pytest.mark.usefixtures("vectorised_only")
@settings(max_examples=4 * settings().max_examples)
@given(programs(), st.integers(0, 9))
def test_values_and_gradients_are_the_eager_loops(source, seed):
    compare(source, strict, seed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::loopgrad.CompileWarning", "error:(?s).*bug in loopgrad")
@given(programs(may_fall_back=True), st.sampled_from(["auto", "compiled"]), st.integers(0, 9))
def test_so_are_they_whichever_way_is_taken(source, mode, seed):
    with lg.mode(mode):
        compare(source, lg.compile, seed)
