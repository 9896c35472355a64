import numpy as np
import pytest
import torch
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import checks
from checks import strict
from loopgrad.compiler import loops
from programs import SIZE, programs


@pytest.mark.filterwarnings("ignore:.*has been compiled")
@settings(max_examples=4 * settings().max_examples)
@given(programs(), st.sampled_from([2, 16]), st.integers(0, 9))
def test_values_and_gradients_are_the_eager_loops(source, fewest_lanes, seed):
    note(source)
    program = checks.run_source(source, {"torch": torch, "TABLE": np.array([3, 0, 4, 4, 1])})
    op = strict(program["program"])
    torch.manual_seed(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loops, "FEWEST_CARRYING", fewest_lanes)  # Short loops then take every path.
        for _ in range(2):
            order = torch.randint(SIZE, (SIZE,), device=checks.DEVICE)
            x, w = checks.doubles((SIZE, SIZE), (SIZE,))
            try:
                checks.assert_like_loop(program["program"], x, w, order, op=op)
            except RuntimeError as error:  # Eager torch can mistake a view of `b` for a leaf.
                assume(error.__traceback__.tb_next.tb_next.tb_frame.f_code.co_name != "program")
                raise
