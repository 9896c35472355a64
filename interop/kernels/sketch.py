"""What stands in for a kernel while torch traces a graph with dynamic sizes."""

from dataclasses import dataclass, replace

from loopgrad.interop.kernels.call import Call
from loopgrad.interop.kernels.derivations import Derivation, Flags, Vjp
from loopgrad.interop.kernels.kernel import Kernel, label_of
from loopgrad.interop.settings import Target, Width
from loopgrad.interop.specs import Specs


@dataclass(frozen=True, eq=False)
class Sketch:
    """A kernel's signature. The kernel itself is traced when the graph runs, at the real sizes.

    The function may branch on a size, so a sketch must assume that every input is read.
    """

    call: Call
    derivations: tuple[Derivation, ...]
    inputs: Specs
    outputs: Specs
    target: Target
    width: Width

    @property
    def label(self) -> str:
        return label_of(self.call, self.derivations)

    @property
    def reads(self) -> Flags:
        return (True,) * len(self.inputs)

    @property
    def differentiable(self) -> Flags:
        return tuple(spec.differentiable for spec in self.outputs)

    def vjp(self, wanted: Flags, given: Flags) -> "Sketch":
        return self.derive(Vjp(wanted, given))

    def saved_for(self, wanted: Flags) -> Flags:
        return self.reads

    def derive(self, derivation: Derivation, batch: int | None = None) -> "Sketch":
        inputs, outputs = derivation.signature(self.inputs, self.outputs, batch)
        derivations = *self.derivations, derivation
        return replace(self, derivations=derivations, inputs=inputs, outputs=outputs)


AnyKernel = Kernel | Sketch
