"""Random loops of views and writes, through every pass."""

import pytest
import torch
from hypothesis import Phase, assume, given, note, settings
from hypothesis import strategies as st

import checks
from later_calls import assert_same_step, later_values
from loopgrad.compiler.recorded import plan as plans
from loopgrad.compiler.recorded.replay import loop_in_torch
from recording import assert_alike, outcome, plan_of, recording_of

N = 6
INDICES = st.sampled_from(["i", "i", "i - 1", "-1 - i", "(2 * i + 1) % 6", "j", "0", "order[i]"])
# Each is a view of N elements.
VIEWS = [
    "{m}[{i}]", "{m}[:, {i}]", "{m}.T[{i}]", "{m}[{i}, None][0]", "{m}.diagonal()",
    "{m}.view(-1)[i : i + 6]", "{m}.view(-1)[j::6]", "{m}.view(6, 2, 3)[{i}].view(6)",
    "{m}.unbind(1)[i]", "{m}[1:][j][:]", "{m}.split(2)[i // 2][i % 2]",
]  # fmt: skip
STATEMENTS = [
    "{place}[:] = {value}", "{place}[:] = {value}", "{place}.add_({value})", "{place}[1::2] = i",
    "{place}[2:5] *= ({value})[:3]", "{place}.zero_()", "h, g = {value}, h", "h = {value}",
    "rows.append({value})", "rows.append(h)", "h = h.clone(); h[j] = ({value}).sum()",
    "with torch.no_grad(): {place}.mul_(0.5)", "kept = {place}", "h = kept + h",
    "m = ({value}) > 0; h = h.clone(); h[m] = g[m].cos()", "h = h + b.sum(0)",
    "h = torch.maximum(h, ({value}).amax())", "h = g[({value}).argmax()] + h",
]  # fmt: skip


@st.composite
def views(draw, of):
    return draw(st.sampled_from(VIEWS)).format(m=draw(st.sampled_from(of)), i=draw(INDICES))


@st.composite
def values(draw):
    a, b = (draw(views(["a", "b", "x"]) | st.sampled_from(["h", "g", "w"])) for _ in range(2))
    forms = ["{a} * 1", "({a} * {b}).sin()", "{a} / (i + 1) - {b}.detach()", "{a}.tanh() + j * {b}"]
    return draw(st.sampled_from(forms)).format(a=a, b=b)


@st.composite
def sources(draw):
    def statements(indent):
        forms = draw(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=3))
        return [
            indent + x.format(place=draw(views(["a", "b"])), value=draw(values())) for x in forms
        ]

    lines = ["a, h, g, rows, j = x * 1, w * 1, w * 2, [w], 0", "kept = a[0]"]
    for _ in range(draw(st.integers(1, 2))):
        lines += [
            f"for i in {draw(st.sampled_from(['range(6)', 'range(5, -1, -1)', 'range(1, 6)']))}:"
        ]
        lines += statements("    ")
        if draw(st.booleans()):
            lines += ["    for j in range(5):", *statements("        ")]
    join = draw(
        st.sampled_from(["stack(rows)", "stack(rows[::-1], 1)", "cat(rows)", "stack(rows[::2])"])
    )
    lines += [f"return a, kept, h, torch.{join}"]
    return "def program(x, w, b, order):\n" + "".join(f"    {line}\n" for line in lines)


def compare(source):
    note(source)
    program = checks.run_source(source, {"torch": torch, "__name__": "cell"})["program"]

    def arguments():
        x, w, b = checks.doubles((N, N), (N,), (N, N))
        return x, w, b.detach(), torch.randint(N, (N,), device=checks.DEVICE)

    try:
        outcome(program, arguments())
    except RuntimeError:  # as for an overlapping copy, or a view that is taken for a leaf
        assume(False)
    plan = plan_of(program, *arguments())

    def replayed(*args):
        state = recording_of(program, *args).state
        return plan.finish(state, plan.run(state))

    args = arguments()
    assert_alike(outcome(replayed, args), outcome(program, args), 1e-6)
    for x, w in later_values((N, N), (N,)):
        assert_same_step(replayed, program, (x, w, *args[2:]), tol=1e-6)


@settings(max_examples=5 * settings().max_examples, phases=[Phase.generate])
@given(sources())
def test_folded_and_run_in_torch(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "loop_in_xla", lambda name, *loop: loop_in_torch(*loop))
        patch.setattr("loopgrad.compiler.recorded.fold.loops._FEWEST_TO_NEST", 0)
        compare(source)


@pytest.mark.slow
@settings(max_examples=2 * settings().max_examples, phases=[Phase.generate])
@given(sources())
def test_folded_and_run_in_xla(source):
    compare(source)
