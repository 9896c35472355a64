"""Random loops, at sizes that change, with no check to catch a front end's faults."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import checks
import loopgrad as lg

RANGES = (
    "range(n)",
    "range(1, n)",
    "range(n - 1, -1, -1)",
    "range(2, len(xs) - 1)",
    "range(0, n, 2)",
)
STATEMENTS = (
    "h = torch.tanh(h @ w + xs[t])",
    "h = h * 0.5 + xs[n - 1 - t]",
    "h = h + xs[t - 1] / n",
    "h = h.sin() * (1 - t / n)",
    "h = h.sin() + dt * xs[t]",
    "h = h.softmax(-1) + 0.9**t",
    "h = h - h.mean(0) / 2",
    "h = h / xs.shape[1]",
    "h = h * 0.5 if t + 1 < n else h.cos()",
    "h = h.cos() if t % 3 else h",
    "h = h.cos() if n > 24 else h",
    "h = h * 0.5 + xs[: t + 1].mean(0)",
    "h = h * 0.5 + xs[max(0, t - 2) : t + 1].sum(0)",
    "h = h * 0.5 + xs[-1]",
    "h = torch.where(xs[t] > 0, h, h * 0.25)",
    "h = (h + torch.full(h.shape, dt * t, dtype=h.dtype, device=h.device)).sin()",
    "h = torch.cat([h[:, 2:], h[:, :2]], 1)",
    "h = h.reshape(-1, 2).flip(1).reshape(h.shape)",
    "h = h * 0.5 + (xs[t].abs() + 0.1).log() * w[0]",
    "h = h.detach() + xs[t] if t == 22 else h",
    "out[t] = h",
    "out[t, :, 1] += h[:, 0]",
    "h = h * 0.5 + out[t - 1]",
    "kept.append(h * 2)",
    "total = total + h.sum(-1)",
)
RESULTS = "h * 2", "out * 2", "torch.stack(kept, 1)", "kept[-1] * 2", "total / n", "h * t", "n"


@st.composite
def sources(draw):
    body = draw(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=4))
    results = draw(st.lists(st.sampled_from(RESULTS), min_size=1, max_size=2, unique=True))
    lines = [
        "def loop(xs, w, dt):",
        "    n, h, total = xs.shape[0], xs[0] * 1, 0",
        "    out, kept = torch.zeros_like(xs), [xs[1] * 1]",
        f"    for t in {draw(st.sampled_from(RANGES))}:",
        *(f"        {line}" for line in ("h = h * 0.9 + xs[t]", *body)),
        f"    return h + 1, {', '.join(results)}",
    ]
    return "\n".join(lines)


@pytest.mark.filterwarnings("ignore")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(sources(), st.booleans(), st.booleans())
def test_every_size_is_right(way, unchecked, source, batch_changes, dt_changes):
    loop = checks.run_source(source, {"torch": torch, "__name__": "job"})["loop"]
    op = lg.compile(loop)
    for length, batch in (18, 3), (21, 5), (20, 4), (26, 9), (15, 2):
        args = checks.doubles((length, batch if batch_changes else 3, 4), (4, 4))
        checks.assert_like_loop(loop, *args, 1 / length if dt_changes else 0.1, op=op, tol=1e-7)
