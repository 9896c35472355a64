import functools

import numpy as np
import pytest
import torch
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import checks
from programs import SIZE, programs
from vectorising import double, integers, is_vectorised


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has been compiled", "ignore:Each new value")
@settings(max_examples=2 * settings().max_examples)
@given(programs(has_objects=False), st.integers(0, 9))
def test_values_and_gradients_are_the_eager_loops(source, seed):
    """On ordinary values, and then on zeros and ties."""
    note(source)
    known = {"torch": torch, "functools": functools, "__name__": "cell"}
    program = checks.run_source(source, known | {"TABLE": np.array([3, 0, 4, 4, 1])})["program"]
    op = checks.strict(program)
    torch.manual_seed(seed)
    for is_awkward in (False, True):
        x, w, order = double(SIZE, SIZE), double(SIZE), integers(0, SIZE, SIZE)
        if is_awkward:
            x, w = (y.detach().round().requires_grad_() for y in (x, w))
        try:
            assume(is_awkward or is_vectorised(op, x, w, order))
            checks.assert_like_loop(program, x, w, order, op=op)
        except RuntimeError as error:
            assume("leaf Variable" not in str(error))  # Eager torch can mistake a view for a leaf.
            raise
