"""Run the element tracer up to one of its passes, and show what that pass has made as text."""

import inspect

import numpy as np

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.elements.control.attempts import trace
from loopgrad.compiler.elements.ir.ids import CUT
from loopgrad.compiler.elements.ir.log import Rule
from loopgrad.compiler.elements.lower.emit import Family, Output, emit
from loopgrad.compiler.elements.schedule import graph
from loopgrad.compiler.elements.schedule.stages import Sizes, schedule
from loopgrad.compiler.elements.tracing import memory
from loopgrad.compiler.elements.tracing.choices import Choices
from loopgrad.compiler.guards.walk import capture


def state_of(fn, *args):
    return capture(fn, dict(zip(inspect.signature(fn).parameters, args, strict=True)), set())


def trace_of(fn, *args, through_numpy=False):
    return trace(fn, (args, {}), state_of(fn, *args), Choices(), through_numpy, Budget())


def results_of(traced):
    """The ids of each traced result."""
    return [memory.read(x.region, traced.tracer.nest.root)[0, ...] for x in traced.proxies]


def graph_of(fn, *args):
    traced = trace_of(fn, *args)
    return graph.build(traced.tracer.journal.log, results_of(traced))


def program_of(fn, *args, padded=False):
    return schedule(graph_of(fn, *args), Sizes(padded))


def emitted_of(fn, *args, family=None):
    """For a function that reads all its arguments, and whose results have the first one's dtype."""
    family = family or Family(Sizes(padded=False))
    program = schedule(graph_of(fn, *args), family.sizes)
    outputs = [Output(args[0].dtype, None)] * len(program.outputs)
    inputs = sorted(trace_of(fn, *args).tracer.inputs.views)
    return emit(program, outputs, inputs, family)


def name_of(op):
    """Of an event, or of what a batch of them has in common."""
    return op.detail.name if isinstance(op.detail, Rule) else op.kind.value


def shown(table):
    """Ids or places in a row. A star marks one that is read without its gradient."""
    return " ".join(f"{i & ~CUT}*" if i >= CUT else str(i) for i in np.ravel(table))


def _line(name, values, operands):
    return f"{name} [{shown(values)}]" + "".join(f" <- [{shown(x)}]" for x in operands)


def log_lines(traced):
    events = traced.tracer.journal.log.events
    return [_line(name_of(event), event.ids, event.operands) for event in events]


def graph_lines(flow):
    batches = flow.batches.items()
    return [_line(name_of(op), rows.ids, rows.operands) for op, parts in batches for rows in parts]


def stage_lines(program):
    """A recurrence's nodes share a line."""
    return [
        ("scan: " if stage.is_recurrence else "")
        + ", ".join(f"{name_of(node.op)} {node.shape}" for node in stage.nodes)
        for stage in program.stages
    ]
