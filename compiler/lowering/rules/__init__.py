"""What each op means in JAX. At kinks and ties the gradients are torch's."""

from loopgrad.compiler.lowering.rules import (  # noqa: F401  They fill the table.
    algebra,
    indexing,
    layers,
    movement,
    pointwise,
    reductions,
)
from loopgrad.compiler.lowering.rules.table import RULES, NoRule

__all__ = ["RULES", "NoRule"]
