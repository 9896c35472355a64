"""What each call has to confirm: that its indices are in range, and its loops have room."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.elements.execute import as_jax
from loopgrad.compiler.elements.lower.emit import executable_of
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.statements import CPU, Check, Program, Unfit
from loopgrad.compiler.vectorised.lower.machine import Routine
from loopgrad.compiler.vectorised.passes import flow, order
from loopgrad.compiler.vectorised.reading import Reading
from loopgrad.compiler.vectorised.values.builder import Lessons
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.entry import call_with_tensors
from loopgrad.interop.bridge.op import is_concrete
from loopgrad.interop.runtime.uploads import moved


class Unmet(Exception):
    """A call's data goes where the program does not. Nothing has been changed.

    `rooms` has the lengths that it needs. With none, only the tracer can say what it gives.
    """

    def __init__(self, rooms: dict[Hashable, int]) -> None:
        super().__init__()
        self.rooms = rooms


class Probe:
    """Works out a program's checks alone."""

    def __init__(self, program: Program, checks: Sequence[Check]) -> None:
        self._program = flow.pruned(Program(program.statements, [], [*checks]))
        self._inputs = inputs_of(self._program)

    @functools.cached_property
    def _function(self) -> Any:
        program = self._program
        return executable_of(
            Routine(order.scheduled(program.statements), self._inputs, [], program.checks, ())
        )

    def __call__(self, state: State) -> list[int] | None:
        """None where a transform hides the values that they need."""
        arrays = [state.arrays[position] for position in self._inputs]
        if any(
            isinstance(x, jax.core.Tracer) or (isinstance(x, Tensor) and not is_concrete(x))
            for x in arrays
        ):
            return None
        if state.has_jax_arrays:
            with jax.core.eval_context():
                return self._function.jitted(*(as_jax(state, p) for p in self._inputs))[0].tolist()
        with internals.outside_transforms():
            device = next((x.device for x in arrays if not x.is_cpu), CPU)
            tensors = [moved(x.detach(), device) for x in arrays]
            wide = torch.zeros((), dtype=torch.float64, device=device)  # It turns on 64 bits.
            return call_with_tensors(self._function.function, [*tensors, wide], {})[0].tolist()


def numbers_in(flags: Any) -> list[int] | None:
    if not isinstance(flags, Tensor):
        return None if isinstance(flags, jax.core.Tracer) else flags.tolist()
    if is_concrete(flags):
        return flags.tolist()
    with internals.outside_transforms():
        samples = internals.every_sample(flags)
        if not is_concrete(samples):
            return None
        rows = samples.reshape(-1, len(flags)).cpu().numpy()
    return np.where(rows.max(0) > 0, rows.max(0), rows.min(0)).tolist()


def error_for(checks: Sequence[Check], numbers: Sequence[int]) -> Exception | None:
    """After one failure the rest may be false alarms, so the least certain kind decides."""
    if not any(numbers):
        return None
    failed = [(check, n) for check, n in zip(checks, numbers, strict=True) if n]
    (first, index), rooms = failed[0], _rooms(failed)
    if rooms or any(check.dimension is None for check, _ in failed) or first.dimension is None:
        return Unmet(rooms)
    dim, size = first.dimension
    return IndexError(
        f"index {index} is out of bounds for dimension {dim} with size {size}\n{first.site}"
    )


def _rooms(failed: Sequence[tuple[Check, int]]) -> dict[Hashable, int]:
    return {
        x.room: n for x, n in sorted(failed, key=lambda pair: pair[1]) if n and x.room is not None
    }


def spoilt(x: Any, has_failed: Any) -> Any:
    """By a product, so that gradients get the NaN too. An integer gets its least value."""
    library: Any = torch if isinstance(x, Tensor) else jnp
    if x.is_floating_point() if library is torch else jnp.issubdtype(x.dtype, jnp.floating):
        return x * library.where(has_failed, math.nan, library.ones_like(has_failed, dtype=x.dtype))
    is_bool = x.dtype == library.bool
    return library.where(has_failed, False if is_bool else library.iinfo(x.dtype).min, x)


def grow(lessons: Lessons, rooms: dict[Hashable, int]) -> None:
    for key, length in rooms.items():
        lessons.rooms[key] = max(length, lessons.rooms.get(key, 0) + 1)


def fitted(read: Callable[[], Reading]) -> Reading:
    """A reading whose rooms hold this call's data. For a graph, which hides that, they hold any."""
    while (reading := read()).builder.guessed:
        b = reading.builder
        bounds = {
            k: n
            for k, n in b.lessons.bounds.items()
            if k in b.guessed and n > b.lessons.rooms.get(k, 0)
        }
        if b.state.is_for_a_graph and bounds:
            b.lessons.rooms |= bounds
            continue
        checks = [x for x in reading.program.checks if x.room is not None]
        numbers = Probe(reading.program, checks)(b.state) if checks else None
        if numbers is None and b.state.is_for_a_graph:
            raise Unfit("a loop's length has no bound")
        if not any(numbers or ()):
            break
        grow(b.lessons, _rooms([*zip(checks, numbers or (), strict=True)]))
    return reading


def inputs_of(program: Program) -> list[int]:
    return sorted(x.position for x in program.statements if isinstance(x, ir.Given))
