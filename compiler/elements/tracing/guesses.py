"""Check what an index or a branch guessed that earlier iterations wrote, and put it right.

Such a read takes what the last round of lanes wrote. A wrong guess costs another round of the
user's Python, unless all that it changes is which lanes go past a gate, as in
`if z < depth[v, u]:`. Then the lanes that should have stopped are recalled, and the trace stands.
"""

from dataclasses import dataclass

import numpy as np
import torch

from loopgrad.compiler.elements.ir.log import Event, Kind
from loopgrad.compiler.elements.tracing.frames import Diverged, Frame, Loop
from loopgrad.compiler.elements.tracing.host import Host
from loopgrad.compiler.elements.tracing.resolve import Traffic, Use

REASON = "its branches depend on what earlier iterations wrote"
_MOST_GUESSES = 64
_MOST_REVISIONS = 100


@dataclass(eq=False)
class Answer:
    """Values that Python was told after a guess."""

    frame: Frame
    ids: np.ndarray
    dtype: torch.dtype
    values: np.ndarray
    gate: Frame | None = None  # the lanes that went on, if the others ended their iteration


def guess(loop: Loop, traffic: Traffic, read: Use) -> np.ndarray:
    """What an index or a branch takes for an alias whose loop has not ended."""
    if len(traffic.guessed) > _MOST_GUESSES:
        raise Diverged(loop.site, REASON)
    loop.has_guessed = True
    return traffic.guess(read)


def settle(loop: Loop, host: Host, events: list[Event]) -> bool:
    """Resolve the aliases of the round that logged `events`. False if its lanes must run again."""
    shared = loop.shared.values()
    while True:
        for traffic in shared:
            traffic.resolve()
        guessed = [(use.frame, use.alias) for traffic in shared for use in traffic.guessed]
        if all(_was_right(frame, alias, host) for frame, alias in guessed):
            return True
        if loop.has_inner_guess or loop.revisions == _MOST_REVISIONS:
            return False
        loop.revisions += 1
        # An inner loop's alias may stand for a later id, and so for a guess.
        first = next(event.first for event in events if event.kind is Kind.ALIAS)
        host.revise([alias for _, alias in guessed], first)
        later = (answer for answer in loop.answers if answer.ids.max(initial=0) >= first)
        if not all(_stands(answer, loop, host) for answer in later):
            return False


def _was_right(frame: Frame, alias: Event, host: Host) -> bool:
    ids = np.stack([alias.ids, alias.operands[0]])[:, frame.stayed()]
    guessed, truth = host.evaluate(ids, alias.dtype)
    return guessed.tobytes() == truth.tobytes()


def _stands(answer: Answer, loop: Loop, host: Host) -> bool:
    """Whether Python would do no more than it did, given the new values. Recalls the rest."""
    values = host.evaluate(answer.ids, answer.dtype)
    rows, gate = answer.frame.stayed(), answer.gate
    if gate is None or any(inner.is_sealed for inner, _, _ in gate.loops_below(loop.entry.depth)):
        return values[rows].tobytes() == answer.values[rows].tobytes()
    has_flipped = (values.astype(bool) != answer.values.astype(bool)).ravel()
    went_on = gate.rows_in(answer.frame)
    gate.kept = ~has_flipped[went_on]
    has_flipped[went_on] = False
    return not has_flipped[rows].any()
