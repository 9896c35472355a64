"""Every private name of Dynamo's that loopgrad uses, each with its reason.

Only the modules that are imported under `torch.compile` import this one.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, _dynamo
from torch._dynamo.comptime import comptime as comptime  # has Dynamo run a callback on its frame
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import NewGlobalVariable, TensorVariable
from torch._guards import CompileContext

from loopgrad.interop.torch_internals import share_storage

# Has Dynamo run a function on fake tensors, with pytrees in and out, and not read its code.
nonstrict_trace = _dynamo.nonstrict_trace

# Unlike a call that is disabled, it can say why.
graph_break = _dynamo.graph_break


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Where Dynamo traces `torch.compiler.is_exporting`, torch 2.11 always says yes."""
    return torch.compiler.is_exporting()


def pinned_local(frame: Any, name: str) -> Any:
    """A local of a frame that Dynamo is tracing. The graph is guarded on that very object."""
    variable = frame.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if variable.source:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    return variable.guard_as_python_constant()


def fakes_of_local(frame: Any, name: str) -> list[Tensor]:
    """What Dynamo has in place of a list of tensors."""
    return [proxy.node.meta["example_value"] for proxy in frame.get_local(name).as_proxy()]


def are_inputs(frame: Any, name: str) -> list[bool]:
    """For a list of tensors, whether each one's memory comes from outside the graph."""
    inputs = [
        node.meta.get("example_value") for node in _output(frame).graph.find_nodes(op="placeholder")
    ]
    outside = [x for x in inputs if isinstance(x, Tensor)]
    return [any(share_storage(x, y) for y in outside) for x in fakes_of_local(frame, name)]


def add_guard(holds: Callable[[], bool], text: str) -> None:
    """Have the graph that is being traced run only while `holds()`."""

    def build(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [text], None)

    install_guard(GlobalStateSource().make_guard(build))


def graphs_of_frame() -> int:
    """How many graphs the frame that is being traced has had before this one."""
    number = CompileContext.current_compile_id()
    return (number and number.frame_compile_id) or 0


def root_module(frame: Any) -> str:
    """The name of the module in which the graph that is being traced has begun."""
    return _output(frame).root_tx.f_globals.get("__name__", "")


def may_break(frame: Any) -> bool:
    """False under `fullgraph=True`."""
    return not _output(frame).root_tx.one_graph


def has_changed(frame: Any, objects: Sequence[Any], names: Collection[str]) -> bool:
    """Whether the traced code has set one of these attributes, a global, or an object's items.

    Dynamo makes such changes only once the graph has run.
    """
    effects = _output(frame).side_effects
    for variable, changes in effects.store_attr_mutations.items():
        if isinstance(variable, NewGlobalVariable | TensorVariable) and {*changes} & {*names}:
            return True
    for holder in (*objects, *(vars(x) for x in objects if hasattr(x, "__dict__"))):
        variable = effects.id_to_variable.get(id(holder))
        if (
            variable is not None
            and not isinstance(holder, Tensor)
            and effects.is_modified(variable)
        ):
            changes = effects.store_attr_mutations.get(variable)
            if not changes or any(name in names or name == "cell_contents" for name in changes):
                return True
    return False


def is_from_data(value: Any) -> bool:
    """Whether this is a symbolic number that no size of an input determines."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and value.node.hint is None


def _output(frame: Any) -> Any:
    return frame._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
