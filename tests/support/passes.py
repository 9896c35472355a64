"""Run the vectoriser up to one of its passes, and show what that pass has made as text."""

import inspect

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.guards.reach import Reach
from loopgrad.compiler.guards.walk import capture
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.vectorised.ir.printer import body_text
from loopgrad.compiler.vectorised.reading import read
from loopgrad.compiler.vectorised.values.builder import Hints, Task


def state_of(fn, *args):
    return capture(fn, dict(zip(inspect.signature(fn).parameters, args, strict=True)), set())


def reading_of(fn, *args):
    return read(Task(Invocation(fn, args, {}), Reach(), Hints(), Budget()))


def program_text(program):
    return body_text(program.statements, program.outputs, program.checks)


def text_after(step, fn, *args):
    """The program as it was read, once this one pass has run on it."""
    return program_text(step(reading_of(fn, *args).as_read))
