import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import checks
from later_calls import assert_same_step
from programs import later_arguments, load, programs
from vectorising import is_compiled


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has been compiled", "ignore:Each new value")
@settings(max_examples=2 * settings().max_examples)
@given(programs(has_objects=False), st.integers(0, 9))
def test_values_and_gradients_are_the_eager_loops(source, seed):
    program, _ = load(source)
    op, calls = checks.strict(program), [*later_arguments(seed)]
    assume(is_compiled(op))
    for args in calls:
        assert_same_step(op, program, args)
