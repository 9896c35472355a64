"""What each pass makes of a small loop. `EXPECTTEST_ACCEPT=1 pytest` writes new outputs in here."""

import pytest
import torch
from expecttest import assert_expected_inline

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.ir.printer import graph_text
from loopgrad.compiler.recorded.plan import folded
from loopgrad.compiler.recorded.pure.program import purify
from recording import recording_of

pytestmark = pytest.mark.usefixtures("no_xla")


def filled(x, w):
    out, h = torch.empty_like(x), w
    for t in range(len(x)):
        out[t] = h = h * w.exp() + x[t]
    return out


def recording(steps):
    return recording_of(filled, torch.ones(steps, 3), torch.ones(3))


def pure(steps):
    return purify(recording(steps), has_gradients=True).graph


def test_the_log_has_each_view_and_write():
    assert_expected_inline(
        " ".join(call.op.name for call in recording(2).log.calls),
        """empty_like exp mul select add select copy exp mul select add select copy""",
    )


def test_the_writes_become_one_value():
    assert_expected_inline(
        graph_text(pure(2)),
        """\
given v0: f32[2,3], v1: f32[3]
v2: f32[3] = exp(v1)
v3: f32[3] = mul(v1, v2)
v4: f32[3] = select(v0, 0, 0)
v5: f32[3] = add(v3, v4)
v6: f32[3] = exp(v1)
v7: f32[3] = mul(v5, v6)
v8: f32[3] = select(v0, 0, 1)
v9: f32[3] = add(v7, v8)
v10: f32[2,3] = put(None, [v5, v9], [0, 0, 1, 0], f32[2,3])
return v10""",
    )


def test_what_repeats_becomes_a_loop_and_what_stays_the_same_leaves_it():
    assert_expected_inline(
        graph_text(folded(pure(6), Budget(), 0)[0]),
        """\
given v0: f32[6,3], v1: f32[3]
v2: f32[3] = exp(v1)
v3: f32[6,3] = rows(v0, 0, 0..5, None)
v4: f32[3], v5: f32[6,3], v6: bool[] = loop(v2, v1, v3) of 6 steps, 1 constant, 1 carried
  given v7: f32[3], v8: f32[3], v9: f32[3]
  v10: f32[3] = mul(v8, v7)
  v11: f32[3] = add(v10, v9)
  return v11, v11
v12: f32[6,1,3] = reshape(v5, [6, 1, 3])
v13: f32[6,3] = reshape(v12, [6, 3])
v14: f32[6,3] = reshape(v13, [6, 3])
return v14""",
    )


def test_as_a_last_resort_all_calls_become_a_loop_of_one_step():
    assert_expected_inline(
        graph_text(folded(pure(2), Budget(), 0, may_unroll=True)[0]),
        """\
given v0: f32[2,3], v1: f32[3]
v2: f32[2,3] = full(0, f32[2,3])
v3: f32[2,3], v4: bool[] = loop(v1, v0, v2) of 1 steps, 2 constant, 1 carried
  given v5: f32[3], v6: f32[2,3], v7: f32[2,3]
  v8: f32[3] = exp(v5)
  v9: f32[3] = mul(v5, v8)
  v10: f32[3] = select(v6, 0, 0)
  v11: f32[3] = add(v9, v10)
  v12: f32[3] = exp(v5)
  v13: f32[3] = mul(v11, v12)
  v14: f32[3] = select(v6, 0, 1)
  v15: f32[3] = add(v13, v14)
  v16: f32[2,3] = put(None, [v11, v15], [0, 0, 1, 0], f32[2,3])
  return v16
return v3""",
    )
