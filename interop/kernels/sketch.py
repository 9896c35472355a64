"""What stands in for a kernel while torch traces a graph with dynamic sizes."""

from dataclasses import dataclass

from loopgrad.interop.kernels.call import Call
from loopgrad.interop.kernels.derivations import Mask, Specs, Step, Vjp
from loopgrad.interop.kernels.kernel import Kernel
from loopgrad.interop.settings import Target


@dataclass(frozen=True, eq=False)
class Sketch:
    """A kernel's signature. The kernel itself is traced when the graph runs, at the real sizes.

    The function may branch on a size, so a sketch must assume that every input is read.
    """

    call: Call
    steps: tuple[Step, ...]
    inputs: Specs
    outputs: Specs
    target: Target

    @property
    def reads(self) -> Mask:
        return (True,) * len(self.inputs)

    @property
    def differentiable(self) -> Mask:
        return tuple(spec.differentiable for spec in self.outputs)

    def vjp(self, wanted: Mask, given: Mask) -> "Sketch":
        return self.derive(Vjp(wanted, given))

    def saved_for(self, wanted: Mask) -> Mask:
        return self.reads

    def derive(self, step: Step, batch: int | None = None) -> "Sketch":
        inputs, outputs = step.signature(self.inputs, self.outputs, batch)
        return Sketch(self.call, (*self.steps, step), inputs, outputs, self.target)


AnyKernel = Kernel | Sketch
