import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import checks
import loopgrad as lg
from later_calls import assert_same_step
from programs import later_arguments, load, programs


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has been compiled")
@settings(max_examples=2 * settings().max_examples)
@given(programs(has_objects=False), st.integers(0, 9))
def test_values_and_gradients_are_the_eager_loops(source, seed):
    program, _ = load(source)
    op, calls = checks.strict(program), [*later_arguments(seed)]
    try:
        op(*calls[0])
    except lg.CompileError:
        reject()
    for args in calls:
        assert_same_step(op, program, args)
